import pytest

from legacy import hook
from repositories import packages, write


@pytest.fixture
def old(tmp_path):
    """Imports an old name, in a tree that has only the user's own top packages."""
    with hook(write(tmp_path, packages("networks", "PWCNet", "model", "modeling"))) as load:
        yield load
