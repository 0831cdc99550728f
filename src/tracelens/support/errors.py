"""Errors that a command reports without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ReportedError(Exception):
    """An error whose message is sufficient for the user. A command prints it and exits with `exit_code`."""

    exit_code = 2


class InputError(ReportedError, ValueError):
    """An invalid file, flag or setting. The message names the location and the fix."""


class MissingExtraError(ReportedError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block into a `MissingExtraError` with the install command for `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        # With traceward already installed, this command adds only the extra's packages.
        raise MissingExtraError(
            f"This needs {error.name}. Install it with: pip install 'traceward[{extra}]'"
        ) from error


def suggest_closest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean ...?" for the choice most similar to `name`, or "" if none has a similarity of `cutoff`."""
    from difflib import get_close_matches

    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(name.lower(), choices_by_lowercase, n=1, cutoff=cutoff)
    return f" Did you mean {choices_by_lowercase[matches[0]]!r}?" if matches else ""


def format_exception(error: BaseException) -> str:
    """Return the type and message of `error`, even if its `__str__` raises."""
    import traceback

    if isinstance(error, SyntaxError):  # the traceback module would start with the file name
        return f"{type(error).__name__}: {error}"
    return traceback.format_exception_only(error)[0].strip()
