"""What to make of a reply that Ollama ends in good order, but with neither a last line nor an error.

It does that when llama-server reports an error, and before 0.40 when a token comes 30 times in a row, which cannot be
seen inside a tool call. The runner lives on in both cases, so at first only a fuller card moves layers.
"""

from enum import Enum, auto

from gpu_scaler.core.observation import Observation
from gpu_scaler.core.request import Request


class Silence(Enum):
    ASK_AGAIN = auto()
    ACCEPT = auto()
    CRASH = auto()


def judge_silence(request: Request, observation: Observation, earlier_silences: int, has_tools: bool) -> Silence:
    if not observation.row_of(request.model):
        return Silence.CRASH
    may_ask_again = earlier_silences == 0 and request.valves.max_retries > 0
    if has_tools:
        return Silence.ASK_AGAIN if may_ask_again else Silence.ACCEPT
    return Silence.ASK_AGAIN if may_ask_again and observation.reading else Silence.CRASH
