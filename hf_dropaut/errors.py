"""The exceptions that the command line reports in one line."""

from collections.abc import Collection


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
