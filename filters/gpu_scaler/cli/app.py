"""The commands and their flags. Each imports what it needs when it runs, so that the others start quickly."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from vram_estimator.units import InputError

app = typer.Typer(
    help="Installs and checks GPU Scaler, and works out how much of a model fits on a GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
WebUIAddress = Annotated[str, typer.Argument(metavar="URL", help="Open WebUI's address, like http://localhost:3000.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print("Error:", "".join(c if c.isprintable() else " " for c in str(error)), file=sys.stderr)
        raise typer.Exit(1) from None


@app.command()
def install(url: WebUIAddress) -> None:
    """Install or update the function, and switch it on for all models. Saved valves are kept.

    An admin's key is read from OPEN_WEBUI_API_KEY, or asked for.
    """
    from gpu_scaler.cli.webui import WebUI, admin_key

    with _plain_errors():
        webui = WebUI(url, admin_key())
        print(f"GPU Scaler is {webui.install()} at {webui.name}, and on for all models.")


@app.command()
def uninstall(url: WebUIAddress) -> None:
    """Delete the function and its valves from Open WebUI."""
    from gpu_scaler.cli.webui import WebUI, admin_key

    with _plain_errors():
        webui = WebUI(url, admin_key())
        print(f"GPU Scaler {'was removed from' if webui.uninstall() else 'is not installed at'} {webui.name}.")


@app.command(context_settings={"ignore_unknown_options": True})
def explain(
    error: Annotated[str, typer.Argument(metavar="ERROR_TEXT", help="The error, in quotes.")], as_json: AsJson = False
) -> None:
    """Say what an error from Ollama means, and what to do."""
    from gpu_scaler.failures import EXPLANATIONS, classify

    kind = classify(error)
    meaning, remedy = EXPLANATIONS[kind]
    print(json.dumps({"kind": kind, "meaning": meaning, "remedy": remedy}) if as_json else f"{meaning}\n{remedy}")
