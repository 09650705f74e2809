"""Documents, small jobs, and the routes that coding tools use."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from rig import hollow, install
from rig.card import GIB, MIB
from rig.hollow import say
from rig.marks import slow
from rig.ollama import DICTATION, SMOL
from rig.process import wait_for
from rig.scripted import LATER, MODEL, ScriptedOllama
from rig.webui import leases_in

ASKED = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": ASKED, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/messages": {"messages": ASKED, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/api/embed": {"input": "Hi"},
    "/api/embeddings": {"prompt": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
}
# Run by Open WebUI's Python, which has both official clients. It prints each piece, and then the client's own whole.
CLIENT = """
import json, sys
kind, url, key, model, text = sys.argv[1:]
asked, usual = [{"role": "user", "content": text}], {"model": model, "temperature": 0}
if kind == "anthropic":
    import anthropic
    client = anthropic.Anthropic(base_url=f"{url}/ollama", auth_token=key, max_retries=0)
    with client.messages.stream(messages=asked, max_tokens=40, **usual) as stream:
        for piece in stream.text_stream:
            print(json.dumps(piece), flush=True)
        whole = stream.get_final_message()
    assert whole.stop_reason
    print(json.dumps(whole.content[0].text))
    sys.exit()
import openai
client = openai.OpenAI(base_url=f"{url}/ollama/v1", api_key=key, max_retries=0)
if kind == "responses":
    with client.responses.stream(input=text, max_output_tokens=40, **usual) as stream:
        for event in stream:
            if event.type == "response.output_text.delta":
                print(json.dumps(event.delta), flush=True)
        print(json.dumps(stream.get_final_response().output_text))
    sys.exit()
usual |= {"max_tokens": 40, "stream": True}
is_chat, whole = kind == "chat", ""
create = client.chat.completions.create if is_chat else client.completions.create
for chunk in create(**usual, **({"messages": asked} if is_chat else {"prompt": text})):
    whole += (piece := (chunk.choices[0].delta.content if is_chat else chunk.choices[0].text) or "")
    print(json.dumps(piece), flush=True)
assert chunk.choices[0].finish_reason
print(json.dumps(whole))
"""


def client(webui, kind):
    command = [install.open_webui(), "-c", CLIENT, kind, webui.url, webui.token, SMOL, DICTATION]
    return subprocess.Popen(command, env={}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("sensor", [True, slow(False)])
def test_every_route_answers_on_a_full_card(household, webui, sensor):
    server = household("llama-1b", "nomic-embed", total=4 * GIB)
    webui.set_valves(gpu_sources="" if sensor else f"{server.url} = none")
    failed = []
    for path, body in ROUTES.items():
        asked = body | {"model": "nomic-embed:latest" if "embed" in path else "llama-1b:latest"}
        server.card.set(other=0)
        server.unload()
        webui.forget()
        assert webui.http.post(f"/ollama{path}", json=asked).is_success
        server.card.fill()
        if not (response := webui.http.post(f"/ollama{path}", json=asked)).is_success:
            failed.append((path, response.text))
    assert failed == [] and not (sensor and server.crashes)


@pytest.mark.parametrize("kind", ["chat", slow("anthropic"), slow("completions"), slow("responses")])
def test_an_official_client_gets_a_whole_reply_through_a_squeeze(ollama, webui, kind):
    with client(webui, kind) as undisturbed:
        expected = json.loads(undisturbed.communicate(timeout=100)[0].splitlines()[-1])
    ollama.card.set(scratch=32 * MIB)
    with client(webui, kind) as running:
        first = [running.stdout.readline() for _ in range(4)]
        ollama.card.fill()
        *pieces, whole = map(json.loads, [*first, *running.stdout.readlines()])
        assert (running.wait(100), ollama.crashes) == (0, 1), running.stderr.read()
    assert "".join(pieces) == whole and whole.split()[:25] == expected.split()[:25]


@pytest.mark.parametrize("kind", [slow("chat"), "anthropic", slow("responses")])
def test_a_reply_that_cannot_be_saved_ends_in_the_protocols_own_error(ollama, webui, kind):
    webui.set_valves(max_retries=0)
    ollama.card.set(scratch=32 * MIB)
    with client(webui, kind) as running:
        running.stdout.readline()
        ollama.card.fill()
        _, said = running.communicate(timeout=100)
    assert running.returncode == 1 and ("response.completed" if kind == "responses" else "unexpected EOF") in said


@pytest.fixture
def documents(webui):
    """Has Open WebUI embed with the model `nomic-embed` on a server, and gives a way to upload a text."""

    def use(server):
        connection = {"url": server.url, "key": ""}
        settings = {"RAG_EMBEDDING_ENGINE": "ollama", "RAG_EMBEDDING_MODEL": "nomic-embed", "ollama_config": connection}
        webui.call("/api/v1/retrieval/embedding/update", settings)
        # On the CPU, a hollow model would take minutes over a search query and the usual template.
        webui.call("/api/v1/retrieval/config/update", {"RAG_TEMPLATE": "{{CONTEXT}}"})
        no_queries = webui.call("/api/v1/tasks/config") | {"ENABLE_RETRIEVAL_QUERY_GENERATION": False}
        webui.call("/api/v1/tasks/config/update", no_queries)

    def upload(text):
        files = {"file": ("notes.txt", text.encode(), "text/plain")}
        stored = webui.http.post("/api/v1/files/?process_in_background=false", files=files).json()
        assert webui.call(f"/api/v1/files/{stored['id']}")["data"]["status"] == "completed"
        return {"type": "file", "id": stored["id"], "name": "notes.txt"}

    return use, upload


def test_a_document_is_uploaded_and_found_on_a_full_card(household, documents, webui, page):
    server, (use, upload) = household("llama-1b", "nomic-embed", total=4 * GIB), documents
    use(server)
    upload("The first note.")
    server.card.fill()
    notes = upload("The key is under the blue pot.")
    server.card.set(other=0)
    server.unload()
    upload("The third note.")
    server.card.fill()
    chat = page.chat("llama-1b:latest", **hollow.SHORT_REPLY)
    reply = chat.ask("Where is the key?", files=[notes])
    assert reply.whole and "blue pot" in json.dumps(reply.saved["sources"])

    server.http.request("DELETE", "/api/delete", json={"model": "nomic-embed"})
    try:
        shown = chat.ask("And the lock?", files=[notes]).saved["statusHistory"][-1]
        assert shown["description"].startswith("Your documents could not be searched")
    finally:
        hollow.install("nomic-embed", server.models)


def test_the_chunks_of_a_large_upload_take_turns(scripted, documents, webui):
    scripted.add("nomic-embed", "nomic-embed")
    use, upload = documents
    use(scripted)
    scripted.load_seconds, most_leases = 1, 0
    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload, "\n\n".join(f"Note {number}. " + "word " * 150 for number in range(60)))
        while not uploading.done():
            most_leases = max(most_leases, leases_in(webui.stored()))
            time.sleep(0.05)
    assert uploading.result() and 2 <= most_leases <= 16


@pytest.fixture
def task_model(webui):
    def use(name):
        webui.call("/api/v1/tasks/config/update", webui.call("/api/v1/tasks/config") | {"TASK_MODEL": name})

    yield use
    use("")


def test_two_chats_with_titles_cost_two_loads(household, task_model, short_titles, page):
    """Only the chat's load shows the server's default context, with which the title's model would push it out."""
    server = household("qwen3-14b", "qwen3-1.7b", OLLAMA_CONTEXT_LENGTH=8192)
    task_model("qwen3-1.7b:latest")
    short_titles("qwen3-1.7b:latest")
    for chats in (1, 2):
        chat = page.chat("qwen3-14b:latest", **hollow.SHORT_REPLY, **hollow.QUICK_LOAD)
        assert chat.ask("Hi", tasks=["title_generation"]).whole
        wait_for(lambda chats=chats: server.recent_log.count('"/api/chat"') == 2 * chats, 60, "the title")
    assert len(server.loads) == 2 and server.is_whole("qwen3-14b")
    say(page, "qwen3-1.7b")
    assert server.is_whole("qwen3-1.7b")


def test_an_ollama_behind_an_openai_connection_is_placed(ollama, webui, page):
    settings = webui.call("/openai/config")
    urls = {"OPENAI_API_BASE_URLS": [f"{ollama.url}/v1"], "OPENAI_API_KEYS": [""], "ENABLE_OPENAI_API": True}
    webui.call("/openai/config/update", urls | {"OPENAI_API_CONFIGS": {"0": {"prefix_id": "via"}}})
    try:
        webui.models()
        ollama.card.set(scratch=32 * MIB)
        chat = page.chat(f"via.{SMOL}", max_tokens=4)
        assert chat.ask().text
        ollama.card.fill()
        assert chat.ask().text and (ollama.crashes, len(ollama.loads)) == (0, 2)
    finally:
        webui.call("/openai/config/update", settings)


SENDER = """
import json
import open_webui.routers.ollama as router

class Pipe:
    async def pipe(self, body):
        url, payload = json.loads(body["messages"][-1]["content"])
        return json.dumps(await router.send_request(url, payload=json.dumps(payload), stream=False))
"""


@pytest.mark.parametrize(("path", "field"), [("/v1/responses/compact", "input"), ("/v1/systemone", "questions")])
def test_a_route_that_only_another_function_sends_is_placed(webui, page, ollama, path, field):
    class Answering(ScriptedOllama):
        async def _handle(self, request):
            if request.path == path:
                return web.json_response({"layers": self.loaded and self.loaded.layers})
            return await super()._handle(request)

    server = Answering(ollama.card, version=LATER)
    server.app.router.add_post("/v1/{group}/{what}", server._handle)
    webui.add_function("sender", SENDER)
    try:
        with server:
            webui.toggle(function_id="sender")
            webui.connect(server.url)
            assert page.chat(MODEL).ask().whole and server.loaded.layers == 17
            server.card.fill()
            sent = page.chat("sender").ask(json.dumps([server.url + path, {"model": MODEL, field: ["Hi"]}]))
            assert json.loads(sent.text)["layers"] < 17
    finally:
        webui.call("/api/v1/functions/id/sender/delete", method="DELETE")
