import shutil

import pytest
from hypothesis import settings

from gpu_scaler.faults import log
from rig import install

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-versions", action="store_true", help="also run older versions of Open WebUI and Ollama")
    parser.addoption("--slow", action="store_true", help="also run the slow variants of what is tested anyway")
    parser.addoption("--wine", action="store_true", help="also run the command and serve on Windows Python, under Wine")
    parser.addoption("--real-only", action="store_true", help="leave out the tests in which Ollama is a scripted one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests that share one Open WebUI run in one process, and all others in a second."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("stack" if "webui_server" in item.fixturenames else "rest"))

    def is_left_out(item):
        needs_a_flag = any(item.get_closest_marker(f) and not config.getoption(f"--{f}") for f in ("slow", "wine"))
        return needs_a_flag or (config.getoption("--real-only") and "scripted" in item.fixturenames)

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(autouse=True)
def with_the_log_on():
    """`doctor` and `status` switch it off for the rest of their process."""
    log.disabled = False


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """The commands keep their failures, and find `serve`, in the user's folders."""
    for name in ("XDG_STATE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(scope="session")
def real_stack():
    if reason := install.why_unavailable():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def wine(real_stack, tmp_path_factory):
    from rig.wine import COMPILER, Wine

    if not (shutil.which("wine") and shutil.which(COMPILER)):
        pytest.fail("--wine needs these packages of Debian: wine wine64 gcc-mingw-w64-x86-64-win32")
    with Wine(tmp_path_factory.mktemp("wine")) as windows:
        yield windows


@pytest.fixture(scope="session")
def hollow_models(real_stack, tmp_path_factory):
    return tmp_path_factory.mktemp("hollow")
