"""The commands and their flags. Each imports what it needs when it runs, so that the others start quickly."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vram_estimator.units import InputError, parse_size, parse_tokens

if TYPE_CHECKING:
    from gpu_scaler.cli.estimating import Question
    from gpu_scaler.cli.machine import Room
    from gpu_scaler.cli.subjects import Shelf, Subject
    from gpu_scaler.serve.buttons import Action


def _argument(name: str) -> Any:
    """Its command's text explains it, since a list of arguments would show Python's types."""
    return typer.Argument(metavar=name, hidden=True)


app = typer.Typer(
    help="GPU Scaler lets Ollama share one GPU with games, images and batch jobs, so that no reply is lost and "
    "people go first. Begin with 'serve --at-login' beside the GPU, or with 'install URL' for Open WebUI.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # The other kind of help shows Python's types.
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
WebUIAddress = Annotated[str, _argument("URL")]
OptionalWebUI = Annotated[str | None, _argument("URL")]
OllamaAddress = Annotated[str | None, typer.Option(metavar="URL", help="Default: OLLAMA_HOST, or 127.0.0.1:11434.")]
GpuSource = Annotated[str | None, typer.Option(metavar="URL", help="Read the GPU from this metrics exporter.")]
Cards = Annotated[
    list[str] | None,
    typer.Option(metavar="SIZE|NAME", help="Like 12GB or 'RTX 3060', once per card. Default: the sensors."),
]
Draft = Annotated[Path | None, typer.Option(metavar="FILE", help="A draft model for speculative decoding.")]
WebUIOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="OPEN_WEBUI_URL",
        help="Open WebUI's address. Default: gpu-scaler serve if it runs here, or else 127.0.0.1:3000 or :8080.",
    ),
]
MachineOption = Annotated[
    str | None, typer.Option("--on", metavar="MACHINE", help="With several: its name, an Ollama's address, or all.")
]
Amount = Annotated[str | None, typer.Option(metavar="SIZE", help="How much, like 8GB. Default: all of it.")]
ModelName = Annotated[str, _argument("MODEL")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"gpu-scaler {version('gpu-scaler')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    # Windows gives a redirected output an encoding with no block letters.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


@contextmanager
def _plain_errors(kept_for: str = "") -> Iterator[None]:
    """`kept_for` names a command whose output may go unseen, so that `status` shows its error."""
    try:
        yield
    except InputError as error:
        print("Error:", text := "".join(c if c.isprintable() else " " for c in str(error)), file=sys.stderr)
        if kept_for:
            from gpu_scaler.serve.files import keep_failure

            keep_failure(kept_for, text)
        raise typer.Exit(1) from None


@app.command()
def install(url: WebUIAddress) -> None:
    """Install or update the function in Open WebUI.

    URL is like http://localhost:3000. The function is switched on for all models, and its saved settings are kept. It
    asks for an admin's email and password, unless OPEN_WEBUI_EMAIL and OPEN_WEBUI_PASSWORD, or OPEN_WEBUI_API_KEY, are
    set.
    """
    from gpu_scaler.cli.login import admin_login
    from gpu_scaler.cli.webui import WebUI

    with _plain_errors():
        webui = WebUI(url, admin_login())
        print(f"GPU Scaler is {webui.install()} at {webui.name}, and on for all models.")


@app.command()
def uninstall(url: WebUIAddress) -> None:
    """Delete the function and its settings from Open WebUI."""
    from gpu_scaler.cli.login import admin_login
    from gpu_scaler.cli.webui import WebUI

    with _plain_errors():
        webui = WebUI(url, admin_login())
        print(f"GPU Scaler {'was removed from' if webui.uninstall() else 'is not installed at'} {webui.name}.")


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], _argument("-- COMMAND")],
    vram: Amount = None,
    on: MachineOption = None,
    url: WebUIOption = None,
) -> None:
    """Run a program with GPU memory set aside for it.

    The memory is given back when the program and all that it has started have ended.
    """
    from gpu_scaler.cli.making_room import run_with_room

    with _plain_errors(kept_for="run"):
        raise typer.Exit(run_with_room(url, parse_size(vram) if vram else None, on, command))


@app.command()
def release(
    words: Annotated[list[str] | None, _argument("TIME")] = None,
    time: Annotated[str | None, typer.Option("--for", metavar="TIME", help="Like 90m or 1h30m. Default: 2h.")] = None,
    vram: Amount = None,
    on: MachineOption = None,
    url: WebUIOption = None,
) -> None:
    """Unload the models, and keep them off the GPU for a while.

    TIME is the same as --for.
    """
    from gpu_scaler.cli.making_room import orders_for, size_flag
    from gpu_scaler.core.steps.commands import parse_order, result_in_words
    from gpu_scaler.page.text import printable

    with _plain_errors():
        # As in a chat. With a space in it and no quotes, the size ends among the words.
        flags = f"{f'--for {time}' if time else ''} {f'--vram {vram}' if vram else ''}"
        order = parse_order(f"gpu-scaler release {flags} {' '.join(words or ())}")
        result = orders_for(url, on).send(f"release --for {order.seconds:.0f}s{size_flag(order.size_bytes)}", on)
        print(printable(result_in_words(order, result)))


@app.command()
def resume(on: MachineOption = None, url: WebUIOption = None) -> None:
    """End a release."""
    from gpu_scaler.cli.making_room import orders_for
    from gpu_scaler.core.steps.commands import Order, result_in_words
    from gpu_scaler.page.text import printable

    with _plain_errors():
        print(printable(result_in_words(Order(releases=False), orders_for(url, on).send("resume", on))))


def _press(action: "Action", subject: str, priority: str = "") -> None:
    from gpu_scaler.cli.serving import LocalServe
    from gpu_scaler.page.text import printable
    from gpu_scaler.serve.buttons import Press

    with _plain_errors():
        if not (running := LocalServe.find()):
            raise InputError("this needs gpu-scaler serve on this machine. Start it with: gpu-scaler serve --at-login")
        print(*map(printable, running.press(Press(action, subject, priority))), sep="\n")


@app.command()
def unload(model: ModelName) -> None:
    """Have serve unload a model."""
    _press("unload", model)


@app.command()
def pin(model: ModelName) -> None:
    """Have serve load a model and keep it loaded."""
    _press("pin", model)


@app.command()
def unpin(model: ModelName) -> None:
    """Take a pin back."""
    _press("unpin", model)


@app.command()
def not_a_game(
    name: Annotated[list[str], _argument("NAME")],
    undo: Annotated[bool, typer.Option("--undo", help="Take it for a game again.")] = False,
) -> None:
    """Tell serve that a running program is no game.

    NAME is as the page shows it.
    """
    _press("a-game" if undo else "not-a-game", " ".join(name))


@app.command()
def priority(
    client: Annotated[str, _argument("CLIENT")],
    rank: Annotated[str, _argument("person|background|auto")],
) -> None:
    """Tell serve whether a client is a person or background work.

    CLIENT is as the page shows it, like aider. People go first.
    """
    _press("priority", client, rank)


@app.command()
def why(url: OptionalWebUI = None, on: MachineOption = None) -> None:
    """Show how the last models were placed.

    It lists the best plans, with their seconds or what struck them out. URL is Open WebUI's address.
    """
    from gpu_scaler.cli.making_room import orders_for
    from gpu_scaler.cli.status import last_decisions

    with _plain_errors():
        print(last_decisions(orders_for(url, on), on))


@app.command()
def serve(
    ollama: OllamaAddress = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:11435.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings. Default: your serve.toml.")] = None,
    at_login: Annotated[
        bool | None,
        typer.Option("--at-login/--not-at-login", help="Start it now and at every login, or undo that."),
    ] = None,
    key: Annotated[bool, typer.Option("--key", help="Print the key that other machines and containers need.")] = False,
) -> None:
    """Stand in for Ollama, and make room for games as they start."""
    from gpu_scaler.serve.command import serve_command

    with _plain_errors(kept_for="serve" if at_login is None and not key else ""):
        serve_command(ollama, listen, config, at_login, key)


@app.command(context_settings={"ignore_unknown_options": True})
def explain(
    error: Annotated[list[str], _argument("ERROR_TEXT")],
    as_json: AsJson = False,
) -> None:
    """Say what an error from Ollama means, and what to do."""
    from gpu_scaler.core.errors import EXPLANATIONS, classify

    kind = classify(" ".join(error))
    meaning, remedy = EXPLANATIONS[kind]
    print(json.dumps({"kind": kind, "meaning": meaning, "remedy": remedy}) if as_json else f"{meaning}\n{remedy}")


def _number(name: str, text: str) -> int:
    try:
        return parse_tokens(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _switch(text: str | None) -> bool | None:
    words = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False, "auto": None}
    if (word := (text or "auto").strip().lower()) not in words:
        raise InputError(f"--flash-attention must be on or off, not {word!r}")
    return words[word]


@app.command()
def estimate(
    models: Annotated[
        list[str] | None,
        _argument("MODEL"),
    ] = None,
    ctx: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="Context per slot, like 32k. Default: the Modelfile's, or 4096."),
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=-1, metavar="N", help="Price this num_gpu, instead of fitting.")
    ] = None,
    vram: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="The room for the model alone, once per card.")
    ] = None,
    card: Cards = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME|SPEED", help="For the speed: the card's name, or like 448GB/s.")
    ] = None,
    ram_speed: Annotated[str | None, typer.Option(metavar="SPEED", help="Like DDR5-6000 or 80GB/s.")] = None,
    url: Annotated[
        str | None, typer.Option(metavar="URL", help="Open WebUI's address, to use the speeds that it has seen.")
    ] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="Like num_batch. Default: the Modelfile's, or Ollama's pick.")
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", help="Like OLLAMA_NUM_PARALLEL.")] = 1,
    flash_attention: Annotated[str | None, typer.Option(metavar="on|off", help="Default: the engine's choice.")] = None,
    kv_cache_type: Annotated[str, typer.Option(metavar="f16|q8_0|q4_0")] = "f16",
    draft_num_predict: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Tokens that the model drafts. Default: the Modelfile's.")
    ] = None,
    main_gpu: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Use this card alone. Default: the Modelfile's.")
    ] = None,
    ollama_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Default: the server's, or for a file the newest.")
    ] = None,
    projector: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A vision projector that goes with the file.")
    ] = None,
    adapter: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A LoRA adapter that goes with the file.")
    ] = None,
    draft: Draft = None,
    ollama: OllamaAddress = None,
    registry: Annotated[
        str, typer.Option(metavar="URL", envvar="GPU_SCALER_REGISTRY", help="Ollama's library, or a mirror of it.")
    ] = "https://registry.ollama.ai",
    as_json: AsJson = False,
) -> None:
    """Work out whether a model fits, and how fast it would be.

    MODEL is an Ollama model's name, a GGUF file or its URL, hf.co/OWNER/REPO, with or without :QUANT, or a saved
    /api/show reply. With several, it says whether they fit together. With none, it takes all that are installed.
    """
    import vram_estimator as library
    from gpu_scaler.cli.estimating import question_about
    from gpu_scaler.cli.finding import find_subject
    from gpu_scaler.cli.speeds import SpeedFlags

    with _plain_errors():
        room = _stated_room(vram or [], card or [])
        given = {
            "context": _number("--ctx", ctx) if ctx else None,
            "batch": _number("--batch", batch) if batch else None,
            "parallel": parallel,
            "flash_attention": _switch(flash_attention),
            "kv_cache_type": kv_cache_type,
            "ollama_version": ollama_version or None,
            "predicted_tokens": draft_num_predict,
            "main_gpu": main_gpu,
        }
        drafter = library.profile_from_file(draft) if draft else None
        find = partial(find_subject, ollama=ollama, registry=registry, projector=projector, adapters=adapter or [])
        ask = partial(question_about, given, room, layers, drafter, SpeedFlags(gpu, ram_speed, url))
        if len(names := models or [""]) == 1:
            return _print_estimate(find(names[0]), ask, as_json)
        if projector or adapter:
            raise InputError("--projector and --adapter go with one model")
        return _print_together(names, find, ask, as_json)


def _stated_room(vram: list[str], cards: list[str]) -> "Room | None":
    from gpu_scaler.cli.machine import room_as_given, room_on_cards

    if vram and cards:
        raise InputError("give --card for a card's size, or --vram for the room for the model alone, but not both")
    if vram:
        return room_as_given([parse_size(size) for size in vram])
    return room_on_cards(cards) if cards else None


def _print_together(
    names: list[str], find: "Callable[[str], Subject | Shelf]", ask: "Callable[[Subject], Question]", as_json: bool
) -> None:
    from gpu_scaler.cli.together import questions_about, show_together, together, together_as_json

    answer = together(questions_about(names, find, ask))
    return print(json.dumps(together_as_json(answer), indent=2)) if as_json else show_together(answer)


def _print_estimate(found: "Subject | Shelf", ask: "Callable[[Subject], Question]", as_json: bool) -> None:
    from gpu_scaler.cli import estimating
    from gpu_scaler.cli.subjects import Shelf

    if isinstance(found, Shelf):
        from gpu_scaler.cli.comparing import compare, comparison_as_json, show_comparison

        comparison = compare(found, ask)
        return print(json.dumps(comparison_as_json(comparison), indent=2)) if as_json else show_comparison(comparison)
    answer = estimating.answer_to(question := ask(found))
    if as_json:
        return print(json.dumps(estimating.as_json(question, answer), indent=2))
    from gpu_scaler.cli.display import show_estimate

    show_estimate(question, answer)


@app.command()
def presets(
    folder: Annotated[Path | None, _argument("DIR")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="The INI file to write.")] = None,
    vram: Annotated[
        list[str] | None,
        typer.Option("--card", "--vram", metavar="SIZE", help="A card's size, once per card. Default: the sensors."),
    ] = None,
    reserve: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Leave this much of the first card to the desktop, like 1GB.")
    ] = None,
    ctx: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="The context, like 32k. Default: the longest that fits.")
    ] = None,
    ram: Annotated[str | None, typer.Option(metavar="SIZE", help="Default: 80% of this machine's.")] = None,
    draft: Draft = None,
    show: Annotated[Path | None, typer.Option(metavar="FILE", help="Read a preset file back as a table.")] = None,
) -> None:
    """Write launch settings for llama-server.

    It plans every GGUF file in DIR, and writes the file that llama-server --models-preset reads.
    """
    from gpu_scaler.cli.presets.command import show_presets, write_presets
    from gpu_scaler.cli.presets.planner import Budget

    with _plain_errors():
        if show and not folder:
            return show_presets(show)
        if show or not folder or not output:
            raise InputError("give a folder and --output FILE, or only --show FILE")
        cards, in_ram = _memory_for_presets(vram or [], ram)
        if reserve and cards:
            cards = (max(0, cards[0] - parse_size(reserve)), *cards[1:])
        write_presets(folder, Budget(cards, in_ram, _number("--ctx", ctx) if ctx else 0), output, draft)


def _memory_for_presets(cards: list[str], ram: str | None) -> tuple[tuple[int, ...], int]:
    """The bytes on each card, and in RAM."""
    from gpu_scaler.cli.machine import ram_bytes, room_here, room_on_cards

    in_ram = parse_size(ram) if ram else ram_bytes() * 4 // 5
    if cards:
        return room_on_cards(cards).vram_bytes, in_ram
    room = room_here()
    print(room.note, file=sys.stderr)
    return room.vram_bytes, max(in_ram // 8, in_ram - (sum(room.vram_bytes) if room.unified else 0))


def _confirm_unloading(is_allowed: bool, models: list[str]) -> None:
    """Not on the standard output, which is the report's alone."""
    from gpu_scaler.page.text import printable

    question = f"The check needs the card to itself. Unload {printable(', '.join(models))}?"
    with suppress(typer.Abort):
        is_allowed = is_allowed or typer.confirm(question, err=True)
    if not is_allowed:
        raise InputError("nothing was unloaded, and nothing checked. To agree without being asked, add --yes")


@app.command()
def doctor(
    url: OptionalWebUI = None,
    ollama: OllamaAddress = None,
    gpu_source: GpuSource = None,
    load: Annotated[
        bool,
        typer.Option("--load", help="Instead, try the smallest model, for a report that can be shared."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="With --load: unload the loaded models without asking.")] = False,
) -> None:
    """Check the set-up, and say how to mend what is wrong.

    It checks Ollama and the GPU. With URL, it checks that Open WebUI too.
    """
    import asyncio

    from gpu_scaler.cli.checks import Deployment
    from gpu_scaler.cli.load_check import check_a_load
    from gpu_scaler.cli.status import findings_of_the_status
    from gpu_scaler.page.text import printable

    with _plain_errors():
        deployment = Deployment(url, ollama, gpu_source)
        if load:
            return print(asyncio.run(check_a_load(deployment, partial(_confirm_unloading, yes))))
        found, viewpoint = findings_of_the_status(deployment)
    colours = {"ok": "green", "warning": "yellow", "problem": "red"}
    for finding in (findings := list(dict.fromkeys(deployment.findings + found))):
        typer.echo(f"{typer.style(finding.level.ljust(8), colours[finding.level])} {printable(finding.text)}")
        if finding.remedy:
            typer.echo(f"{'':8} {printable(finding.remedy)}")
    print(
        f"\n{printable(viewpoint)}"
        + ("" if url else " Open WebUI was not checked. To include it, run: gpu-scaler doctor URL")
    )
    raise typer.Exit(any(finding.level == "problem" for finding in findings))


@app.command()
def status(
    url: OptionalWebUI = None,
    ollama: OllamaAddress = None,
    gpu_source: GpuSource = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl+C.")] = False,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="The history, for 12h or up to 7d.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the cards, the loaded models and their layers. With URL, also what Open WebUI sees and has done."""
    import asyncio

    from gpu_scaler.cli.checks import Deployment
    from gpu_scaler.cli.login import admin_login
    from gpu_scaler.cli.making_room import Orders
    from gpu_scaler.cli.serving import LocalServe
    from gpu_scaler.cli.status import show_status, show_status_of_serve
    from gpu_scaler.core.settings.typed_values import parse_seconds

    with _plain_errors(), suppress(KeyboardInterrupt):
        seconds = parse_seconds(since) if since else None
        if not (url or ollama or gpu_source) and (local := LocalServe.find()):
            raise typer.Exit(show_status_of_serve(local, seconds, watch, as_json))
        if since and not url:
            raise InputError("the history is kept by Open WebUI, so --since needs its address: gpu-scaler status URL")
        deployment = Deployment(url, ollama, gpu_source)
        orders = Orders(url, admin_login()) if url else None
        raise typer.Exit(
            asyncio.run(show_status(deployment.valves, deployment.servers, orders, seconds, watch, as_json))
        )
