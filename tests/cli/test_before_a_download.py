"""gpu-scaler estimate on models that are not on this machine, and on several at once."""

import json
import struct
from dataclasses import replace
from functools import partial

import httpx
import pytest
from gguf import GGMLQuantizationType
from typer.testing import CliRunner

from gpu_scaler.cli.app import app
from gpu_scaler.cli.remote import web
from rig import hollow
from rig.card import MIB
from rig.hubs import Files, Hub
from rig.process import free_port
from rig.scripted import MODEL, ScriptedOllama
from rig.shapes import SHAPES
from rig.tensors import tensors

SHAPE = SHAPES["llama-3b"]
PLAIN = "some/Model-GGUF/model-Q4_K_M.gguf"


def table_in(kind):
    return [(name, dims, GGMLQuantizationType[kind] if len(dims) > 1 else old) for name, dims, old in tensors(SHAPE)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("hubs")
    plain, keys = hollow.write_gguf(SHAPE, made / PLAIN), hollow.metadata(SHAPE)
    hollow.write_header(plain.with_name("model.Q8_0.gguf"), "llama", keys, table_in("Q8_0"))
    whole = table_in("F16")
    for number, part in enumerate((whole[:50], whole[50:]), 1):
        path = plain.parent / f"F16/model-F16-0000{number}-of-00002.gguf"
        hollow.write_header(path, "llama", keys | {"split.count": 2}, part)
    plain.with_name("README.md").write_text("<html>")
    plain.with_name("model-Q2_K.gguf").write_text("damaged")
    endless = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<IQ", 8, 1 << 29)
    (made / "endless.gguf").write_bytes(endless + bytes(8 * MIB))
    (made / "short.gguf").write_bytes(endless)

    def parameters(path):
        path.write_text('{"num_ctx": 8192, "stop": ["x"]}')
        return path

    hollow.install("llama-3b", made / "ollama", params=parameters)
    small = replace(SHAPE, blocks=1, vocab=512)
    hollow.install("drafting", made / "ollama", SHAPE, params=parameters, draft=partial(hollow.write_gguf, small))
    for name in ("Model-UD-Q4_K_M.gguf", "Model-MTP-Q8_0.gguf"):
        (made / "some/Sidecars").mkdir(exist_ok=True)
        (made / "some/Sidecars" / name).hardlink_to(plain if "UD" in name else plain.with_name("model.Q8_0.gguf"))
    for name in ("mtp-Model-Q8_0", "MTP/eagle3-Model-Q4_K_M", "dflash-Model-F16", "Model-dspark-Q8_0"):
        hollow.write_gguf(small, made / f"some/Sidecars/{name}.gguf")
    return made


@pytest.fixture
def files(folder):
    with Files(folder) as server:
        yield server


@pytest.fixture
def hub(files, monkeypatch):
    with Hub(files) as server:
        for name, value in {"HF_ENDPOINT": f"{server.url}/", "GPU_SCALER_REGISTRY": server.url, "HF_TOKEN": ""}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{free_port()}")
        yield server


def run(*arguments):
    return CliRunner().invoke(app, ["estimate", *map(str, arguments)], catch_exceptions=False)


def figures(*arguments):
    found = json.loads(run(*arguments, "--card", "3GB", "--json", "--ollama-version", "0.32.15").stdout)
    return found["layers"], found["gpu_bytes"], found["ram_bytes"], found["context"]


def test_every_way_of_naming_a_model_gives_what_its_file_does(folder, files, hub, tmp_path):
    expected, start = figures(folder / PLAIN), tmp_path / "model.gguf.part"
    with (folder / PLAIN).open("rb") as whole:
        start.write_bytes(whole.read(8 * MIB))
    for name in (
        start,
        f"{files.url}/{PLAIN}?download=true",
        " hf.co/some/Model-GGUF:q4_k_m ",
        "hf.co/some/Model-GGUF:latest",
        "https://huggingface.co/some/Model-GGUF/blob/main/model-Q4_K_M.gguf",
    ):
        files.asked_bytes = 0
        assert figures(name) == expected and files.asked_bytes <= 6 * MIB
    files.knows_ranges = False
    assert figures(f"{files.url}/{PLAIN}") == expected


@pytest.mark.parametrize("name", ["Llama-3b", "llama-3b:latest", "https://ollama.com/library/llama-3b/"])
def test_a_name_from_the_library_comes_with_its_options(folder, hub, name):
    assert figures(name) == figures(folder / PLAIN, "--ctx", "8k")


def test_a_sidecar_is_not_taken_for_the_model(folder, hub):
    assert figures("hf.co/some/Sidecars:Q8_0") == figures("hf.co/some/Model-GGUF:Q8_0")
    assert figures("hf.co/some/Sidecars:Q4_K_M") == figures("hf.co/some/Sidecars:ud-q4_k_m") == figures(folder / PLAIN)
    listed = json.loads(run("hf.co/some/Sidecars", "--card", "8GB", "--json").stdout)["models"]
    assert [row["name"] for row in listed] == ["UD-Q4_K_M", "Q8_0"]


def test_a_manifests_draft_is_not_left_out_without_a_word(hub):
    found = json.loads(run("drafting", "--card", "8GB", "--json").stdout)
    assert found["cautious"] and any("a draft model" in note for note in found["notes"])


@pytest.mark.parametrize("is_inline", [False, True], ids=["a blob", "inline"])
def test_a_manifest_list_gives_the_variant_that_ollama_would_pull(folder, hub, is_inline):
    library = folder / "ollama/manifests/registry.ollama.ai/library"
    manifest = (library / "llama-3b/latest").read_text()
    (blob := hollow.blob(folder / "ollama", manifest)).write_text(manifest)
    wanted = json.loads(manifest) if is_inline else {"digest": blob.name.replace("-", ":")}
    variants = [{"runner": "mlx", "digest": f"sha256:{'0' * 64}"}, {"runner": "llamacpp"} | wanted]
    (library / "llama-3b/listed").write_text(json.dumps({"schemaVersion": 2, "manifests": variants}))
    assert figures("llama-3b:listed") == figures("llama-3b")
    (library / "llama-3b/listed").write_text(json.dumps({"schemaVersion": 2, "manifests": variants[:1]}))
    assert "MLX" in run("llama-3b:listed", "--card", "8GB").stderr


def test_a_split_model_is_read_in_all_its_parts(folder, hub):
    assert figures("hf.co/some/Model-GGUF:F16") == figures(next(folder.rglob("*00002-of-00002.gguf")))


def test_a_repository_is_tabulated_and_the_best_that_fits_is_marked(hub):
    for card, best in (("2GB", None), ("3.5GB", "Q4_K_M"), ("6GB", "Q8_0"), ("12GB", "F16")):
        found = json.loads(run("hf.co/some/Model-GGUF/", "--card", card, "--json").stdout)
        assert ([row["name"] for row in found["models"]], found["best"]) == (["Q4_K_M", "Q8_0", "F16"], best)
    shown = run("hf.co/some/Model-GGUF", "--card", "6GB").stdout
    assert [line.split()[0] for line in shown.splitlines() if "best that fits" in line] == ["Q8_0"]
    assert "Skipped Q2_K" in shown and "--card is the card's size" in shown


def test_the_token_goes_to_the_hub_alone(files, hub, monkeypatch):
    hub.token = "hf_secret"
    assert "HF_TOKEN" in run("hf.co/some/Model-GGUF:Q8_0").stderr
    monkeypatch.setenv("HF_TOKEN", " hf_secret\n")
    assert figures("hf.co/some/Model-GGUF:Q8_0") and files.logins == {None}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf.co/some/Model-GGUF:Q5", "has no Q5. It has Q2_K, Q4_K_M, Q8_0, F16"),
        ("hf.co/some/other", "does not exist"),
        ("llama-3b:70b", "no model with that name and tag"),
        ("{files}/some/Model-GGUF/README.md", "not a GGUF file"),
        ("{files}/missing.gguf?key=secret", "status 404"),
        ("{files}/short.gguf", "cut short"),
        ("{files}/endless.gguf", "past the limit of 4 MiB"),
        ("{files}/a-00001-of-99999.gguf", "1 to 64 are read"),
        ("http://me:secret@127.0.0.1:1/a.gguf", "cannot reach 127.0.0.1:1/a.gguf"),
    ],
)
def test_what_cannot_be_read_gets_its_cause(files, hub, monkeypatch, name, words):
    monkeypatch.setattr(web, "MAX_REMOTE_HEADER_BYTES", 4 * MIB)
    result = run(name.format(files=files.url), "--card", "8GB")
    assert result.exit_code == 1 and words in result.stderr and "secret" not in result.stderr


def test_with_no_model_those_installed_are_tabulated_and_a_loaded_one_keeps_its_context():
    with ScriptedOllama() as server:
        server.add("large", "qwen3-14b")
        httpx.post(f"{server.url}/api/generate", json={"model": MODEL, "options": {"num_ctx": 16384}}, trust_env=False)
        flags = ("--card", "8GB", "--ollama", server.url)
        rows = json.loads(run(*flags, "--json").stdout)["models"]
        assert [(row["name"], row["context"], row["layers"] == row["total_layers"]) for row in rows] == [
            (MODEL, 16384, True),
            ("large:latest", 4096, False),
        ]
        assert "loaded" in run(*flags).stdout and "context 2048" in run(MODEL, *flags, "--ctx", "2k").stdout


def test_a_card_holds_less_than_its_size_and_the_output_says_which_is_meant(folder):
    by_size, by_room = (run(folder / PLAIN, flag, "2GB").stdout for flag in ("--card", "--vram"))
    assert "of 1.6 GiB" in by_size and "--card is the card's size" in by_size
    assert "of 2.0 GiB" in by_room and "--vram is the room" in by_room
    assert "not both" in run(folder / PLAIN, "--card", "2GB", "--vram", "2GB").stderr
