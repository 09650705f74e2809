"""Installing, updating and removing the function, and faults of its own."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gpu_scaler.cli.login import Login
from gpu_scaler.cli.making_room import Orders
from gpu_scaler.cli.webui import FUNCTION_FILE, WebUI
from rig.card import GIB
from rig.marks import slow
from rig.process import wait_for
from rig.scripted import MODEL, OUT_OF_MEMORY, Exporter, Fault
from rig.webui import ADMIN
from vram_estimator import InputError

ROOT = Path(__file__).parents[2]
SOURCE = FUNCTION_FILE.read_text()
STRICT_VALVES = "class AdminValves(LenientValves)", "class AdminValves(BaseModel)"
MESSAGES = [{"role": "user", "content": "Hi"}]


def reinstall(webui, content=None):
    """New code gives a new Filter, which remembers no fault."""
    webui.admin.install((content or SOURCE) + f"\n# {os.urandom(8).hex()}\n")
    webui.mark()


def patched(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


def attempts(webui, scripted, page):
    """How often a request that always fails is sent, from the page and from a client that runs no hooks."""
    counts = []
    for ask in (
        lambda: page.chat(MODEL).ask().error,
        lambda: webui.http.post("/ollama/api/chat", json={"model": MODEL, "messages": MESSAGES}).json()["detail"],
    ):
        scripted.faults, scripted.chats = [Fault()] * 50, []
        assert ask() == OUT_OF_MEMORY
        counts.append(len(scripted.chats))
    scripted.faults = []
    assert page.chat(MODEL).ask().whole
    return counts


def test_the_wrapper_follows_the_function_and_never_stacks(webui, scripted, page):
    for _ in range(3):
        reinstall(webui)
    assert attempts(webui, scripted, page) == [4, 4]

    webui.set_valves(max_retries=2)
    # Its Filter cannot work, and its valves refuse the saved value. Open WebUI makes the Filter before it finds that.
    broken = patched(SOURCE, "self._recent_chats, self._hooks = RecentChats(), Hooks()", "self._recent_chats = None")
    with pytest.raises(InputError, match="refused"):
        webui.admin.install(patched(patched(broken, "limits=(0, 10),", "limits=(3, 10),"), *STRICT_VALVES))
    assert attempts(webui, scripted, page) == [3, 3]

    webui.toggle()
    assert attempts(webui, scripted, page) == [1, 1]
    webui.toggle()
    webui.toggle("/global")
    assert attempts(webui, scripted, page) == [1, 1]
    with pytest.raises(InputError, match="not Global"):
        Orders(webui.url, webui.token).send("release")
    attached = {"id": MODEL, "name": MODEL, "meta": {"filterIds": ["gpu_scaler"]}, "params": {}}
    webui.call("/api/v1/models/create", attached)
    webui.models()
    assert attempts(webui, scripted, page) == [3, 3]
    webui.call("/api/v1/models/model/delete", {"id": MODEL})
    assert webui.admin.uninstall()
    webui.models()
    assert attempts(webui, scripted, page) == [1, 1]


def test_real_chats_work_while_the_function_is_updated_disabled_and_deleted(webui, smol, ollama):
    chat = smol()
    for change in (lambda: reinstall(webui), webui.toggle, webui.admin.uninstall):
        assert chat.ask().whole
        change()
    assert chat.ask().whole
    assert ollama.loads == [-1]


COUNT_WATCHERS = """
import asyncio
class Pipe:
    async def pipe(self, body):
        return str(sum(task.get_coro().__qualname__ == "Watcher._keep_watching" for task in asyncio.all_tasks()))
"""


def test_updates_leave_no_watcher_behind(webui, scripted, page):
    webui.set_valves(cooldown_seconds=0)
    webui.add_function("watchers", COUNT_WATCHERS)
    webui.toggle(function_id="watchers")
    webui.models()
    try:
        scripted.card.fill(leave=GIB)
        for _ in range(3):
            reinstall(webui)
            assert page.chat(MODEL).ask().whole and scripted.loaded.layers < 17
        wait_for(lambda: page.chat("watchers").ask().text == "1", 10)
    finally:
        webui.call("/api/v1/functions/id/watchers/delete", method="DELETE")


def files_open_in(webui, name):
    links = []
    for file in Path(f"/proc/{webui.process.pid}/fd").iterdir():
        with suppress(OSError):
            links.append(str(file.readlink()))
    return sum(link.endswith(name) for link in links)


def connections_to(server):
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return sum(row[2].endswith(f":{server.port:04X}") and row[3] == "01" for row in rows)


def test_updates_leave_no_connection_behind(webui, scripted, page):
    with Exporter(scripted.card) as exporter:
        webui.set_valves(gpu_sources=f"{scripted.url} = {exporter.url}")
        for _ in range(3):
            reinstall(webui)
            assert page.chat(MODEL).ask().whole
        # SQLite keeps the main file open for as long as any connection has a lock on it.
        wait_for(lambda: files_open_in(webui, "gpu_scaler/state.sqlite3-wal") == connections_to(exporter) == 1, 20)


WHAT_IS_READ = """
import ctypes
from open_webui.models.functions import Functions
class Pipe:
    readings = 0
    def __init__(self):
        read = type(Functions).get_functions_by_type
        async def counting(kind, *arguments, **options):
            self.readings += kind == "filter"
            return await read(Functions, kind, *arguments, **options)
        Functions.get_functions_by_type = counting
    async def pipe(self, body):
        status = ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetCount_v2(ctypes.byref(ctypes.c_uint()))
        return f"{self.readings} {'closed' if status else 'open'}"
"""


def test_between_requests_the_code_is_not_read_and_nvml_is_closed_once_nothing_is_loaded(webui, scripted, page):
    def report():
        asked = {"model": "readings", "messages": [{"role": "user", "content": "Hi"}], "stream": False}
        return webui.call("/api/chat/completions", asked)["choices"][0]["message"]["content"].split()

    webui.add_function("readings", WHAT_IS_READ)
    webui.toggle(function_id="readings")
    webui.models()
    try:
        assert page.chat(MODEL).ask().whole
        time.sleep(4)
        readings, nvml = report()
        scripted.crash()
        wait_for(lambda: time.sleep(1) or report()[1] == "closed", 20)
        assert (nvml, report()[0]) == ("open", readings)
    finally:
        webui.call("/api/v1/functions/id/readings/delete", method="DELETE")


def goes_through_with_one_line(webui, chat, words):
    assert all(chat.ask().whole for _ in range(3))
    (line,) = webui.said()
    assert words in line


def test_a_lost_card(webui, smol, ollama):
    reinstall(webui)
    chat = smol()
    chat.ask()
    (ollama.card.folder / "gpu0.total").unlink()
    goes_through_with_one_line(webui, chat, "NVML lost the GPU")
    ollama.card.reset()
    ollama.card.fill()
    assert "GPU memory is 100% full" in chat.ask().statuses[0]


def test_state_in_a_later_format_is_left_as_it_is(webui, smol):
    reinstall(webui)
    assert smol().ask().whole
    webui.mark()
    later = webui.stored("""UPDATE documents SET text = '{"format": 3}' RETURNING key, text""")
    try:
        goes_through_with_one_line(webui, smol(), "state in SQLite is unusable")
        # The history is written in the background, so new documents may have come.
        assert later and later.items() <= webui.stored().items()
    finally:
        webui.forget()


@pytest.mark.parametrize("damage", [slow("corrupt"), slow("read-only")])
def test_an_unusable_store(webui, smol, damage):
    reinstall(webui)
    assert smol().ask().whole
    content = bytearray(webui.state_file.read_bytes())
    shutil.rmtree(webui.state_file.parent)
    webui.state_file.parent.mkdir()
    # SQLite opens a file with a later write version for reading only, even for root.
    content[18] = 3
    webui.state_file.write_bytes(b"junk" * 2000 if damage == "corrupt" else content)
    try:
        # The new code may meet the store while it is still being installed.
        webui.mark()
        webui.admin.install(f"{SOURCE}\n# {damage}\n")
        words = "the state file was damaged" if damage == "corrupt" else "state in SQLite is unusable"
        goes_through_with_one_line(webui, smol(), words)
    finally:
        shutil.rmtree(webui.state_file.parent)


@pytest.mark.parametrize(
    ("show", "seconds"), [(["junk"], 0), ({"model_info": {"general.architecture": 7}}, 0), slow(None, 20)]
)
def test_no_usable_description(webui, scripted, page, show, seconds):
    scripted.show, scripted.show_seconds = show or scripted.show, seconds
    goes_through_with_one_line(webui, page.chat(MODEL), "from /api/show")
    assert scripted.loads == [-1]
    scripted.faults = [Fault(), Fault()]
    assert page.chat(MODEL).ask().whole
    assert scripted.loads[-1] == 0


@pytest.mark.parametrize("mark", [{"remote_host": "https://example.com"}, {"details": {"format": "safetensors"}}])
def test_a_model_that_takes_no_layer_count_passes_untouched(webui, scripted, page, mark):
    scripted.show |= mark
    assert attempts(webui, scripted, page) == [1, 1]
    assert webui.said() == []


def test_a_mistyped_valve_is_named_to_the_admin_and_chats_go_on(webui, smol):
    webui.set_valves(vram_size="8 gigs")
    goes_through_with_one_line(webui, smol(), "The valve 'GPU memory size' is ignored: '8 gigs' is not a size")
    assert "write it like 8GB" in smol().ask().statuses[0]


@pytest.mark.parametrize("origin", ["wheel", slow("git")])
def test_the_installed_package_installs_the_function(webui, ollama, tmp_path, origin):
    def run(*command, **env):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=inherited | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    uv, source = (sys.executable, "-m", "uv", "--quiet"), tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs"))
    if origin == "wheel":
        run(*uv, "build", "--wheel", "--python", sys.executable, "--out-dir", "dist", source)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *arguments)
        package = f"git+file://{source}"
    tools = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    run(*uv, "tool", "install", "--python", sys.executable, package, **tools)
    shutil.rmtree(source)

    def command(*arguments):
        login = {"OPEN_WEBUI_EMAIL": f" {ADMIN['email'].upper()} ", "OPEN_WEBUI_PASSWORD": ADMIN["password"]}
        return run(tmp_path / "bin/gpu-scaler", *arguments, f" {webui.url}/ ", **login)

    assert "was removed" in command("uninstall")
    assert "is installed" in command("install")
    webui.set_valves(scaling_start=70)
    webui.toggle()
    assert "already up to date" in command("install")
    row = webui.admin.installed()
    assert (row["content"], row["is_active"], row["is_global"]) == (SOURCE, True, True)
    assert webui.admin.valves(row["id"]) == {"scaling_start": 70}


def test_uninstall_takes_every_copy_and_an_address_from_the_browser_will_do(webui):
    webui.add_function("pasted_again", SOURCE)
    webui.toggle(function_id="pasted_again")
    assert WebUI(f"{webui.url}/admin/functions", webui.token).uninstall()
    assert [row["id"] for row in webui.call("/api/v1/functions/") if "GPU Scaler" in str(row)] == []
    for page in ("/admin/functions/", "/c/0123", "/?models=a"):
        assert WebUI(webui.url + page, webui.token).install() in ("installed", "already up to date")


NAMES_OF_THE_WRAPPED = """
import sys
class Pipe:
    def pipe(self, body):
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("open_webui.")]
        values = [(name, value) for module in modules for name, value in vars(module).items() if callable(value)]
        return " ".join({name for name, value in values if "wrapper.py" in str(getattr(value, "__code__", ""))})
"""


def test_the_manual_names_all_that_is_wrapped_whatever_the_valve_says(webui, scripted, page):
    webui.set_valves(intercept_requests=False)
    webui.add_function("wrapped", NAMES_OF_THE_WRAPPED)
    webui.toggle(function_id="wrapped")
    webui.models()
    try:
        names = page.chat("wrapped").ask().text.split()
    finally:
        webui.call("/api/v1/functions/id/wrapped/delete", method="DELETE")
    assert len(names) == 5 and "wraps five private functions" in (ROOT / "README.md").read_text()
    assert [name for name in names if name not in (ROOT / "filters/README.md").read_text()] == []
    scripted.faults, scripted.chats = [Fault()], []
    assert not webui.http.post("/ollama/api/chat", json={"model": MODEL, "messages": MESSAGES}).is_success
    assert scripted.chats == [{"model": MODEL, "messages": MESSAGES, "stream": True}]


def test_a_login_that_is_no_admins_is_refused_with_its_cause(webui):
    webui.add_user("plain")
    for email, password, cause in (("plain", ADMIN["password"], "is not an admin"), ("plain", "wrong", "did not let")):
        with pytest.raises(InputError, match=cause):
            WebUI(webui.url, Login(email=f"{email}@example.com", password=password)).install()


def test_a_fault_in_the_field_is_logged_with_its_traceback(webui, scripted, page):
    step = "await self._study_foreign_load()\n"
    reinstall(webui, patched(SOURCE, step, "{}['x']\n"))
    assert page.chat(MODEL).ask().whole
    (line,) = webui.said()
    assert re.search(r"KeyError: 'x' \(in gpu-scaler-\S+/gpu_scaler/service/placer.py, line \d+\)", line)
    assert "    {}['x']" in webui.log
