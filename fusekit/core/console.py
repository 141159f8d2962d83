"""Console output: the default log handler, progress bars, and formatting of values in messages."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

LOG_INTERVAL_SECONDS = 15

logger = logging.getLogger("fusekit")


@cache
def get_console(*, stderr: bool) -> "Console":
    """Return the shared console of stdout or stderr. Under torchrun, only rank 0 prints."""
    from rich.console import Console

    # Markup is disabled because the text contains labels and filenames.
    quiet = os.environ.get("RANK", "0") != "0"
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, quiet=quiet)


class DefaultLogHandler(logging.Handler):
    """Escape control characters in each record, and print it unless the application has its own handler."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            _escape_record(record)
            if not _has_application_handler(record.name):
                level = "error" if record.levelno >= logging.ERROR else "warning"
                prefix = f"{level}: " if record.levelno >= logging.WARNING else ""
                get_console(stderr=True).print(prefix + escape_lines(self.format(record)), soft_wrap=True)
        except Exception:
            self.handleError(record)


def install_log_handler() -> None:
    """Add `DefaultLogHandler` to the `fusekit` logger, and set its level to INFO if it has none."""
    if not any(isinstance(handler, DefaultLogHandler) for handler in logger.handlers):
        # It runs first, so that the application's handlers receive escaped records too.
        logger.handlers.insert(0, DefaultLogHandler())
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def _escape_record(record: logging.LogRecord) -> None:
    """Escape `record` in place. Newlines are kept, except in its string and path arguments."""
    if isinstance(record.args, tuple):
        record.args = tuple(map(_escape_argument, record.args))
    message = record.getMessage()
    if (escaped := escape_lines(message)) != message:
        record.msg, record.args = escaped, None


def _escape_argument(argument: object) -> object:
    if isinstance(argument, str | os.PathLike) and not str(argument).isprintable():
        return escape_control_characters(str(argument))
    return argument


def _has_application_handler(logger_name: str) -> bool:
    """Return whether the records of `logger_name` reach a handler that the application configured."""
    current: logging.Logger | None = logging.getLogger(logger_name)
    while current:
        # pytest attaches its capture handlers in every test, and `capfd` must still see the default output.
        if any(type(handler).__module__ not in (__name__, "_pytest.logging") for handler in current.handlers):
            return True
        current = current.parent if current.propagate else None
    return False


def notice(message: str) -> None:
    """Log `message` at INFO level on the `fusekit` logger, which prints to stderr by default."""
    logger.info(message)


def progress[T](items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """Yield `items` while reporting progress towards `total`, which is `None` if unknown.

    A terminal or notebook shows a progress bar. Otherwise, or if the application has configured a log
    handler, a line is logged every 15 seconds.
    """
    console = get_console(stderr=True)
    if (total is not None and total < 2) or not logger.isEnabledFor(logging.INFO):
        yield from items
    elif (console.is_terminal or console.is_jupyter) and not _has_application_handler(logger.name):
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(
            *columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
        ) as bar:
            yield from bar.track(items, total=total, description=escape_control_characters(description))
    else:
        start_time = last_log_time = time.monotonic()
        for count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) - last_log_time > LOG_INTERVAL_SECONDS and count > 1:
                last_log_time = now
                remaining = timedelta(seconds=round((now - start_time) / count * ((total or count) - count)))
                logger.info("%s: %s", description, f"{count}/{total}, {remaining} left" if total else count)


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that a filename cannot send commands to the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202d\u202e]", lambda match: ascii(match[0])[1:-1], text)


def escape_lines(text: str) -> str:
    """Escape the control characters in `text`, except newlines."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def first_few(names: Iterable[str], most: int = 3) -> str:
    """Join the first `most` of `names` with commas, and append the count of the remainder."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def format_percent(fraction: float | None, digits: int = 1) -> str:
    return "–" if fraction is None else f"{fraction:.{digits}%}"


def format_number(value: float) -> str:
    """Format `value` with three decimals, two significant digits below 0.01, or no decimals from 1000."""
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3f}"


def format_metric_name(key: str) -> str:
    """Convert a metric key such as `macro_f1` to its display name, `macro F1`."""
    abbreviations = {"f1": "F1", "r2": "R²", "mae": "MAE", "rmse": "RMSE"}
    return " ".join(abbreviations.get(word, word) for word in key.split("_"))
