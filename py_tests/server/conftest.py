import pytest

from served_models import Correlate, Echo, Expand, Families, Nested, Optionals, scripted
from server_process import serving


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    return scripted(
        tmp_path_factory.mktemp("scripts"),
        echo=Echo(),
        expand=Expand(),
        correlate=Correlate(),
        optionals=Optionals(),
        nested=Nested(),
        families=Families(),
        families64=Families().double(),
    )


@pytest.fixture(scope="module")
def server(scripts):
    with serving(scripts) as started:
        yield started


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def served_device(request):
    return request.param
