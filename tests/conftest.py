import pytest
from hypothesis import settings

from gpu_scaler.faults import log
from rig import install

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-versions", action="store_true", help="also run older versions of Open WebUI and Ollama")
    parser.addoption("--slow", action="store_true", help="also run the slow variants of what is tested anyway")
    parser.addoption("--real-only", action="store_true", help="leave out the tests in which Ollama is a scripted one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests that share one Open WebUI run in one process, and all others in a second."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("stack" if "webui_server" in item.fixturenames else "rest"))

    def is_left_out(item):
        is_too_slow = item.get_closest_marker("slow") and not config.getoption("--slow")
        return is_too_slow or (config.getoption("--real-only") and "scripted" in item.fixturenames)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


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
