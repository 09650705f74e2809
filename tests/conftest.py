import shutil
import zlib
from contextlib import AsyncExitStack

import pytest
import redis.asyncio
from hypothesis import settings

from gpu_scaler.faults import log
from gpu_scaler.store import MemoryBackend, RedisBackend, SqliteBackend, Store
from rig import install
from rig.card import GIB, MIB, Card
from rig.redis import Redis
from rig.scripted import LATER, Exporter, ScriptedOllama
from rig.service import DESKTOP, service_for

SLOW_SHARES = 30
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-versions", action="store_true", help="also run older versions of Open WebUI and Ollama")
    parser.addoption("--slow", action="store_true", help="also run the slow variants of what is tested anyway")
    parser.addoption("--slow-share", type=int, metavar="N", help=f"also run one of {SLOW_SHARES} shares of those")
    parser.addoption("--wine", action="store_true", help="also run the command and serve on Windows Python, under Wine")
    parser.addoption("--real-only", action="store_true", help="leave out the tests in which Ollama is a scripted one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests that share one Open WebUI run in one process, and all others in a second."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("stack" if "webui_server" in item.fixturenames else "rest"))

    def is_in_the_share(item):
        share = config.getoption("--slow-share")
        return share is not None and (zlib.crc32(item.name.encode()) - share) % SLOW_SHARES == 0

    def is_left_out(item):
        wanted = {"slow": config.getoption("--slow") or is_in_the_share(item), "wine": config.getoption("--wine")}
        needs_a_flag = any(item.get_closest_marker(name) and not is_wanted for name, is_wanted in wanted.items())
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


@pytest.fixture
async def start(tmp_path):
    """Starts a scripted Ollama on a card with a desktop, and the filter's service for it."""
    async with AsyncExitStack() as stack:

        async def started(shape="llama-1b", total=8 * GIB, sensor="nvidia", version=LATER, **valves):
            card = Card(tmp_path, total)
            card.set(runtime=300 * MIB, other=DESKTOP, scratch=32 * MIB)
            ollama = stack.enter_context(ScriptedOllama(card, shape, version))
            exporter = stack.enter_context(Exporter(card, amd=sensor == "amd")) if sensor else None
            return ollama, await stack.enter_async_context(service_for(ollama.url, exporter, **valves))

        yield started


@pytest.fixture(params=["memory", "SQLite", "Redis"])
async def connect(request, tmp_path):
    """Each call gives another worker's view of the same state."""
    if request.param != "Redis":
        memory = MemoryBackend()
        yield lambda: Store(memory if request.param == "memory" else SqliteBackend(tmp_path / "new/state.sqlite3"))
        return
    request.getfixturevalue("real_stack")
    with Redis(tmp_path) as server:
        async with redis.asyncio.from_url(server.address, decode_responses=True) as client:
            yield lambda: Store(RedisBackend(client, "test:"))
