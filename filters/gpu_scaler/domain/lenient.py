"""Valves that take any value. Open WebUI hides why it refuses one, so a mistake is saved, and reported on use."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, PrivateAttr, ValidationError, model_serializer, model_validator


class LenientValves(BaseModel):
    # Valve -> (what was given, what is wrong with it). The valve has its default.
    _refused: dict[str, tuple[Any, str]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _set_mistakes_aside(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(given)
        except ValidationError as error:
            if not isinstance(given, dict):
                raise
            causes = {str(item["loc"][0]): item["msg"] for item in error.errors()}
        valves = validate({name: value for name, value in given.items() if name not in causes})
        valves._refused = {name: (given[name], cause) for name, cause in causes.items()}
        return valves

    @model_serializer(mode="wrap")
    def _with_mistakes(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """So that the admin finds what they typed, and can correct it."""
        return dump(self) | {name: given for name, (given, _) in self._refused.items()}

    def _problem(self, name: str, cause: object) -> str:
        return f"The valve '{type(self).model_fields[name].title}' is ignored: {cause}"

    def _refusals(self) -> list[str]:
        return [
            self._problem(name, f"{_as_quoted(given)} {_said_of_a_value(cause)}. It stays at {getattr(self, name)!r}")
            for name, (given, cause) in self._refused.items()
        ]


def may_hold_a_secret(given: object) -> bool:
    """An address may have been typed into any valve, with its password or its token."""
    return "@" in str(given) or "?" in str(given)


def _as_quoted(given: object) -> str:
    return "the value" if may_hold_a_secret(given) else repr(str(given)[:40])


def _said_of_a_value(cause: str) -> str:
    """Pydantic says "Input should be a valid number, unable to parse string as a number"."""
    return cause.removeprefix("Input ").removeprefix("String ").partition(", unable")[0]
