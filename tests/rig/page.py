"""Chats as Open WebUI's web page does: requests over HTTP, and replies as events over a socket."""

import time
import uuid
from dataclasses import dataclass, field

import httpx
import socketio

from rig.process import wait_for


def text_of(message):
    parts = [part for item in message.get("output") or () if item["type"] == "message" for part in item["content"]]
    return "".join(part["text"] for part in parts) if parts else message.get("content") or ""


@dataclass
class Message:
    chat: "Chat"
    model: str
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    events: list = field(default_factory=list)

    def _data(self, *kinds):
        return [event.get("data") or {} for event in self.events if event["type"] in kinds]

    @property
    def text(self):
        """What the page shows."""
        text = ""
        for event in self.events:
            data = event.get("data") or {}
            if event["type"] == "chat:outlet":
                text = text_of(next(message for message in data["messages"] if message.get("id") == self.id))
            elif event["type"] in ("chat:completion", "response:completion"):
                if data.get("type") == "response.output_text.delta":
                    text += data["delta"]
                else:
                    text = text_of(data) or text
        return text

    @property
    def statuses(self):
        return [data["description"] for data in self._data("status") if "description" in data]

    @property
    def error(self):
        errors = [data["error"] for data in self._data("chat:message:error", "chat:completion") if data.get("error")]
        return (
            str(errors[-1].get("content", errors[-1]) if isinstance(errors[-1], dict) else errors[-1]) if errors else ""
        )

    @property
    def usage(self):
        return next((data["usage"] for data in reversed(self._data("chat:completion")) if data.get("usage")), None)

    @property
    def whole(self):
        return bool(self.text and self.usage and not self.error)

    @property
    def saved(self):
        return self.chat.page.call(f"/api/v1/chats/{self.chat.id}")["chat"]["history"]["messages"][self.id]

    @property
    def ended(self):
        return (
            self.error or self._data("chat:tasks:cancel") or any(d.get("done") for d in self._data("chat:completion"))
        )

    def wait(self, seconds=150):
        wait_for(lambda: self.ended, seconds, "the reply")
        wait_for(lambda: not self.chat.tasks(), seconds, "the chat's tasks")
        time.sleep(0.05)
        return self

    def wait_for_words(self, count=4):
        wait_for(lambda: len(self.text.split()) >= count or self.error, 60, "the first words")
        return self


class Chat:
    def __init__(self, page, models, temporary, params):
        self.page, self.models, self.params = page, models, params
        self.id = f"local:{page.socket.get_sid()}" if temporary else None
        self.history, self.last = [], None

    def tasks(self):
        return self.page.call(f"/api/tasks/chat/{self.id}")["task_ids"]

    def stop(self):
        for task in self.tasks():
            self.page.call(f"/api/tasks/stop/{task}", {})

    def send(self, text, tasks=(), **extra):
        """Returns at once, with one message per model if there are several."""
        if self.last:
            self.history.append({"role": "assistant", "content": self.last.text})
        self.history.append({"role": "user", "content": text})
        replies = [Message(self, model) for model in self.models]
        self.page.messages |= {reply.id: reply for reply in replies}
        parent = self.last and self.last.id
        asked = {"id": str(uuid.uuid4()), "parentId": parent, "role": "user", "content": text, "models": self.models}
        asked |= {"files": extra["files"]} if "files" in extra else {}
        body = {"model": self.models[0], "messages": self.history, "stream": True, "params": self.params}
        body |= {"session_id": self.page.socket.get_sid(), "background_tasks": dict.fromkeys(tasks, True)}
        if self.page.version >= (0, 9):
            ids = {reply.model: reply.id for reply in replies}
            body |= {"parent_id": parent, "user_message": asked, "message_ids": ids}
        else:
            self._save_as_older_pages_do(asked, replies[0])
            body |= {"id": replies[0].id, "parent_message": asked}
        started = self.page.call("/api/chat/completions", body | ({"chat_id": self.id} if self.id else {}) | extra)
        self.id, self.last = self.id or started["chat_id"], replies[0]
        return replies[0] if len(replies) == 1 else replies

    def press_continue(self):
        messages = [*self.history, {"role": "assistant", "content": self.last.text}]
        body = {"model": self.models[0], "messages": messages, "stream": True, "params": self.params}
        body |= {"session_id": self.page.socket.get_sid(), "chat_id": self.id, "id": self.last.id}
        self.last.events.clear()
        self.page.call("/api/chat/completions", body | {"assistant_message_id": self.last.id})
        return self.last

    def _save_as_older_pages_do(self, asked, reply):
        self.id = self.id or self.page.call("/api/v1/chats/new", {"chat": {"history": {"messages": {}}}})["id"]
        if not self.id.startswith("local:"):
            messages = self.page.call(f"/api/v1/chats/{self.id}")["chat"]["history"]["messages"]
            messages[asked["id"]] = asked
            messages[reply.id] = {"id": reply.id, "parentId": asked["id"], "role": "assistant", "model": reply.model}
            messages[reply.id]["content"] = ""
            self.page.call(
                f"/api/v1/chats/{self.id}", {"chat": {"history": {"messages": messages, "currentId": reply.id}}}
            )

    def ask(self, text="Tell me a story about a fox.", **extra):
        return self.send(text, **extra).wait()


class Page:
    def __init__(self, webui, token=None):
        token = token or webui.token
        self.version, self.messages = webui.version, {}
        headers, limits = {"Authorization": f"Bearer {token}"}, httpx.Limits(keepalive_expiry=1)
        self.http = httpx.Client(base_url=webui.url, headers=headers, timeout=120, trust_env=False, limits=limits)
        self.socket = socketio.Client(reconnection=False)
        self.socket.on("events", self._heard)
        # The client handles each packet in a thread of its own, which would shuffle the reply.
        trigger = self.socket.eio._trigger_event
        self.socket.eio._trigger_event = lambda *args, **options: trigger(*args, **options | {"run_async": False})
        where = {"socketio_path": "/ws/socket.io", "transports": ["websocket"], "wait_timeout": 20}
        self.socket.connect(webui.url, auth={"token": token}, **where)
        self.call("/api/models")

    def _heard(self, event):
        if message := self.messages.get(event.get("message_id")):
            message.events.append(event["data"])

    def call(self, path, body=None):
        response = self.http.request("GET" if body is None else "POST", path, json=body)
        assert response.is_success, response.text
        return response.json()

    def chat(self, *models, temporary=False, **params):
        return Chat(self, list(models), temporary, params)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.disconnect()
        self.http.close()
