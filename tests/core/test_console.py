import logging
import subprocess
import sys
from pathlib import Path

import pytest

import fusekit
from fusekit.core import console

logger = logging.getLogger("fusekit.example")


@pytest.mark.parametrize("control", ["\x1b", "\x9b", "\r", "\x07", "\u202e"])
def test_notice_escapes_control_characters_and_keeps_newlines(capfd, control):
    fusekit.notice(f"Skipped:\n  a{control}[2J.png")
    assert capfd.readouterr().err == f"Skipped:\n  a{ascii(control)[1:-1]}[2J.png\n"


def test_default_handler_prefixes_level_and_escapes_arguments(capfd):
    logger.debug("hidden")
    logger.info("Wrote %s and %d more.", Path("a\nb.png"), 2)
    logger.warning("%s", "c\nd")
    logger.error("100% failed")
    assert capfd.readouterr() == ("", "Wrote a\\nb.png and 2 more.\nwarning: c\\nd\nerror: 100% failed\n")


@pytest.mark.parametrize(
    ("setup", "expected_stdout", "expected_stderr"),
    [
        ("import fusekit", "", "a\\x1b\n"),
        ("import fusekit; logging.basicConfig()", "", "INFO:fusekit:a\\x1b\n"),
        ("logging.basicConfig(stream=sys.stdout); import fusekit", "INFO:fusekit:a\\x1b\n", ""),
        ("import fusekit; logger.addHandler(logging.StreamHandler(sys.stdout))", "a\\x1b\n", ""),
        ("import fusekit; logger.addHandler(logging.NullHandler())", "", ""),
        ("logger.setLevel(logging.WARNING); import fusekit", "", ""),
    ],
)
def test_standard_logging_configuration_is_respected(setup, expected_stdout, expected_stderr):
    script = f"import logging, sys; logger = logging.getLogger('fusekit'); {setup}; fusekit.notice('a\\x1b')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == (expected_stdout, expected_stderr)


@pytest.mark.parametrize(("level", "expected"), [("INFO", ["Reading: 2/2, 0:00:00 left"]), ("WARNING", [])])
def test_progress_is_logged_unless_silenced(caplog, monkeypatch, level, expected):
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", -1)
    with caplog.at_level(level, "fusekit"):
        assert list(fusekit.progress("ab", "Reading", 2)) == ["a", "b"]
    assert caplog.messages == expected


@pytest.mark.parametrize(("message", "expected"), [("\n No device. \nDetails", "No device"), ("", "OSError")])
def test_summarize_error_returns_first_line_or_type_name(message, expected):
    assert fusekit.summarize_error(OSError(message)) == expected
