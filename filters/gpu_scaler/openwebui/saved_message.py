"""An assistant's message as `outlet` is given it. The page shows `output`, in the versions that have it."""

import uuid
from copy import deepcopy
from typing import Any


class SavedMessage:
    def __init__(self, message: dict[str, Any], follows_a_tool_call: bool) -> None:
        self._message = message
        if "output" in message:
            # Open WebUI 0.10 saves it only if it differs from its own, which is the same object.
            message["output"] = deepcopy(message["output"])
        last = (message.get("output") or [{}])[-1]
        self._last_part = last["content"][-1] if last.get("type") == "message" and last.get("content") else None
        # What the latest round has said. After a tool call, `content` is what the earlier rounds said.
        if self._last_part:
            self.text: str = self._last_part["text"]
        else:
            self.text = "" if follows_a_tool_call else message.get("content") or ""

    def replace_text(self, text: str) -> None:
        message, content = self._message, self._message.get("content") or ""
        earlier = content.removesuffix(self.text if content.endswith(self.text) else self.text.strip())
        message["content"] = earlier + text
        if self._last_part:
            self._last_part["text"] = text
            return
        part = {"type": "output_text", "text": text if "output" in message else message["content"]}
        item = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "status": "completed", "role": "assistant"}
        message["output"] = [*message.get("output", ()), item | {"content": [part]}]
