"""The errors for invalid settings and input."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad settings or input. The command prints the message without a traceback."""


class RetryableError(UsageError):
    """The same command may succeed later. It exits with a status of its own."""


class LostHostError(RetryableError):
    """The process must exit without JAX's shutdown, which would wait for the lost host."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error that suggests the nearest known name and, if they are few, lists them all."""
    choices = sorted(known)
    message = f"Unknown {kind} {name!r}."
    for nearest in difflib.get_close_matches(name, choices, n=1):
        message += f" Did you mean {nearest!r}?"
    if len(choices) <= 20:
        message += f" Known: {', '.join(choices)}."
    return UsageError(message)


def get_first_line(error: BaseException) -> str:
    """The first line of another library's error message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
