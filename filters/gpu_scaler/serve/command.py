"""What the flags of `gpu-scaler serve` do."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from gpu_scaler.ollama.client import METRICS_PATH, PROTOCOL, PROTOCOL_HEADER
from gpu_scaler.serve.access import is_loopback
from gpu_scaler.serve.app import refuse_to_be_own_upstream, serve
from gpu_scaler.serve.files import keep_failure, kept_failures, log_file, own_key
from gpu_scaler.serve.settings import ServeSettings, SettingsSource, read_settings
from vram_estimator.units import InputError

if sys.platform == "win32":
    from gpu_scaler.serve.at_windows_login import start_at_login, stop_starting_at_login
else:
    from gpu_scaler.serve.at_login import start_at_login, stop_starting_at_login

_STARTING_SECONDS = 30


def _wait_until_it_answers(url: str) -> None:
    deadline = time.monotonic() + _STARTING_SECONDS
    while time.monotonic() < deadline and not kept_failures("serve"):
        with suppress(httpx.HTTPError):
            if (
                PROTOCOL_HEADER
                in httpx.head(url + METRICS_PATH, headers={PROTOCOL_HEADER: PROTOCOL}, trust_env=False).headers
            ):
                return
        time.sleep(0.25)
    log = log_file() if sys.platform == "win32" else "journalctl --user -u gpu-scaler"
    cause = next(iter(kept_failures("serve")), f"See: {log}")
    raise InputError(f"it is set to start at login, but does not answer at {url}. {cause}")


def _install(settings: ServeSettings, ollama: str | None, listen: str | None, config: Path | None) -> None:
    """Only what was given is fixed in the command, so that the file can still change the rest."""
    refuse_to_be_own_upstream(settings)
    is_named = ollama or "OLLAMA_HOST" in os.environ
    given = {"--ollama": is_named and settings.ollama_url, "--listen": listen, "--config": config and config.resolve()}
    keep_failure("serve", "")
    start_at_login([str(word) for flag, value in given.items() if value for word in (flag, value)])
    _wait_until_it_answers(url := f"http://127.0.0.1:{settings.port}")
    print(f"GPU Scaler is running at {url}, and starts at every login. Point your clients there in place of Ollama.")
    if not is_loopback(settings.host):
        print(f"Open WebUI in a container or on another machine also needs this in its connection's key: {own_key()}")


def serve_command(
    ollama: str | None, listen: str | None, config: Path | None, at_login: bool | None, prints_key: bool
) -> None:
    try:
        if prints_key:
            print(own_key())
        elif at_login is False:
            was_set = stop_starting_at_login()
            print(f"GPU Scaler {'has stopped, and no longer starts' if was_set else 'was not set to start'} at login.")
        elif at_login:
            _install(read_settings(config, ollama, listen), ollama, listen, config)
        else:
            serve(SettingsSource(config, ollama, listen))
    except OSError as error:
        raise InputError(f"cannot use {error.filename or 'its folder for settings'}: {error.strerror}") from None
