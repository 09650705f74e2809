"""Which programs may be games: those that lie in a library. Each is named after its folder there."""

import json
import os
import re
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path, PureWindowsPath

import psutil

# Each is followed by a game's folder: those of Steam, Epic, GOG, Xbox, Heroic, EA, Ubisoft, Riot and Amazon.
_LIBRARY = re.compile(
    r"/(?:steamapps/common|epic games|gog games|gog galaxy/games|xboxgames|games/heroic(?:/prefixes/default)?"
    r"|ea games|ubisoft game launcher/games|riot games|amazon games/library)/(?=([^/]+)/)",
    re.I,
)
# What the stores sell or install beside games.
_OTHER_FOLDERS = re.compile(
    r"(?:proton\b.*|steam ?linux ?runtime.*|steamworks.*|steam controller.*|steamvr|.*dedicated server.*|launcher"
    r"|epic online services|directxredist|ue_\d.*|gamesave|prefixes|wallpaper[ _]?engine|lossless scaling|obs studio"
    r"|blender|krita|godot engine|aseprite|soundpad|voiceattack|vtube studio|sharex|dsx|borderless gaming"
    r"|mydockfinder|displayfusion|fpsvr|ovr_?advancedsettings|xsoverlay.*|riot client)",
    re.I,
)
# Programs that come with a game or a store, or that one starts, and that may run on after it.
_OTHER_PROGRAMS = re.compile(
    r"install|^unins|setup|updater?\b|redist|crash[ _-]?(?:handler|report|pad|sender)|bugreport|helper"
    r"|overlay|anti-?cheat|^beservice|^wine(?:server|device|boot)|^(?:services|explorer|svchost|plugplay|rpcss)\.exe"
    r"|^(?:steam|heroic|lutris|galaxyclient.*|battle\.net|agent|upc|ubisoftconnect|eadesktop|origin)(?:\.exe|\.sh)?$"
    r"|^(?:xdg-open|firefox.*|chrome|chromium.*|msedge|brave|discord|ollama|llama-server)(?:\.exe)?$",
    re.I,
)
_OTHER_SUBFOLDERS = re.compile(r"/(?:_*commonredist|_*redist|_*installer|drive_c/windows)/", re.I)
# These run the file that they are given. Any other program may just be showing or copying it.
_INTERPRETERS = re.compile(r"(?:(?:ba|da|z)?sh|pythonw?[\d.]*|javaw?|mono|dotnet|love|wine(?:64)?)(?:\.exe)?", re.I)
# Where Heroic and Lutris list what they have installed, as packages and as Flatpaks.
_HEROIC = (".config/heroic", ".var/app/com.heroicgameslauncher.hgl/config/heroic", "AppData/Roaming/heroic")
_LUTRIS = (".local/share/lutris/pga.db", ".var/app/net.lutris.Lutris/data/lutris/pga.db")

# The same for Epic and GOG on Windows.
_EPIC, _GOG = "Epic/EpicGamesLauncher/Data/Manifests", r"SOFTWARE\WOW6432Node\GOG.com\Games"


def _with_slashes(path: str) -> str:
    return path.strip().replace("\\", "/").rstrip("/")


def _heroic_folders(settings: Path) -> Iterator[str]:
    """Epic's list is by id, GOG's lies under "installed", and Amazon's is bare."""
    for store in ("legendaryConfig/legendary", "gog_store", "nile_config/nile"):
        with suppress(OSError, ValueError, AttributeError, LookupError, TypeError):
            listed = json.loads((settings / store / "installed.json").read_bytes())
            games = listed if isinstance(listed, list) else listed.get("installed", listed.values())
            yield from [str(game.get("install_path") or game["path"]) for game in games]


def _xbox_folders(drive: Path) -> list[str]:
    """The file names the drive's libraries: "RGBX", their number in four bytes, and a path in UTF-16 for each."""
    with suppress(OSError, ValueError):
        with (drive / ".GamingRoot").open("rb") as file:
            opening, names = file.read(8), file.read(1 << 16).decode("utf-16-le")
        libraries = [drive / _with_slashes(name).lstrip("/") for name in names.split("\0") if name]
        if opening.startswith(b"RGBX"):
            return [str(game) for library in libraries for game in library.glob("*/") if game.name != "GameSave"]
    return []


def _lutris_folders(database: Path) -> Iterator[str]:
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as opened,
    ):
        yield from [str(row[0]) for row in opened.execute("SELECT directory FROM games WHERE directory != ''")]


def _epic_folders() -> Iterator[str]:
    for manifest in Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"), _EPIC).glob("*.item"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            yield str(json.loads(manifest.read_bytes())["InstallLocation"])


def _gog_folders() -> list[str]:
    folders: list[str] = []
    if sys.platform == "win32":
        import winreg

        # Asking past the last game raises too.
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _GOG) as games:
            for index in count():
                name = winreg.EnumKey(games, index)
                with suppress(OSError), winreg.OpenKey(games, name) as game:
                    folders.append(str(winreg.QueryValueEx(game, "path")[0]))
    return folders


def installed_folders(home: Path) -> list[str]:
    """Of single games, wherever the user has put them. This blocks."""
    listed = [folder for settings in _HEROIC for folder in _heroic_folders(home / settings)]
    listed += [folder for database in _LUTRIS for folder in _lutris_folders(home / database)]
    listed += [*_epic_folders(), *_gog_folders()]
    drives = (Path(each.mountpoint) for each in psutil.disk_partitions() if "cdrom" not in each.opts)
    listed += [folder for drive in drives for folder in _xbox_folders(drive)]
    return [folder for folder in map(_with_slashes, listed) if not home.is_relative_to(folder or "/")]


def programs_run(executable: str, command: Sequence[str], folder: str) -> list[str]:
    """The paths that may be what a process runs. Wine gives a Windows path, and starts in the program's folder."""
    first = _with_slashes(command[0]) if command else ""
    named = [first]
    if _INTERPRETERS.fullmatch(PureWindowsPath(first).name) and {"-c", "-m"}.isdisjoint(command[:2]):
        named += [_with_slashes(word) for word in command[1:] if not word.startswith("-")][:1]
    paths, folder = [_with_slashes(executable)], _with_slashes(folder)
    for name in named:
        is_for_windows = bool(PureWindowsPath(name).drive)
        if is_for_windows or name.startswith("/"):
            paths.append(name)
        # A program's bare name is looked up on the PATH, and a script's in the working folder.
        elif "/" in name or name != first:
            paths.append(f"{folder}/{name.removeprefix('./')}")
        if is_for_windows and folder.startswith("/") and not name.lower().startswith("c:/windows/"):
            paths.append(f"{folder}/{PureWindowsPath(name).name}")
    return list(filter(None, paths))


def _is_listed(path: str, entry: str) -> bool:
    """`entry` is a program's or a folder's path, or the bare name of either."""
    path, entry = path.lower(), entry.lower()
    if "/" in entry:
        return f"{path}/".startswith(f"{entry}/") or f"{path}/".startswith(f"z:{entry}/")
    return entry.removesuffix(".exe").lstrip(".") in re.split(r"/\.?", path.removesuffix(".exe"))


class Libraries:
    def __init__(self, home: Path, games: Sequence[str] = (), not_games: Sequence[str] = ()) -> None:
        def expanded(entries: Sequence[str]) -> list[str]:
            return [re.sub(r"^~(?=/)", lambda _: home.as_posix(), _with_slashes(entry)) for entry in entries]

        self._home, self._games, self._not_games = home, expanded(games), expanded(not_games)
        self._installed: list[str] = []

    def read_the_lists(self) -> None:
        self._installed = installed_folders(self._home)

    def _name_in_a_library(self, path: str) -> str:
        if found := list(_LIBRARY.finditer(path)):
            return found[-1][1]
        if folder := next((folder for folder in self._installed if _is_listed(path, folder)), ""):
            return folder.rpartition("/")[2]
        # Lutris installs here unless it is told otherwise.
        usual = rf"{re.escape(self._home.as_posix())}/games/(?:(?:gog|epic|itch|itchio|humble|amazon)/)?([^/]+)"
        return found_there[1] if (found_there := re.match(usual, path, re.I)) else ""

    def is_no_game(self, paths: Sequence[str]) -> bool:
        """Even if a game has started it."""
        is_excluded = any(_is_listed(path, entry) for path in paths for entry in self._not_games)
        last = paths[-1] if paths else ""
        return is_excluded or bool(_OTHER_PROGRAMS.search(last.rpartition("/")[2]) or _OTHER_SUBFOLDERS.search(last))

    def game_of(self, paths: Sequence[str]) -> str:
        """Its name, or nothing. What the user has listed goes before any guess."""
        if any(_is_listed(path, entry) for path in paths for entry in self._not_games):
            return ""
        for path in paths:
            for entry in self._games:
                if _is_listed(path, entry) and (name := _name_under(path, entry)):
                    is_named_itself = _is_listed(path.rpartition("/")[2], entry) or path.lower() == entry.lower()
                    return name if is_named_itself or not self.is_no_game(paths) else ""
        names = (name for path in paths if (name := self._name_in_a_library(path)))
        name = next((name for name in names if not _OTHER_FOLDERS.fullmatch(name)), "")
        return "" if self.is_no_game(paths) else name


def _name_under(path: str, entry: str) -> str:
    """A folder that the user lists may be one game's or a whole library, so the name has the next folder too."""
    if "/" not in entry:
        return entry
    within = path[path.lower().index(entry.lower()) + len(entry) :].strip("/")
    return entry.rpartition("/")[2] + (f"/{within.partition('/')[0]}" if "/" in within else "")
