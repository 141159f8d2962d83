"""Exceptions that a user can act on. A message names the parameter, the value and the remedy."""

from collections.abc import Iterable

FULL_INSTALL_HINT = "To install all of fusekit's dependencies, run `pip install .` in its source directory"


class FusekitError(Exception):
    """An operation cannot start or continue. The CLI prints the message and exits with code 2."""


class ConfigError(FusekitError):
    """A config, an override or a component option is invalid."""


class InputError(FusekitError):
    """A single input cannot be read. Other inputs are unaffected."""


def format_suggestion(name: str, known: Iterable[str], heading: str = "Known") -> str:
    """Return the closest match to the unknown `name`, then all `known` names, to end an error message."""
    from difflib import get_close_matches

    names = sorted(known)
    suggestion = "".join(f'Did you mean "{match}"? ' for match in get_close_matches(name, names, n=1))
    return f"{suggestion}{heading}: {', '.join(names) or 'none'}."


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error` without a final period, or else its type name."""
    return str(error).strip().partition("\n")[0].strip().rstrip(".") or type(error).__name__
