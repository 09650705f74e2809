"""A hollow model that repeats itself inside a tool call, which Ollama holds back and then ends without a word."""

from rig import hollow

TOOL = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object", "properties": {}}}}
TEMPLATE = (
    "{{ .Tools }}{{ range .Messages }}{{ if .ToolCalls }}OPENING{{ range .ToolCalls }}{{ .Function.Name }}{{ end }}"
    "{{ end }}{{ .Content }}{{ end }}"
)


def install_looping(server, name, shape):
    """At temperature 0 a hollow model says one token over and over. The template makes that open a tool call."""
    hollow.install(name, server.models, shape)
    asked = {"model": name, "prompt": "Hi", "stream": False, "options": {"temperature": 0, "num_predict": 1}}
    token = server.http.post("/api/generate", json=asked).json()["response"]
    server.unload()

    def write_template(path):
        path.write_text(TEMPLATE.replace("OPENING", token))
        return path

    hollow.install(name, server.models, shape, template=write_template)
