"""Games that nobody announces."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gpu_scaler.cli.launching import _Family
from gpu_scaler.serve.libraries import Libraries, programs_run
from gpu_scaler.serve.processes import Processes
from rig.card import GIB, MIB
from rig.process import wait_for
from rig.scripted import MODEL
from rig.serve import STEAM, Serve, installed, playing

HOME = Path("/home/me")
COMMON = f"{HOME}/{STEAM}"
WINE = f"{COMMON}/Proton 9.0/files/bin/wine64-preloader"
HI = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": False}


def game_of(executable, *command, folder="/", home=HOME, **lists):
    libraries = Libraries(home, **lists)
    libraries.read_the_lists()
    return libraries.game_of(programs_run(executable, command or [executable], folder))


@pytest.mark.parametrize(
    ("process", "name"),
    [
        ([f"{COMMON}/Fox Hunt/bin/foxhunt"], "Fox Hunt"),
        (["/mnt/disk/SteamLibrary/SteamApps/Common/Crash Bandicoot/CrashBandicoot.exe"], "Crash Bandicoot"),
        ([WINE, r"Z:\home\me\.steam\steam\steamapps\common\Fox Hunt\Fox.exe"], "Fox Hunt"),
        (["/usr/bin/bash", "/bin/sh", f"{COMMON}/Fox Hunt/start.sh"], "Fox Hunt"),
        (["/usr/bin/java", "java", "-Xmx4g", "-jar", f"{COMMON}/Fox Hunt/fox.jar"], "Fox Hunt"),
        ([r"C:\Program Files\Epic Games\Owl\Binaries\Owl-Win64-Shipping.exe"], "Owl"),
        ([r"D:\GOG Games\Bear\bear.exe"], "Bear"),
        ([r"C:\Program Files (x86)\GOG Galaxy\Games\Bear\bear.exe"], "Bear"),
        ([r"C:\Program Files\EA Games\Elk\elk.exe"], "Elk"),
        ([r"C:\Program Files (x86)\Ubisoft\Ubisoft Game Launcher\games\Ibex\ibex.exe"], "Ibex"),
        ([r"C:\Riot Games\Riot Client\RiotClientServices.exe"], ""),
        ([r"C:\XboxGames\Wolf\Content\wolf.exe"], "Wolf"),
        ([f"{HOME}/Games/Heroic/Lynx/lynx"], "Lynx"),
        ([f"{HOME}/Games/hare/hare.x86_64"], "hare"),
        ([f"{HOME}/Games/gog/otter/game/otter"], "otter"),
        ([f"{HOME}/.steam/steam/ubuntu12_32/steam"], ""),
        ([WINE, r"C:\windows\system32\services.exe"], ""),
        (["/usr/bin/python3", "python3", f"{COMMON}/Proton - Experimental/proton", "run"], ""),
        ([f"{COMMON}/SteamLinuxRuntime_sniper/pressure-vessel/bin/pv-bwrap"], ""),
        ([r"D:\Steam\steamapps\common\wallpaper_engine\wallpaper64.exe"], ""),
        ([f"{COMMON}/Fox Hunt/FoxLauncher.exe"], "Fox Hunt"),
        ([f"{COMMON}/Fox Hunt/UnityCrashHandler64.exe"], ""),
        ([f"{COMMON}/Fox Hunt/_CommonRedist/DirectX/dx.exe"], ""),
        ([r"D:\GOG Games\Bear\unins000.exe"], ""),
        ([r"C:\Program Files (x86)\Epic Games\Launcher\Portal\Binaries\EpicWebThing.exe"], ""),
        (["/usr/bin/vim", "vim", f"{COMMON}/Fox Hunt/settings.ini"], ""),
        (["/usr/bin/bash", "bash", "-c", f"{COMMON}/Fox Hunt/size; ls"], ""),
    ],
)
def test_what_is_a_game(process, name):
    assert game_of(*process) == name


def test_a_working_folder_counts_only_for_what_is_run_from_it():
    assert game_of("/usr/bin/bash", "bash", folder=f"{COMMON}/Fox Hunt") == ""
    assert game_of("/usr/bin/bash", "bash", "start.sh", folder=f"{COMMON}/Fox Hunt") == "Fox Hunt"
    assert game_of("/usr/bin/wine", r"C:\Hare\hare.exe", folder=f"{HOME}/Games/hare/drive_c/Hare") == "hare"
    assert game_of("/usr/bin/wine", r"C:\windows\system32\conhost.exe", folder=f"{HOME}/Games/hare") == ""
    assert game_of("/usr/bin/python3", "python3", "-m", "http.server", folder=f"{HOME}/Games/hare") == ""


@pytest.mark.parametrize("entry", ["MOLE", "mole.exe", "~/old/Mole/", r"\home\me\old\Mole\mole.exe", "~/old"])
def test_the_user_can_list_a_game_in_several_ways(entry):
    assert game_of(f"{HOME}/old/Mole/mole.exe", games=[entry]).lower().removeprefix("old/").startswith("mole")
    assert game_of(f"{HOME}/older/Vole/vole.exe", games=[entry]) == ""


def test_what_the_user_lists_goes_before_any_guess():
    assert game_of(f"{COMMON}/Blender/blender", games=["blender"]) == "blender"
    assert game_of("/opt/Rocket Launcher", games=["rocket launcher"]) == "rocket launcher"
    assert game_of(f"{HOME}/.minecraft/runtime/bin/java", games=["minecraft"]) == "minecraft"
    assert [game_of(f"/{name}/bin/run", games=["/a", "/b"]) for name in "ab"] == ["a/bin", "b/bin"]
    assert game_of("/opt/mole/setup", games=["/opt/mole"]) == ""
    assert game_of(f"{COMMON}/Fox Hunt/foxhunt", not_games=["fox hunt"]) == ""


def test_heroic_and_lutris_say_where_else_their_games_are(tmp_path):
    lists = {
        "legendaryConfig/legendary": {"id": {"install_path": "/disk/Owl"}},
        "gog_store": {"installed": [{"install_path": "/disk/Bear/"}]},
        "nile_config/nile": [{"id": "amzn1", "version": "1", "path": "/disk/Crane"}],
    }
    for store, listed in lists.items():
        (folder := tmp_path / ".config/heroic" / store).mkdir(parents=True)
        (folder / "installed.json").write_text(json.dumps(listed))
    (folder := tmp_path / ".local/share/lutris").mkdir(parents=True)
    with closing(sqlite3.connect(folder / "pga.db")) as database, database:
        database.execute("CREATE TABLE games (directory)")
        database.executemany("INSERT INTO games VALUES (?)", [("/disk/hare",), (None,), ("",), (str(tmp_path),)])
    paths = ("/disk/Owl/a", "/disk/Bear/b", "/disk/hare/c", "/disk/Owls/d", f"{tmp_path}/e", "/disk/Crane/f")
    assert [game_of(path, home=tmp_path) for path in paths] == ["Owl", "Bear", "hare", "", "", "Crane"]
    (folder / "pga.db").write_text("damaged")
    assert game_of("/disk/Owl/a", home=tmp_path) == "Owl"


def test_game_pass_says_on_each_drive_where_its_library_is(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "disk_partitions", lambda: [SimpleNamespace(mountpoint=str(tmp_path), opts="rw,fixed")])
    (tmp_path / "Spiele/Größe/Wolf/Content").mkdir(parents=True)
    path = f"{tmp_path}/Spiele/Größe/Wolf/Content/wolf.exe"
    for opening, name in ((b"RGBX\1\0\0\0", "Wolf"), (b"junk\1\0\0\0", ""), (b"RGBX\1", "")):
        (tmp_path / ".GamingRoot").write_bytes(opening + "Spiele\\Größe\0".encode("utf-16-le"))
        assert game_of(path) == name


@pytest.mark.skipif(sys.platform != "linux", reason="it starts shell scripts")
def test_a_game_lasts_until_its_last_process_ends(tmp_path):
    """A wrapper turns into the game's script, which starts a program from elsewhere and leaves a reporter behind."""
    folder, processes = tmp_path / STEAM / "Stoat", Processes(Libraries(tmp_path))
    engine, reporter = installed(tmp_path / "engine"), installed(folder / "CrashReporter")
    (script := folder / "start.sh").write_text(f"{engine} 2.5 & {reporter} 4 & sleep 0.5")
    processes.running_games()
    # It is not waited for, and so stays in the list of processes.
    with subprocess.Popen(["sh", "-c", f"sleep 0.3; exec sh {script}"]):
        assert "Stoat" not in processes.running_games()
        wait_for(lambda: "Stoat" in processes.running_games(), 2)
        started = time.monotonic()
        wait_for(lambda: "Stoat" not in processes.running_games(), 10)
        assert 1.5 < time.monotonic() - started < 3.5


def test_a_game_that_hides_its_arguments_is_known_by_its_path(tmp_path, monkeypatch):
    def refuse(_):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "cmdline", refuse)
    monkeypatch.setattr(psutil.Process, "exe", lambda _: r"C:\Riot Games\Marten\marten.exe")
    assert Processes(Libraries(tmp_path)).running_games().keys() == {"Marten"}


def test_on_windows_no_process_is_asked_what_lies_in_its_memory(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("gpu_scaler.serve.processes._GOES_BY_THE_PATH", True)
    for question in ("cmdline", "cwd", "environ"):
        monkeypatch.setattr(psutil.Process, question, lambda _, question=question: asked.append(question))
    monkeypatch.setattr(psutil.Process, "exe", lambda _: r"C:\Riot Games\Marten\marten.exe")
    assert (Processes(Libraries(tmp_path)).running_games().keys(), asked) == ({"Marten"}, [])

    monkeypatch.setattr("sys.platform", "win32")
    family = _Family()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        assert (family.has_a_running_member(), asked) == (False, [])
        stranger.kill()


def play(serve, scripted, name, size, seconds=2):
    """Whether it was given its memory, and whether a model was loaded then."""
    starts, ends = serve.log.count("has started"), serve.log.count("has ended")
    with playing(serve.folder / STEAM / name / "game", scripted.card) as game:
        wait_for(lambda: serve.log.count("has started") > starts, 10)
        time.sleep(1.5)
        outcome = game.hold(size), bool(scripted.runners)
        time.sleep(seconds)
    wait_for(lambda: serve.log.count("has ended") > ends, 10)
    return outcome


@pytest.fixture
def serve(scripted, tmp_path):
    """For it, a game that has run for 3 s is past its menu."""
    with Serve(tmp_path / "home", scripted.url, scripted.card, cooldown_seconds=1).in_a_hurry(3) as server:
        yield server


def test_a_small_game_unloads_nothing_once_it_is_known_and_a_large_one_still_does(serve, scripted):
    play(serve, scripted, "Cards", 200 * MIB)
    serve.http.post("/api/chat", json=HI)
    assert play(serve, scripted, "Cards", 200 * MIB) == (True, False)
    wait_for(lambda: scripted.runners, 20, "the model to come back")
    assert play(serve, scripted, "Fox Hunt", 3500 * MIB) == (True, False)
    serve.restart()
    serve.http.post("/api/chat", json=HI)
    assert play(serve, scripted, "Cards", 200 * MIB) == (True, True)
    assert play(serve, scripted, "Fox Hunt", 3500 * MIB) == (True, False)


def test_a_game_that_crashes_at_once_teaches_nothing_and_a_chat_keeps_out_of_its_way(scripted, tmp_path):
    with Serve(tmp_path / "home", scripted.url, scripted.card) as serve:
        play(serve, scripted, "Fox Hunt", 0)
        chat_beside_a_game_and_a_restart(serve, scripted)


def chat_beside_a_game_and_a_restart(serve, scripted):
    with playing(serve.folder / STEAM / "Fox Hunt/game", scripted.card) as game:
        wait_for(lambda: serve.log.count("may have the GPU") == 2, 5)
        time.sleep(0.3)
        answer = serve.http.post("/api/chat", json=HI | {"gpu_scaler": {"wants_status_lines": True}}).json()
        assert "set aside for a game" in answer["gpu_scaler"][0] and game.hold(4 * GIB - 100 * MIB)
        assert "Note: GPU memory is set aside for Fox Hunt, until that ends" in serve.run("resume").stdout
        wait_for(lambda: "Fox Hunt held 3." in serve.run("status").stdout, 20)
        serve.restart()
        game.hold(0)
        serve.http.post("/api/chat", json=HI)
        assert scripted.loads == [0]


def test_a_game_that_fails_to_start_beside_a_model_gets_the_whole_card_next_time(serve, scripted):
    for _ in range(2):
        play(serve, scripted, "Fox Hunt", 200 * MIB)
    serve.http.post("/api/chat", json=HI)
    assert play(serve, scripted, "Fox Hunt", 3500 * MIB, seconds=0) == (False, True)
    assert play(serve, scripted, "Fox Hunt", 3500 * MIB) == (True, False)


def test_a_game_under_run_gets_what_run_asks_for_and_no_more(serve, scripted):
    serve.http.post("/api/chat", json=HI)
    assert (
        serve.run("run", "--vram", "1GB", "--", installed(serve.folder / STEAM / "Fox Hunt/game"), "2").returncode == 0
    )
    assert "Fox Hunt has started" in serve.log and scripted.runners and len(scripted.loads) == 1


def test_run_finds_it_with_no_key(serve, scripted):
    serve.http.post("/api/chat", json=HI)
    ended = serve.run("run", "--", "cat", scripted.card.folder / f"gpu0.pid{os.getpid()}")
    assert (ended.stdout, ended.stderr, ended.returncode) == ("0", "", 0)
    wait_for(lambda: scripted.runners, 20, "the model to come back")


@pytest.mark.parametrize(
    ("path", "keeps_the_card"),
    [("Observer/game", True), ("Fox Hunt/FoxServer", False), ("Fox Hunt Dedicated/game", False)],
)
def test_with_no_sensor_a_program_that_fills_the_ram_keeps_the_card_unless_it_is_a_server(
    scripted, tmp_path, path, keeps_the_card
):
    (program := tmp_path / "home" / STEAM / path).parent.mkdir(parents=True)
    command = [shutil.copy(shutil.which("dd"), program), "if=/dev/zero", "bs=1100M", "count=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.read(1)
            with Serve(tmp_path / "home", scripted.url) as serve:
                wait_for(lambda: "is running" in serve.log, 10)
                time.sleep(1)
                serve.http.post("/api/chat", json=HI).raise_for_status()
                assert (scripted.loads == [0]) == keeps_the_card
        finally:
            process.kill()
