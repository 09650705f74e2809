"""State that earlier releases stored opens whole. The files in tests/data are what those releases wrote."""

import json
from pathlib import Path

import httpx
import pytest

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.history import Hour
from gpu_scaler.core.state.ledger import ConversationState, HoldKind, Ledger
from gpu_scaler.core.state.migration import ServerDocument
from gpu_scaler.service.runtime import Runtime

URL = "http://localhost:11434"
KEY = f"server {URL}"


def stored(name):
    return json.loads((Path(__file__).parents[1] / f"data/{name}.json").read_text())


async def opened(connect, name=None, source="none"):
    """A worker's view of the server, after these documents have been put into the store."""
    backend = connect().backend
    for key, document in stored(name).items() if name else ():
        assert await backend.swap(key, "", json.dumps(document))
    async with httpx.AsyncClient() as http:
        server = Runtime(backend, http).server(AdminValves(gpu_sources=f"{URL} = {source}"), URL, {})
    return server, await server.machine.ledger(server)


@pytest.mark.parametrize("name", ["state-1", "state-1-4a905f1"])
async def test_all_that_format_1_had_learned_is_in_the_ledger(connect, name):
    _, ledger = await opened(connect, name)
    old, new = stored(name)[KEY], ledger.servers[URL].model_dump(mode="json")
    assert old["notes"] == new["notes"] and old["models"].keys() == new["models"].keys()
    for model, was in old["models"].items():
        state = new["models"][model]
        assert (state["demands"], state["digest"]) == (was["demands"], was["digest"])
        assert (state["calibration"] or {}).items() >= (was["calibration"] or {}).items()
        kept = was["placement"].keys() & state["placement"].keys()
        assert len(kept) > 20 and all(state["placement"][key] == was["placement"][key] for key in kept)


async def test_a_release_stays_in_force_until_it_is_ended_and_the_history_is_kept(connect, monkeypatch):
    documents = stored("state-1-4a905f1")
    server, ledger = await opened(connect, "state-1-4a905f1")
    release, claim = ledger.holds["release"], documents[KEY]["claims"]["release"]
    assert (release.kind, release.until) == (HoldKind.ORDER, claim["expires_at"])
    assert ledger.servers[URL].models["counter:latest"].placement.is_lowered

    await server.machine.update(server, lambda ledger: ledger.holds.pop("release"))
    assert "release" not in (await opened(connect))[1].holds

    (hour,) = (document for key, document in documents.items() if key.startswith("history"))
    monkeypatch.setattr("time.time", lambda: claim["expires_at"])
    assert await server.journal.read(0, (hours := []).append)
    assert [each.model_dump(mode="json", exclude_unset=True) for each in hours] == [hour]


async def test_what_was_learned_follows_a_server_to_a_new_gpu_source(connect):
    _, before = await opened(connect, "state-1-4a905f1")
    _, after = await opened(connect, source="http://localhost:9835")
    assert (after.servers, after.holds) == (before.servers, before.holds)


def is_within(old, new):
    """A field may have been added since."""
    return all(is_within(value, new[key]) for key, value in old.items()) if isinstance(old, dict) else old == new


async def test_format_2_opens_whole(connect):
    _, ledger = await opened(connect, "state-2")
    assert is_within(stored("state-2")[f"ledger {URL}"], ledger.model_dump(mode="json"))


async def test_what_the_function_stored_at_5a72d95_opens_whole(connect):
    documents = stored("state-5a72d95")
    server, ledger = await opened(connect, "state-5a72d95", "local")
    assert is_within(documents["ledger local"], ledger.model_dump(mode="json"))
    kinds = {"history": Hour, "conversation": ConversationState, "server": ServerDocument, "ledger": Ledger}
    assert {key.split()[0] for key in documents} == kinds.keys()
    for key, document in documents.items():
        opened_document = await server.machine.store.read(key, kinds[key.split()[0]])
        assert is_within(document, opened_document.model_dump(mode="json"))


async def test_what_5a72d95_stored_wrongly_is_mended(connect):
    documents = stored("state-5a72d95")
    state = documents["ledger local"]["servers"][URL]
    state["models"]["x" * 10**6], state["usual_keep_seconds"], state["long_stays"] = {}, 86398, ["counter:latest"]
    for key, document in documents.items():
        await connect().backend.swap(key, "", json.dumps(document))
    server = (await opened(connect, source="local"))[1].servers[URL]
    assert (list(server.models), server.usual_keep_seconds) == (["counter:latest"], 300)
