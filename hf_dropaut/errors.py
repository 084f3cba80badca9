"""The exceptions that the command line reports in one line."""

from collections.abc import Collection, Sequence
from numbers import Integral


class DropAutError(ValueError):
    """A mistake that the caller can mend. The message names the cause and the remedy."""


class TrainingStoppedError(RuntimeError):
    """The run ended early. The message says what was kept."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise DropAutError(f"{name}={value!r} is unknown. Choose from {', '.join(choices)}.")


def check_count(name: str, value: object) -> None:
    """None, or a whole number from 1."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
        raise DropAutError(f"{name}={value!r}: use a whole number, 1 or more.")


def brief(value: object, limit: int = 200) -> str:
    """For an error message. Another library's may hold a whole column."""
    text = " ".join(str(value).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_few(items: Sequence[str], limit: int) -> str:
    """For a message: "a, b and 7 more"."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
