"""What Ollama 0.30 and later really answers, written down for the scripted one to play."""

import json
from dataclasses import replace
from pathlib import Path

from rig import hollow, install, oracles
from rig.card import GIB, MIB
from rig.looping import TOOL, install_looping
from rig.ollama import SMOL_OWN_TEMPLATE, Ollama
from rig.shapes import SHAPES

RECORD = Path(__file__).parents[1] / "data/answers.json"
TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}<s>assistant: "
PREFILL = "Once upon a time, there was a curious"
QUESTION = {"role": "user", "content": "Tell me a story about a fox."}


def lines(server, body, after_first_line=lambda: None):
    """The status, and the lines without their times."""
    with server.http.stream("POST", "/api/chat", json={"messages": [QUESTION]} | body) as response:
        heard = []
        for line in response.iter_lines():
            heard.append({k: v for k, v in json.loads(line).items() if not k.endswith(("_at", "_duration"))})
            if len(heard) == 1:
                after_first_line()
        return {"status": response.status_code, "lines": heard}


def from_a_real_model(server):
    asked = {"model": SMOL_OWN_TEMPLATE, "options": {"temperature": 0, "num_predict": 3}}
    answers = {"continued": lines(server, asked | {"messages": [QUESTION, {"role": "assistant", "content": PREFILL}]})}
    server.card.set(scratch=32 * MIB)
    crashed = lines(server, asked | {"options": {"num_predict": 200}}, server.card.fill)
    server.unload()
    server.card.fill(leave=100 * MIB)
    too_many = lines(server, asked | {"options": {"num_gpu": 99}})
    return answers | {"crash in mid-reply": crashed["lines"][-1], "failed load": too_many}


def from_hollow_models(server):
    small = replace(SHAPES["llama-1b"], vocab=512, blocks=2)
    hollow.install("plain", server.models, small, keys={"tokenizer.chat_template": TEMPLATE})
    parameters = {"num_ctx": 1_024_000, "use_mmap": False}
    server.http.post("/api/create", json={"model": "large", "from": "plain", "parameters": parameters})
    install_looping(server, "calling", small)
    show = server.http.post("/api/show", json={"model": "large"}).json()
    silence = lines(server, {"model": "calling", "tools": [TOOL], "options": {"temperature": 0}})
    return {"show": {key: show[key] for key in ("parameters", "template")}, "loop in a tool call": silence}


def run(folder, arguments):
    if not install.USES_LLAMA_SERVER:
        print("This part is for Ollama 0.30 and later. Set GPU_SCALER_OLLAMA=built.")
        return
    with Ollama(folder / "real").with_smol() as real, oracles.hollow_ollama(folder, total=8 * GIB) as empty:
        answers = {real.version: {"prefill": PREFILL} | from_a_real_model(real) | from_hollow_models(empty)}
    print(json.dumps(answers, indent=1))
    if arguments.record:
        RECORD.write_text(json.dumps(json.loads(RECORD.read_text()) | answers, indent=1) + "\n")
