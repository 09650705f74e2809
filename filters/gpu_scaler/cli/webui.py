"""Open WebUI's admin API, as far as installing and checking the function takes."""

import os
import sys
from functools import cache
from getpass import getpass
from pathlib import Path
from typing import Any

import httpx

from gpu_scaler.cli.starter import STARTER_ID, STARTER_SINCE, STARTER_SOURCE
from gpu_scaler.domain.names import server_key, web_address
from gpu_scaler.transport import blocking_client
from vram_estimator.settings import parse_version
from vram_estimator.units import InputError

FUNCTION_ID = "gpu_scaler"
FUNCTION_FILE = Path(__file__).parent.parent.parent / "gpu_scaler_function.py"
KEY_VARIABLE = "OPEN_WEBUI_API_KEY"
_FUNCTIONS = "/api/v1/functions"
_DESCRIPTION = "Keeps Ollama answering when the GPU fills up."


@cache
def _typed_key() -> str:
    return getpass("An admin's API key or JWT token (Open WebUI: Settings > Account): ")


def admin_key(may_ask: bool = True) -> str:
    key = os.environ.get(KEY_VARIABLE, "")
    if may_ask and not key.strip() and sys.stdin.isatty():
        key = _typed_key()
    key = key.strip().removeprefix("Bearer ").strip()
    if not key:
        raise InputError(f"set {KEY_VARIABLE} to an admin's API key or JWT token (Open WebUI: Settings > Account)")
    if not (key.isascii() and key.isprintable()):
        raise InputError("the key holds characters that no key has; copy it again")
    return key


class WebUI:
    def __init__(self, url: str, key: str, seconds: float = 300) -> None:
        self.name = server_key(url)
        timeout = httpx.Timeout(seconds, connect=min(10, seconds))
        self._http = blocking_client(web_address(url), headers={"Authorization": f"Bearer {key}"}, timeout=timeout)

    def call(self, method: str, path: str, body: object = None) -> Any:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise InputError(f"cannot reach Open WebUI at {self.name}: {error}") from None
        if response.is_redirect:
            raise InputError(f"{self.name} redirects to {response.headers['location']}; give that address instead")
        try:
            reply = response.json()
        except ValueError:
            raise InputError(f"{self.name} does not answer like Open WebUI (status {response.status_code})") from None
        detail = reply.get("detail") if isinstance(reply, dict) else None
        if response.status_code in (401, 403):
            raise InputError(f"Open WebUI did not accept the key, which must be an admin's: {detail}")
        if not response.is_success:
            raise InputError(f"Open WebUI refused {path} with status {response.status_code}: {detail}")
        return reply

    def installed(self) -> dict[str, Any] | None:
        """The function's row, whatever id it was given when it was pasted in."""
        for row in self.call("GET", f"{_FUNCTIONS}/"):
            title = ((row.get("meta") or {}).get("manifest") or {}).get("title")
            if row["id"] == FUNCTION_ID or title == "GPU Scaler":
                return dict(self.call("GET", f"{_FUNCTIONS}/id/{row['id']}"))
        return None

    def valves(self, function_id: str) -> dict[str, Any]:
        return self.call("GET", f"{_FUNCTIONS}/id/{function_id}/valves") or {}

    def install(self, content: str | None = None) -> str:
        """Returns what was done."""
        content = content or FUNCTION_FILE.read_text(encoding="utf-8")
        row, done = self.installed(), "already up to date"
        form = {"id": FUNCTION_ID, "name": "GPU Scaler", "content": content, "meta": {"description": _DESCRIPTION}}
        if not row:
            row, done = self.call("POST", f"{_FUNCTIONS}/create", form), "installed"
        elif row["content"] != content:
            self.call("POST", f"{_FUNCTIONS}/id/{row['id']}/update", form | {"id": row["id"], "name": row["name"]})
            done = "updated"
        for flag, route in (("is_active", "toggle"), ("is_global", "toggle/global")):
            if not row[flag]:
                self.call("POST", f"{_FUNCTIONS}/id/{row['id']}/{route}")
        if parse_version(str(self.call("GET", "/api/version")["version"])) >= STARTER_SINCE:
            self._install_starter()
        return done

    def _starter(self) -> dict[str, Any] | None:
        return next((row for row in self.call("GET", f"{_FUNCTIONS}/") if row["id"] == STARTER_ID), None)

    def _install_starter(self) -> None:
        meta = {"description": "Starts GPU Scaler with Open WebUI."}
        form = {"id": STARTER_ID, "name": "GPU Scaler start-up", "content": STARTER_SOURCE, "meta": meta}
        row = self.call("POST", f"{_FUNCTIONS}/{f'id/{STARTER_ID}/update' if self._starter() else 'create'}", form)
        if not row["is_active"]:
            self.call("POST", f"{_FUNCTIONS}/id/{STARTER_ID}/toggle")

    def uninstall(self) -> bool:
        if self._starter():
            self.call("DELETE", f"{_FUNCTIONS}/id/{STARTER_ID}/delete")
        if row := self.installed():
            self.call("DELETE", f"{_FUNCTIONS}/id/{row['id']}/delete")
        return row is not None
