import pytest

from legacy import hook
from repositories import NATIVE_SOURCES, packages, write


@pytest.fixture
def old(tmp_path):
    """Imports an old name, in a tree that has only the user's own top packages."""
    tops = "networks", "PWCNet", "model", "modeling", "utils", "mmcv", "groundingdino", "basicsr"
    files = packages(*tops, "basicsr/ops", "basicsr/ops/dcn") | NATIVE_SOURCES
    with hook(write(tmp_path, files)) as load:
        yield load
