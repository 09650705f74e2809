"""How the command proves to Open WebUI that it acts for an admin."""

import os
import sys
from dataclasses import dataclass, field
from functools import cache
from getpass import getpass

from vram_estimator.units import InputError

KEY_VARIABLE, EMAIL_VARIABLE, PASSWORD_VARIABLE = "OPEN_WEBUI_API_KEY", "OPEN_WEBUI_EMAIL", "OPEN_WEBUI_PASSWORD"
WHERE_KEYS_ARE = "switch API keys on in Admin Settings > Authentication, and make one in Settings > Account"


@dataclass
class Login:
    """An API key or a token. With none, the email and the password are exchanged for a token on first use."""

    key: str = field(default="", repr=False)
    email: str = ""
    password: str = field(default="", repr=False)
    # Why they were refused. They are not tried again, since Open WebUI would soon lock the admin out.
    refusal: str = ""


def _with_key(text: str) -> Login:
    key = text.strip().removeprefix("Bearer ").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError("the key is empty, or holds characters that no key has; copy it again")
    return Login(key)


@cache
def _asked_for(email: str) -> Login:
    if not email:
        print("An admin's email in Open WebUI (or Enter, to give an API key): ", end="", file=sys.stderr, flush=True)
        email = sys.stdin.readline().strip()
    return Login(email=email, password=getpass("Password: ")) if email else _with_key(getpass("API key: "))


def admin_login(may_ask: bool = True) -> Login:
    key, email, password = (os.environ.get(name, "") for name in (KEY_VARIABLE, EMAIL_VARIABLE, PASSWORD_VARIABLE))
    if key.strip():
        return _with_key(key)
    if email.strip() and password:
        return Login(email=email.strip(), password=password)
    if may_ask and sys.stdin.isatty():
        return _asked_for(email.strip())
    raise InputError(
        f"set {EMAIL_VARIABLE} and {PASSWORD_VARIABLE} to an admin's, or {KEY_VARIABLE} to an admin's key "
        f"({WHERE_KEYS_ARE})"
    )
