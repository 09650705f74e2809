"""Open WebUI's admin API, as far as installing and checking the function takes."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel, ConfigDict, Field, RootModel

from gpu_scaler.answers import AnswerError, Several, parsed, wait_for_body
from gpu_scaler.cli.functions import FUNCTION_ID, STARTER, STARTER_ID, STARTER_SINCE, function_form
from gpu_scaler.cli.login import WHERE_KEYS_ARE, Login
from gpu_scaler.core.settings.names import server_key, web_address
from gpu_scaler.ollama.address import LOOPBACK
from gpu_scaler.transport import blocking_client
from vram_estimator.settings import parse_version
from vram_estimator.units import InputError

FUNCTION_FILE = Path(__file__).parent.parent.parent / "gpu_scaler_function.py"
_FUNCTIONS = "/api/v1/functions"
# Under Docker's usual command, and as `open-webui serve`.
USUAL_PORTS = (3000, 8080)
_PAGE = re.compile(r"/(?:admin|auth|workspace|playground|notes|channels|c|s)(?:/.*)?$", re.I)
ShapeT = TypeVar("ShapeT")


class _Refusal(BaseModel):
    detail: Any = None


class _Session(BaseModel):
    # An account with a second factor gets none for its password alone.
    token: str | None = Field(default=None, pattern=r"^[!-~]*$")
    role: str = ""


class _Version(BaseModel):
    version: str


class _Meta(BaseModel):
    manifest: dict[str, Any] | None = None


class _Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: str = Field(pattern=r"^\w+$")
    name: str = ""
    is_active: bool = False
    is_global: bool = False
    content: str = ""
    meta: _Meta = _Meta()

    @property
    def is_ours(self) -> bool:
        """Whatever id it was given when it was pasted in."""
        return self.id == FUNCTION_ID or (self.meta.manifest or {}).get("title") == "GPU Scaler"


class RefusedError(InputError):
    def __init__(self, text: str, status: int, detail: str) -> None:
        super().__init__(text)
        self.status, self.detail = status, detail


def _without_the_page(url: str) -> str:
    """People copy the address from their browser."""
    parts = urlsplit(web_address(url))
    return parts._replace(path=_PAGE.sub("", parts.path).rstrip("/"), query="", fragment="").geturl()


class WebUI:
    def __init__(self, url: str, login: Login | str, seconds: float = 300) -> None:
        """In place of a login, a key will do."""
        url = _without_the_page(url)
        self.name, self._seconds = server_key(url), seconds
        self._login = Login(login) if isinstance(login, str) else login
        self._http = blocking_client(url, timeout=httpx.Timeout(seconds, connect=min(10, seconds)))

    def _ask(self, method: str, path: str, body: object, shape: type[ShapeT], headers: dict[str, str]) -> ShapeT:
        try:
            with self._http.stream(method, path, json=body, headers=headers) as response:
                answer, status = wait_for_body(response, self._seconds), response.status_code
            if response.has_redirect_location:
                raise InputError(f"{self.name} redirects to {response.headers['location']}; give that address instead")
            if response.is_success:
                return parsed(answer, shape)
            detail = str(parsed(answer, _Refusal).detail)
        except httpx.HTTPError as error:
            raise InputError(f"cannot reach Open WebUI at {self.name}: {error}") from None
        except AnswerError as error:
            raise InputError(f"{self.name} does not answer like Open WebUI: its answer to {path} {error}") from None
        raise RefusedError(f"Open WebUI refused {path} with status {status}: {detail}", status, detail)

    def _sign_in(self) -> None:
        login = self._login
        try:
            form = {"email": login.email, "password": login.password}
            session = self._ask("POST", "/api/v1/auths/signin", form, _Session, {})
        except RefusedError as error:
            if error.status >= 500:
                raise
            login.refusal = f"Open WebUI did not let {login.email} sign in: {error.detail}"
            return
        if not session.token:
            login.refusal = f"{login.email} needs more than a password to sign in, so use a key: {WHERE_KEYS_ARE}"
        elif session.role != "admin":
            login.refusal = f"{login.email} is not an admin in Open WebUI"
        else:
            login.key = session.token

    def get(self, path: str, shape: type[ShapeT]) -> ShapeT:
        return self.call("GET", path, None, shape)

    def post(self, path: str, body: object = None) -> None:
        self.call("POST", path, body, object)

    def call(self, method: str, path: str, body: object, shape: type[ShapeT]) -> ShapeT:
        login = self._login
        if not (login.key or login.refusal):
            self._sign_in()
        if login.refusal:
            raise InputError(login.refusal)
        try:
            return self._ask(method, path, body, shape, {"Authorization": f"Bearer {login.key}"})
        except RefusedError as error:
            if error.status not in (401, 403):
                raise
            # A token expires, and the next call gets another.
            login.key = "" if login.password else login.key
            raise InputError(f"Open WebUI did not accept the key, which must be an admin's: {error.detail}") from None

    def version(self) -> str:
        return self.get("/api/version", _Version).version

    def answers(self) -> bool:
        """It sends no login, since another program may have that port."""
        with suppress(InputError):
            return bool(self._ask("GET", "/api/version", None, _Version, {}))
        return False

    def _functions(self) -> list[_Function]:
        return self.get(f"{_FUNCTIONS}/", Several[_Function])

    def installed(self) -> dict[str, Any] | None:
        """The function's row. Of several, one that is switched on."""
        listed = max((row for row in self._functions() if row.is_ours), key=lambda row: row.is_active, default=None)
        return self.get(f"{_FUNCTIONS}/id/{listed.id}", _Function).model_dump() if listed else None

    def active_copies(self) -> list[str]:
        return [row.id for row in self._functions() if row.is_ours and row.is_active]

    def valves(self, function_id: str) -> dict[str, Any]:
        return self.get(f"{_FUNCTIONS}/id/{function_id}/valves", RootModel[dict[str, Any] | None]).root or {}

    def install(self, content: str | None = None) -> str:
        """Returns what was done."""
        form = function_form(content or FUNCTION_FILE.read_text(encoding="utf-8"))
        row, done = self.installed(), "already up to date"
        if not row:
            row, done = self.call("POST", f"{_FUNCTIONS}/create", form, _Function).model_dump(), "installed"
        elif row["content"] != form["content"]:
            self.post(f"{_FUNCTIONS}/id/{row['id']}/update", form | {"id": row["id"], "name": row["name"]})
            done = "updated"
        for flag, route in (("is_active", "toggle"), ("is_global", "toggle/global")):
            if not row[flag]:
                self.post(f"{_FUNCTIONS}/id/{row['id']}/{route}")
        if parse_version(self.version()) >= STARTER_SINCE:
            self._install_starter()
        return done

    def _has_starter(self) -> bool:
        return any(row.id == STARTER_ID for row in self._functions())

    def _install_starter(self) -> None:
        route = f"id/{STARTER_ID}/update" if self._has_starter() else "create"
        if not self.call("POST", f"{_FUNCTIONS}/{route}", STARTER, _Function).is_active:
            self.post(f"{_FUNCTIONS}/id/{STARTER_ID}/toggle")

    def uninstall(self) -> bool:
        """Every copy, and the start-up function. Returns whether there was any copy."""
        rows = self._functions()
        for row in rows:
            if row.is_ours or row.id == STARTER_ID:
                self.call("DELETE", f"{_FUNCTIONS}/id/{row.id}/delete", None, object)
        return any(row.is_ours for row in rows)


def usual_address() -> str:
    """The first on this machine at which Open WebUI answers. If there is none, it may be about to start."""
    urls = [f"http://{LOOPBACK}:{port}" for port in USUAL_PORTS]
    return next((url for url in urls if WebUI(url, "", 3).answers()), urls[0])
