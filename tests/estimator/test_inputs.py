"""A file, its parts and a reply of /api/show give one profile, and a damaged one a clear error."""

import json
import os
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGUFReader
from hypothesis import given
from hypothesis import strategies as st

from rig import hollow
from rig.shapes import SHAPES
from rig.tensors import tensors
from vram_estimator import InputError, Settings, estimate, fit, profile_from_file, profile_from_show
from vram_estimator.gguf_file import read_header

TINY = replace(SHAPES["llama-1b"], vocab=512, blocks=4)
REAL_REPLIES = sorted((Path(__file__).parents[3] / "shared/data/ollama-show").glob("*.json"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return hollow.write_gguf(TINY, tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.mark.parametrize("name", SHAPES)
def test_a_file_and_a_reply_without_arrays_give_one_profile(name, tmp_path):
    shape = replace(SHAPES[name], vocab=512)
    saved = tmp_path / "show.json"
    saved.write_text(json.dumps(hollow.show(shape)), encoding="utf-16")
    assert profile_from_file(hollow.write_gguf(shape, tmp_path / "model.gguf")) == profile_from_file(saved)


def test_the_header_is_what_the_reference_reader_sees(tiny):
    expected = {tensor.name: tensor.n_bytes for tensor in GGUFReader(tiny).tensors}
    assert {name: tensor.size_bytes for name, tensor in read_header(tiny).tensors.items()} == expected


def test_a_split_file_is_read_from_any_part(tiny, tmp_path):
    table, parts = list(tensors(TINY)), [tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2)]
    hollow.write_header(parts[0], "llama", hollow.metadata(TINY) | {"split.count": 2}, table[:9])
    hollow.write_header(parts[1], "llama", {"split.count": 2}, table[9:])
    assert profile_from_file(parts[0]) == profile_from_file(parts[1]) == profile_from_file(tiny)
    parts[1].unlink()
    with pytest.raises(InputError, match=r"part m-00002-of-00002\.gguf of this split model is missing"):
        profile_from_file(parts[0])
    with pytest.raises(InputError, match="one of 2 parts"):
        profile_from_file(parts[0].rename(tmp_path / "renamed.gguf"))


def header(tensor_count=0, key_count=1, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensor_count, key_count) + rest + bytes(64)


KEY = struct.pack("<Q", 1) + b"k"
DAMAGED = {
    "not a GGUF file": b"<html>Not found</html>",
    "truncated inside its header": header(key_count=50)[:30],
    "claims 1152921504606846976 tensors": header(1 << 60),
    "claims 1099511627776 metadata keys": header(key_count=1 << 40),
    "bytes in one string": header(rest=struct.pack("<Q", 1 << 62)),
    "claims 1099511627776 strings": header(rest=KEY + struct.pack("<IIQ", 9, 8, 1 << 40)),
    "items in one array": header(rest=KEY + struct.pack("<IIQ", 9, 4, 1 << 40)),
    "unknown type 99": header(rest=KEY + struct.pack("<I", 99)),
    "version 50331648": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_under_a_cap_on_memory(cause, tmp_path):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(DAMAGED[cause])
    capped = (
        "import resource as r; r.setrlimit(r.RLIMIT_DATA, (150 << 20,) * 2); from gpu_scaler.cli.app import app; app()"
    )
    done = subprocess.run(
        [sys.executable, "-c", capped, "estimate", path, "--layers", "1"], capture_output=True, text=True
    )
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


def test_a_download_that_broke_off_is_refused(tiny, tmp_path):
    path = tmp_path / "half.gguf"
    with tiny.open("rb") as whole:
        path.write_bytes(whole.read(1 << 20))
    with pytest.raises(InputError, match="truncated: 1048576 bytes of"):
        profile_from_file(path)


@given(st.lists(st.tuples(st.integers(0, 900) | st.integers(0, 12000), st.integers(0, 255)), min_size=1, max_size=4))
def test_no_change_to_a_header_gives_anything_but_an_estimate_or_a_clear_error(tiny, changes):
    with tiny.open("rb") as whole:
        data = bytearray(whole.read(12001))
    for at, value in changes:
        data[at] = value
    path = tiny.with_name("changed.gguf")
    with path.open("wb") as file:
        file.write(data)
        file.truncate(tiny.stat().st_size)
    try:
        assert 0 <= fit(profile_from_file(path), Settings(), [1 << 30]).gpu_bytes <= 1 << 30
    except InputError as error:
        assert len(str(error)) > 20


@pytest.mark.parametrize("count", [0, -1, 10**9, "many"])
def test_an_absurd_block_count(count):
    reply = hollow.show(TINY)
    reply["model_info"]["llama.block_count"] = count
    with pytest.raises(InputError, match="block"):
        profile_from_show(reply)


def test_a_reply_without_tensors_gets_a_cautious_estimate():
    reply = hollow.show(SHAPES["llama-8b"])
    old = {"model_info": reply["model_info"] | {"general.parameter_count": 8_030_261_248, "general.file_type": 15}}
    guessed, exact = (estimate(profile_from_show(r), Settings(), 99) for r in (old, reply))
    assert guessed.kv_bytes == exact.kv_bytes
    assert exact.gpu_bytes < guessed.gpu_bytes < 1.2 * exact.gpu_bytes


@pytest.mark.skipif(not REAL_REPLIES, reason="the collection of real /api/show replies is not beside the checkout")
@pytest.mark.parametrize("version", ["0.24.0", "0.30.0"])
def test_every_real_reply_gets_an_estimate(version):
    for path in REAL_REPLIES:
        found = estimate(profile_from_file(path), Settings(ollama_version=version), -1)
        parameters = json.loads(path.read_text())["model_info"]["general.parameter_count"]
        assert 0.5 < (found.weights_bytes + found.ram_bytes) / parameters < 1.6, path.name
        assert found.kv_bytes and found.compute_bytes


def test_a_file_with_no_tensors_is_refused(tmp_path):
    with pytest.raises(InputError, match="lists no tensors"):
        profile_from_file(hollow.write_header(tmp_path / "vocabulary.gguf", "llama", hollow.metadata(TINY), []))


def test_a_model_is_no_projector(tiny):
    with pytest.raises(InputError, match="not a projector"):
        profile_from_file(tiny, projector=tiny)


def test_a_missing_architecture_is_named():
    reply = hollow.show(TINY)
    del reply["model_info"]["general.architecture"]
    with pytest.raises(InputError, match="names no architecture"):
        profile_from_show(reply)


def test_a_file_larger_than_the_address_space_is_read(tiny, tmp_path):
    (large := tmp_path / "large.gguf").write_bytes(tiny.read_bytes())
    os.truncate(large, 4 << 30)
    program = (
        "import resource, sys, vram_estimator; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)); "
        "print(vram_estimator.profile_from_file(sys.argv[1]).total_layers)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, large], text=True, timeout=60) == "5\n"
