"""Real Open WebUI, with an admin signed up."""

import json
import sqlite3
import time
from contextlib import closing

import httpx

from gpu_scaler.cli.functions import FUNCTION_ID
from gpu_scaler.cli.webui import WebUI
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.state.holds import OF_A_REQUEST
from rig import install
from rig.process import Server

ADMIN = {"name": "Admin", "email": "admin@example.com", "password": "gpu-scaler-demo"}
FUNCTION = f"/api/v1/functions/id/{FUNCTION_ID}"


def leases_in(stored):
    """A request gives its lease back just after its reply has ended, so wait for the count."""
    documents = [json.loads(text) for text in stored.values()]
    holds = [hold for document in documents for hold in document.get("holds", {}).values()]
    in_format_1 = [model for each in documents if not each.get("ledger") for model in each.get("models", {}).values()]
    return sum(hold["kind"] in OF_A_REQUEST for hold in holds) + sum(len(model["leases"]) for model in in_format_1)


class OpenWebUI(Server):
    def __init__(self, folder, ollama_url, card=None, version=install.OPEN_WEBUI, workers=1, data=None, **settings):
        """Its NVML sees `card`. With none it has no sensor, as in a container."""
        super().__init__(folder)
        self.version, self.data = tuple(map(int, version.split("."))), data or folder / "data"
        for made in (self.data, folder / "static"):
            made.mkdir(exist_ok=True)
        self.command = [install.open_webui(version), "-m", "uvicorn", "open_webui.main:app"]
        self.command += ["--host", "127.0.0.1", "--port", self.port, "--workers", workers]
        if workers > 1:
            self.command += ["--timeout-worker-healthcheck", 120]
        self.env = {
            "FROM_INIT_PY": "true",
            "DATA_DIR": self.data,
            "STATIC_DIR": folder / "static",
            "WEBUI_SECRET_KEY": "only for servers on loopback that tests start",
            "OLLAMA_BASE_URL": ollama_url,
            "RAG_OLLAMA_BASE_URL": ollama_url,
            "RAG_EMBEDDING_ENGINE": "ollama",
            "OFFLINE_MODE": "true",
            "ENABLE_OPENAI_API": "false",
            "ENABLE_VERSION_UPDATE_CHECK": "false",
            "ENABLE_EVALUATION_ARENA_MODELS": "false",
            "ANONYMIZED_TELEMETRY": "false",
            # Open WebUI offers its own tools by default, and Ollama refuses them for a model as small as SmolLM2.
            "DEFAULT_MODEL_PARAMS": '{"function_calling": "legacy"}',
            "TITLE_GENERATION_PROMPT_TEMPLATE": "Say hi.",
            "BYPASS_MODEL_ACCESS_CONTROL": "true",
        } | settings
        if card:
            self.env |= {"LD_LIBRARY_PATH": install.nvml(), "VGPU_DIR": card.folder}
        self.workers, self.token, self._mark = workers, "", 0
        self._connected, self._disconnected = {server_key(ollama_url)}, set()
        self.http = httpx.Client(
            base_url=self.url, timeout=180, trust_env=False, limits=httpx.Limits(keepalive_expiry=1)
        )

    def start(self):
        self._boot = len(self.log) if self.log_file.exists() else 0
        super().start()
        if not self.token:
            signed = self.http.post("/api/v1/auths/signin", json=ADMIN)
            self.token = (signed if signed.is_success else self.http.post("/api/v1/auths/signup", json=ADMIN)).json()[
                "token"
            ]
            self.http.headers["Authorization"] = f"Bearer {self.token}"
            self.admin = WebUI(self.url, self.token)
        return self

    def ready(self):
        started = self.log[self._boot :].count("Waiting for application startup") >= self.workers
        return started and super().ready() and self.http.get("/health").is_success

    def call(self, path, body=None, method=None):
        response = self.http.request(method or ("GET" if body is None else "POST"), path, json=body)
        assert response.is_success, response.text
        return response.json()

    def set_valves(self, **valves):
        self.call(f"{FUNCTION}/valves/update", valves)

    def add_function(self, function_id, source):
        """A second function beside ours, switched off."""
        self.call("/api/v1/functions/create", {"id": function_id, "name": function_id, "content": source, "meta": {}})

    def toggle(self, what="", function_id=FUNCTION_ID):
        self.call(f"/api/v1/functions/id/{function_id}/toggle{what}", {})

    def connect(self, *urls, configs=None):
        settings = {"ENABLE_OLLAMA_API": True, "OLLAMA_BASE_URLS": urls, "OLLAMA_API_CONFIGS": configs or {}}
        self.call("/ollama/config/update", settings)
        connected = set(map(server_key, urls))
        self._connected, self._disconnected = connected, (self._connected | self._disconnected) - connected
        # Older versions go on using their list of models for a second.
        time.sleep(1.1 * (self.version < (0, 12)))
        return self.models()

    def connect_openai(self, *urls):
        settings = {"OPENAI_API_BASE_URLS": urls, "OPENAI_API_KEYS": [""] * len(urls), "OPENAI_API_CONFIGS": {}}
        self.call("/openai/config/update", settings | {"ENABLE_OPENAI_API": bool(urls)})
        return self.models()

    def use_generator(self, generator, key=""):
        """None switches images off."""
        settings = generator.settings(key) if generator else {"ENABLE_IMAGE_EDIT": False}
        changes = settings | {"ENABLE_IMAGE_GENERATION": bool(generator), "ENABLE_IMAGE_PROMPT_GENERATION": False}
        self.call("/api/v1/images/config/update", self.call("/api/v1/images/config") | changes)

    def draws(self):
        response = self.http.post("/api/v1/images/generations", json={"prompt": "A fox"})
        return response.is_success and len(response.json()) == 1

    def models(self):
        return [model["id"] for model in self.call("/api/models?refresh=true")["data"]]

    def add_user(self, name):
        user = {"name": name, "email": f"{name}@example.com", "password": ADMIN["password"], "role": "user"}
        return self.call("/api/v1/auths/add", user)["token"]

    @property
    def state_file(self):
        return self.data / "gpu_scaler/state.sqlite3"

    @property
    def former_state_file(self):
        """Where version 0.1.0 keeps it."""
        return self.data / "cache/functions/gpu_scaler/state.sqlite3"

    def stored(self, statement="SELECT key, text FROM documents", file=None):
        if not (file := file or self.state_file).exists():
            return {}
        with closing(sqlite3.connect(file, isolation_level=None)) as database:
            return dict(database.execute(statement))

    def state_of(self, server):
        stored, key = self.stored(), server_key(server.url)
        return json.loads(stored[json.loads(stored[f"server {key}"])["ledger"]])["servers"][key]

    def copy_data(self, folder):
        """For another server to start from. Two workers that migrate a new database at once trip over each other."""
        for name in ("webui.db", "vector_db/chroma.sqlite3"):
            (folder / name).parent.mkdir(exist_ok=True)
            with closing(sqlite3.connect(self.data / name)) as ours, closing(sqlite3.connect(folder / name)) as copy:
                ours.backup(copy)
        return folder

    def forget(self):
        self.stored("DELETE FROM documents")

    def prepare(self, *ollama_urls, **valves):
        """The function freshly installed, as far as a running server allows."""
        self.admin.install()
        self.set_valves(**valves)
        self.forget()
        self.connect(*ollama_urls)
        self.mark()

    def mark(self):
        self._mark = len(self.log)

    def said(self, level=""):
        """The filter's log lines since the mark, but for its last look at a server that is no longer connected."""
        stale = [f"no list of loaded models from {key}:" for key in self._disconnected]
        lines = (line for line in self.log[self._mark :].splitlines() if "GPU Scaler:" in line and level in line)
        return [line for line in lines if not any(text in line for text in stale)]
