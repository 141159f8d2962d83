"""Plugins add CLI commands through `fusekit_commands`, and receive notifications in isolation."""

import subprocess
import sys
from pathlib import Path

import click
import pytest

import fusekit
from fusekit.cli.commands import SUMMARIES
from fusekit.cli.group import collect_commands, load_command
from fusekit.core.registry import notify_plugins

COMMAND_SOURCE = """
import click

@click.command()
@click.argument("name")
def greet_user(name):
    import fusekit
    if name == "nobody":
        raise fusekit.FusekitError("NAME must not be nobody.")
    click.echo(f"Hello, {name}.")
"""
GREET_ENTRY = "CommandEntry('greet', 'acme_commands:greet_user', 'Print a greeting.')"


@pytest.fixture
def install_commands(install_plugin):
    """Return a function that installs a package whose `fusekit_commands` returns the expression `result`."""

    def install_commands(package, result):
        code = f"from fusekit import CommandEntry\n@hookimpl\ndef fusekit_commands(): return {result}"
        site = install_plugin(package, code=code).parent
        (site / "acme_commands.py").write_text(COMMAND_SOURCE)

    yield install_commands
    sys.modules.pop("acme_commands", None)


def test_installed_command_is_listed_without_import_and_runs(install_commands):
    install_commands("acme", f"[{GREET_ENTRY}]")
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import fusekit.__main__"

    def run_cli(*arguments):
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    output = run_cli("--help")
    assert "greet Print a greeting." in " ".join(output.split())
    assert not {"acme_commands", "fusekit.cli.train", "fusekit.cli.sort", "rich"} & set(output.split())
    assert run_cli("greet", "Ada").startswith("Hello, Ada.\n")


def test_fusekit_error_in_plugin_command_exits_with_code_2(cli, install_commands):
    install_commands("acme", f"(entry for entry in [{GREET_ENTRY}])")
    result = cli("greet", "nobody")
    assert (result.exit_code, result.stderr) == (2, "error: NAME must not be nobody.\n")


@pytest.mark.parametrize(
    ("target", "message"),
    [("acme_missing:command", "fails to import"), ("acme_commands:click", "must be a click.Command")],
)
def test_invalid_command_target_fails_only_when_invoked(cli, install_commands, target, message):
    install_commands("acme", f"[CommandEntry('broken', '{target}'), {GREET_ENTRY}]")
    assert "broken" in cli("--help").stdout
    result = cli("broken", "argument", "--help")
    assert result.exit_code == 2
    assert result.stderr.startswith(f'error: the command "broken" of the package acme {message}')
    assert cli("greet", "Ada").stdout == "Hello, Ada.\n"


@pytest.mark.parametrize(
    ("hook_result", "message"),
    [
        ("1 / 0", "the hook fusekit_commands of the plugin acme-broken failed: ZeroDivisionError"),
        ("['greet']", "the plugin acme-broken returned 'greet' instead of a fusekit.CommandEntry."),
        ("5", "the plugin acme-broken returned 5 instead of a fusekit.CommandEntry."),
    ],
)
def test_broken_hook_is_reported_once_and_other_commands_run(cli, install_commands, hook_result, message):
    install_commands("acme-broken", hook_result)
    install_commands("acme", f"[{GREET_ENTRY}]")
    result = cli("greet", "Ada")
    assert (result.exit_code, result.stdout) == (0, "Hello, Ada.\n")
    assert result.stderr.count(f"warning: {message}") == 1


def test_command_name_conflict_names_both_packages(cli, install_commands):
    for package in "acme-one", "acme-two":
        install_commands(package, f"[{GREET_ENTRY}]")
    result = cli("greet", "Ada")
    assert result.exit_code == 2 and "acme-one" in result.stderr and "acme-two" in result.stderr
    assert cli("init", "--list").exit_code == 0


def test_plugin_cannot_replace_builtin_command(cli, install_commands):
    install_commands("acme", "[CommandEntry('init', 'acme_commands:greet_user')]")
    result = cli("init", "--list")
    assert "recommended" in result.stdout.split()
    assert result.stderr == 'warning: the plugin acme cannot replace the built-in command "init".\n'


def test_every_builtin_command_loads():
    commands = collect_commands()
    for name in SUMMARIES:
        command = load_command(commands[name])
        assert isinstance(command, click.Command) and command.name == name


def test_failing_hook_does_not_prevent_later_notifications(install_plugin, caplog):
    install_plugin(
        "acme", code="@hookimpl\ndef fusekit_document_filed(entry): raise SystemExit(entry['label'])"
    )
    paths = []

    class Listener:
        @fusekit.hookimpl
        def fusekit_document_filed(self, path):
            paths.append(path)

    fusekit.register_hooks(Listener())
    notify_plugins("fusekit_document_filed", path=Path("a.pdf"), directory=Path(), entry={"label": "memo"})
    assert paths == [Path("a.pdf")]
    assert caplog.messages == [
        "the hook fusekit_document_filed of the plugin acme failed: SystemExit('memo')"
    ]
