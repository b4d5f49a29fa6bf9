import os

import pytest
from hypothesis import HealthCheck, settings
from projects import Project

from trtconform.backends import choice, machine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-rank-faults",
        action="store_true",
        help="try every fault of a rank with both MPI libraries, under mpirun and self-started (default: in one way)",
    )
    parser.addoption("--slow", action="store_true", help="also run the few longest tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "usually(*setups): the only setups that run without --all-rank-faults")
    config.addinivalue_line("markers", "gpu: needs a GPU and TensorRT")
    config.addinivalue_line("markers", "builder: needs a TensorRT that can build")


def is_usual(item):
    marker = item.get_closest_marker("usually")
    return marker is None or item.callspec.params["setup"] in marker.args


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-rank-faults", False):
        config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
        items[:] = filter(is_usual, items)
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow", False):
            item.add_marker(pytest.mark.skip(reason="pass --slow"))
        if item.get_closest_marker("gpu") and not machine.gpus():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("builder") and (reason := choice.why_no_builder()):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Plans are really built, whatever earlier runs left in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        if "TRTCONFORM_CACHE" not in os.environ:
            own = tmp_path_factory.getbasetemp()
            shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
            patch.setenv("TRTCONFORM_CACHE", str(shared / "cache"))
        yield


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
