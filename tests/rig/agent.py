"""A hollow model that thinks, speaks and calls a tool, the same each time.

All its tokens are equally likely. With a penalty on those that it has said, it says its vocabulary in order.
"""

import json
from dataclasses import replace

from rig import companions, hollow
from rig.shapes import SHAPES

# It shows everything that a request can hold.
TEMPLATE = """think={{ .IsThinkSet }},{{ .Think }},{{ .ThinkLevel }} tools={{ range .Tools }}{{ . }}{{ end }}
{{ if .Suffix }}{{ .Prompt }} before {{ .Suffix }}{{ end }}
{{ range .Messages }}{{ .Role }}: {{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- if .ToolCalls }}<call>{{ range .ToolCalls }}{{ .ID }} {{ .Function }}{{ end }}{{ end }}
answers={{ .ToolName }},{{ .ToolCallID }}
{{ end }}"""
# Ollama gives several arguments in any order.
ARGUMENTS = {"for": "<fox>"}
_CALL = json.dumps({"name": "look", "arguments": ARGUMENTS}, separators=(",", ":"))
_SCRIPT = ["<think>", "Hm", "mm", "</think>", "Let", "-me", "-see", "<call>", _CALL[:9], _CALL[9:], "</s>"]
SHAPE = replace(SHAPES["llama-1b"], blocks=2, width=256, feed_forward=256, heads=4, kv_heads=4, vocab=512)


def writer(text):
    def write(path):
        path.write_text(text)
        return path

    return write


def install_agent(name, models, shape=SHAPE, sees=False, template=TEMPLATE):
    usual = hollow.vocabulary(shape)
    tokens, kinds = (usual[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    end = tokens.index("</s>")
    keys = {
        "tokenizer.ggml.tokens": [*_SCRIPT, *tokens[:end], *tokens[end + 1 :]][: shape.vocab],
        "tokenizer.ggml.token_type": [*[kinds[0]] * (len(_SCRIPT) - 1), kinds[end], *kinds[:end], *kinds[end + 1 :]][
            : shape.vocab
        ],
        "tokenizer.ggml.bos_token_id": len(_SCRIPT) + tokens.index("<s>"),
        "tokenizer.ggml.eos_token_id": len(_SCRIPT) - 1,
    }
    parameters = json.dumps(hollow.TALKATIVE | {"top_k": 0, "top_p": 1})
    eyes = {"projector": lambda path: companions.write_projector(shape, path)} if sees else {}
    hollow.install(name, models, shape, keys, template=writer(template), params=writer(parameters), **eyes)
