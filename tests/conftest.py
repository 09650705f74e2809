import pytest
from hypothesis import settings

from gpu_scaler.faults import log
from rig import install

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-versions", action="store_true", help="also run older versions of Open WebUI and Ollama")
    parser.addoption("--slow", action="store_true", help="also run the slow variants of what is tested anyway")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests in stack/ share their servers, so they run in one process, and all others in a second."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("stack" if item.path.parent.name == "stack" else "rest"))
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def with_the_log_on():
    """`doctor` and `status` switch it off for the rest of their process."""
    log.disabled = False


@pytest.fixture(scope="session")
def real_stack():
    if reason := install.why_unavailable():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def hollow_models(real_stack, tmp_path_factory):
    return tmp_path_factory.mktemp("hollow")
