"""What a server is chosen by. It holds no chat text."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_scaler.domain.state import Pace


@dataclass(frozen=True)
class LoadedCopy:
    # How much of it is on the GPU.
    share: float
    context: int
    # What it holds, if it is pinned or in use, and so has been left out of the room or of what is spare.
    pinned_bytes: int = 0
    in_use_bytes: int = 0
    # Other programs have grown so that it cannot stay as it is.
    is_squeezed: bool = False
    # What it would keep on the GPU, if it is known that the next request has to lower it.
    lowered_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """A server as it was last seen. One that has not been seen is taken to be idle, and to have room."""

    seen_at: float = 0
    answers: bool = True
    loaded: Mapping[str, LoadedCopy] = field(default_factory=dict)
    loading: frozenset[str] = frozenset()
    # The ids of the requests under way.
    requests: frozenset[str] = frozenset()
    # What a model could have with all but the pins gone, less claims. None with no reading.
    room_bytes: int | None = None
    # The least that this has been within the cool-down.
    lasting_room_bytes: int | None = None
    # What models hold that chats are using.
    in_use_bytes: int = 0
    # With no reading: the card's size as the admin gave it, and how much of each model earlier loads got.
    stated_bytes: int = 0
    earlier_shares: Mapping[str, float] = field(default_factory=dict)
    paces: Mapping[str, Pace] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Errand:
    """What a request needs of any server."""

    # The host's name for the model.
    model: str = ""
    # False for a task that belongs to no chat, and for an embedding.
    is_chat: bool = True
    # The server that has its conversation's prompt cache, if any.
    home: str = ""
    prompt_tokens: int = 0
    # 0 for whatever is loaded.
    context: int = 0
    # What the whole model takes, and what Ollama leaves free beside it. 0 until a server has described it.
    need_bytes: int = 0
    reserve_bytes: int = 0
    slots: int = 1
    # What queues have lately cost the chats with this model.
    queued_seconds: float = 0


@dataclass(slots=True)
class Candidate:
    key: str
    # The model's name there.
    model: str
    prospect: Prospect
    # The chats that are running or waiting there.
    queue: int = 0
    # A load of the model is under way there, or a request that will cause one.
    is_on_its_way: bool = False
    is_resting: bool = False
    # Its place among the preferred servers, from 0. None if it is not one of them.
    rank: int | None = None


@dataclass(frozen=True)
class Choice:
    key: str
    reason: str
    # How much of the model is expected to be on the GPU there.
    share: float
    needs_load: bool
    queue_seconds: float
