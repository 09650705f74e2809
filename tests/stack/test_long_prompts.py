"""No prompt is cut in silence, on real Ollama. A hollow model has a token for each character."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import anthropic
import openai
import pytest

from rig import hollow, install
from rig.agent import ARGUMENTS, SHAPE, install_agent, writer
from rig.card import GIB, MIB
from rig.marks import slow
from rig.ollama import Ollama
from rig.serve import Serve

SCHEMA = {"type": "object", "properties": {"for": {"type": "string"}}}
# Its cache takes 32 KiB for a token, so beside Ollama's reserve this card holds about 13,000.
ROOMY_CACHE, SMALL_CARD = replace(SHAPE, blocks=8, heads=16, kv_heads=16), 1536 * MIB
PLAIN = "{{ range .Messages }}{{ .Content }}{{ end }}"
CUT, PLACEMENT = "X-GPU-Scaler-Cut", "X-GPU-Scaler-Placement"


def chat_of(tokens):
    """Ollama drops its first message if it is too long."""
    texts = ("many words " * (tokens // 11), "Well", "Hi")
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts, strict=True)]


def asked_on(path, tokens, **more):
    prompt = {"prompt": chat_of(tokens)[0]["content"]} if path in ("/api/generate", "/v1/completions") else {}
    prompt = prompt or {"input" if path == "/v1/responses" else "messages": chat_of(tokens)}
    limits = (
        {"max_tokens": 2, "max_output_tokens": 2, "temperature": 0}
        if "/v1/" in path
        else {"options": {"num_predict": 2}}
    )
    return {"model": "m:latest", "stream_options": {"include_usage": True}} | prompt | limits | more


def tokens_read(response):
    assert response.is_success, response.text
    last = {
        name: int(n)
        for name, n in re.findall(r'"(prompt_eval_count|prompt_tokens|\w*input_tokens)": ?(\d+)', response.text)
    }
    return sum(last.values())


@pytest.fixture
def start(real_stack, tmp_path):
    with ExitStack() as stack:

        def started(total=12 * GIB, shape=SHAPE, sensor=True, valves=None, **settings):
            ollama = Ollama(tmp_path, hollow=True, **settings)
            ollama.card.reset(total)
            install_agent("m", ollama.models, shape)
            stack.enter_context(ollama)
            serve = stack.enter_context(
                Serve(tmp_path / "home", ollama.url, ollama.card if sensor else None, **valves or {})
            )
            stack.callback(lambda: pytest.fail(serve.log) if re.search("Traceback|: cannot", serve.log) else None)
            return ollama, serve

        yield started


def openai_turns(url):
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0), chat_of(0)[-1:]
    tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    while True:
        asked = {"model": "m", "messages": messages, "tools": tools, "temperature": 0}
        with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            answer = stream.get_final_completion()
        (call,) = answer.choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS
        result = yield answer.usage.prompt_tokens
        messages.append({"role": "assistant", "tool_calls": [call.model_dump()]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def anthropic_turns(url):
    client, messages = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0), chat_of(0)[-1:]
    while True:
        asked = {"model": "m", "messages": messages, "tools": [{"name": "look", "input_schema": SCHEMA}]}
        with client.messages.stream(**asked, max_tokens=32_000) as stream:
            answer = stream.get_final_message()
        call = answer.content[-1]
        assert (answer.stop_reason, call.input) == ("tool_use", ARGUMENTS)
        result = yield answer.usage.input_tokens + answer.usage.cache_read_input_tokens
        messages.append({"role": "assistant", "content": [block.to_dict() for block in answer.content]})
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": result}]}
        )


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize(
    ("turns", "sensor"), [(openai_turns, True), (anthropic_turns, False), slow(anthropic_turns, True)]
)
def test_an_agents_conversation_grows_to_30_000_tokens_in_at_most_four_loads(start, turns, sensor):
    ollama, serve = start(sensor=sensor)
    counts = [next(agent := turns(serve.url))]
    while counts[-1] < 30_000:
        counts.append(agent.send("many words " * 140))
        assert counts[-1] > counts[-2] + 1540
    assert len(ollama.loads) <= (3 if sensor else 4) and ollama.is_whole("m")
    assert "gpu_scaler_cuts" not in serve.http.get("/metrics").text


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("provider", ["openai", "ollama_chat"])
def test_aider_reads_30_000_tokens_in_at_most_four_loads(start, provider):
    ollama, serve = start(LLAMA_SERVER_SLOTS_DEBUG=1)
    aider, folder = install.program("aider-chat", "0.86.2") / "aider", serve.folder
    (cache := folder / ".aider/caches").mkdir(parents=True)
    # Otherwise it downloads a list of prices.
    (cache / "model_prices_and_context_window.json").write_text('{"none": {}}')
    for number in range(6):
        (folder / f"{number}.txt").write_text(f"file {number} " + hollow.text_of(5000, number))
    env = {"OLLAMA_API_BASE": serve.url, "OPENAI_API_BASE": f"{serve.url}/v1", "OPENAI_API_KEY": "none"}
    env |= {"HOME": str(folder), "PATH": os.environ["PATH"], "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    quiet = [
        "--no-git",
        "--yes-always",
        "--no-check-update",
        "--no-analytics",
        "--no-show-model-warnings",
        "--no-pretty",
    ]
    typed = "".join(f"/read-only {number}.txt\nWhat is in it?\n" for number in range(6))
    command = [aider, *quiet, "--model", f"{provider}/m", "--chat-mode", "ask"]
    printed = subprocess.run(
        command, input=typed, env=env, cwd=folder, capture_output=True, text=True, timeout=600
    ).stdout
    (slot,) = ollama.http.get(f"http://127.0.0.1:{ollama.launches[-1]['--port']}/slots").json()
    assert printed.count("Let-me-see") == 6, printed
    assert len(slot["prompt"]) > 30_000 and all(f"file {number} " in slot["prompt"] for number in range(6))
    assert len(ollama.loads) <= 4


ROUTES = [
    "/api/chat",
    "/api/generate",
    *(f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")),
]


def test_every_route_grows_and_a_short_prompt_then_costs_no_load(start):
    ollama, serve = start(valves={"default_context": "4k"})
    for path in ROUTES:
        for stream in (True, False):
            ollama.unload()
            assert tokens_read(serve.http.post(path, json=asked_on(path, 3500, stream=stream))) > 3400
            ollama.mark()
            long = serve.http.post(path, json=asked_on(path, 5000, stream=stream))
            assert tokens_read(long) > 4900 and CUT not in long.headers, (path, stream)
            assert "context=16384, loaded=?1" in long.headers[PLACEMENT]
            assert serve.http.post(path, json=asked_on(path, 0, stream=stream, prompt="Hi")).is_success
            assert len(ollama.loads) == 1, (path, stream)


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("path", ["/api/chat", "/v1/messages"])
@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_outgrows_the_context_goes_on_under_a_longer_one(start, path, stream):
    ollama, serve = start()
    hollow.install(
        "m",
        ollama.models,
        SHAPE,
        keys={"tokenizer.ggml.eos_token_id": 511},
        params=writer(json.dumps(hollow.TALKATIVE | {"top_k": 0})),
        template=writer(PLAIN),
    )
    answer = serve.http.post(
        path, json=asked_on(path, 3900, stream=stream, max_tokens=400, options={"num_predict": 400})
    )
    said = int(re.findall(r'"(?:eval_count|output_tokens)": ?(\d+)', answer.text)[-1])
    assert 390 <= said <= 410 and CUT not in answer.headers
    assert [flags["-c"] for flags in ollama.launches] == [4096, 16384]


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("sensor", [True, False])
def test_the_context_grows_only_as_far_as_the_model_keeps_its_layers(start, sensor):
    ollama, serve = start(SMALL_CARD, ROOMY_CACHE, sensor)
    path = "/v1/chat/completions"
    answers = [serve.http.post(path, json=asked_on(path, tokens)) for tokens in (100, 6000, 20_000, 20_000, 20_000)]
    assert tokens_read(answers[1]) > 6000 and ollama.is_whole("m") and len(ollama.loads) <= (2 if sensor else 4)
    tokens, context = map(int, re.match(r"tokens=(\d+), context=(\d+)", answers[-1].headers[CUT]).groups())
    assert tokens > 20_000 > context == ollama.resident()["m:latest"]["context_length"] > 8000
    assert re.search(r'gpu_scaler_cuts_total{by="prompt".*} [23]', serve.http.get("/metrics").text)
    assert f"has {tokens:,} tokens" in " ".join(serve.run("status").stdout.split())

    (advised,) = re.findall(r"num_ctx\) to (\d+)", answers[-1].headers[CUT])
    mended = serve.http.post(
        "/api/chat", json=asked_on("/api/chat", 20_000, options={"num_ctx": int(advised), "num_predict": 1})
    )
    assert tokens_read(mended) == tokens and CUT not in mended.headers
    assert re.search(r'layers=[0-8], total-layers=9, .*reason="\w', mended.headers[PLACEMENT])


@pytest.mark.usefixtures("later_ollama")
def test_the_valve_lets_it_grow_at_the_cost_of_layers(start):
    ollama, serve = start(SMALL_CARD, ROOMY_CACHE, valves={"grow_context": "true"})
    assert tokens_read(serve.http.post("/v1/messages", json=asked_on("/v1/messages", 20_000))) > 20_000
    assert not ollama.is_whole("m")


def test_with_growth_off_a_cut_is_reported_or_is_the_error_that_the_client_asked_for(start):
    ollama, serve = start(valves={"flexible_context": "false"})
    for path in ROUTES:
        assert "context=4096" in serve.http.post(path, json=asked_on(path, 6000)).headers[CUT]
    native = serve.http.post("/api/chat", json=asked_on("/api/chat", 6000, truncate=False))
    assert native.status_code == 400 and "exceeds the" in native.json()["error"]
    with pytest.raises(openai.BadRequestError, match="exceeds the"):
        client = openai.OpenAI(base_url=f"{serve.url}/v1", api_key="none")
        client.responses.create(model="m", input=chat_of(6000), truncation="disabled", stream=True)
    assert len(ollama.loads) == 1


@pytest.mark.usefixtures("later_ollama")
def test_what_cannot_be_carried_passes_as_it_came_and_is_reported_when_it_is_cut(start):
    _, serve = start()
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "look"}]}]
    short, long = (
        serve.http.post("/v1/responses", json=asked_on("/v1/responses", n, tools=tools)) for n in (3700, 6000)
    )
    assert tokens_read(short) > 3700 and CUT not in short.headers
    assert tokens_read(long) < 4096 and re.match(r"guessed-tokens=6\d{3}, context=4096", long.headers[CUT])
    assert (
        serve.http.post(
            "/v1/responses", json=asked_on("/v1/responses", 6000, tools=tools, truncation="disabled")
        ).status_code
        == 400
    )


@pytest.mark.usefixtures("later_ollama")
def test_under_a_release_and_no_keep_alive_a_request_loads_once_and_stays_off_the_card(start):
    ollama, serve = start(OLLAMA_KEEP_ALIVE=0)
    serve.run("release")
    assert serve.http.post("/v1/messages", json=asked_on("/v1/messages", 100)).is_success
    assert ollama.loads == [0]
    assert tokens_read(serve.http.post("/v1/messages", json=asked_on("/v1/messages", 5000))) > 5000
    assert set(ollama.loads) == {0}


@pytest.mark.parametrize("has_serve", [slow(False), True])
def test_a_long_chat_in_open_webui_is_read_whole_until_its_user_is_told(
    hollow_ollama, hollow_models, webui, page, tmp_path, has_serve
):
    hollow.install("short", hollow_models, replace(SHAPE, context=16_384), template=writer(PLAIN))
    ollama = hollow_ollama(total=12 * GIB)
    with Serve(tmp_path / "home", ollama.url, ollama.card) as serve:
        webui.connect((serve if has_serve else ollama).url)
        chat = page.chat("short:latest", **hollow.SHORT_REPLY)
        replies = [chat.ask("many words " * 320, tasks=["title_generation"] * (n == 0)) for n in range(5)]
        assert [reply.usage["input_tokens"] // 3500 for reply in replies[:4]] == [1, 2, 3, 4]
        assert not any("cut" in line for reply in replies[:4] for line in reply.statuses)
        assert re.match(r"Earlier text was cut.* the context holds 16,384", replies[4].statuses[-1])
        for stream in (True, False):
            asked = asked_on("/v1/messages", 17_000, model="short:latest", stream=stream)
            assert "context=16384" in webui.http.post("/ollama/v1/messages", json=asked).headers[CUT]
    assert len(ollama.loads) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("later_ollama")
def test_two_models_stay_together_with_the_context_that_estimate_gives_and_not_with_much_more(start):
    ollama, serve = start(3 * GIB, ROOMY_CACHE)
    install_agent("n", ollama.models, replace(ROOMY_CACHE, blocks=12))
    ollama.card.set(runtime=400 * MIB)
    command = ("estimate", "m", "N:latest", "--ollama", ollama.url, "--card", "3GiB")
    answer = json.loads(serve.run(*command, "--json").stdout)
    assert answer["fit_together"] and f"up to {answer['most_context']} each" in serve.run(*command).stdout
    assert "do not fit" in serve.run(*command, "--ctx", "64k").stdout

    def stay_together(context, names):
        ollama.unload()
        for name in names:
            ollama.http.post("/api/generate", json={"model": name, "options": {"num_ctx": context}})
        return all(map(ollama.is_whole, names))

    assert all(stay_together(answer["most_context"], names) for names in ("mn", "nm"))
    assert not all(stay_together(answer["most_context"] + 2048, names) for names in ("mn", "nm"))
