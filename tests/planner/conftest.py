import pytest
from planner_models import LocalCluster


@pytest.fixture
def local():
    with LocalCluster() as cluster:
        yield cluster


@pytest.fixture
def line(local):
    """One axis of four devices, on which programs compile and never run."""
    return local.mesh({"x": 4})
