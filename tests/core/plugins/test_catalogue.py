import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from click.testing import CliRunner
from pydantic import Field, SecretStr

import fusekit
from fusekit.cli.plugins import run_command
from fusekit.core.catalogue import describe_component, list_components, render_markdown, render_reference


class Cloud(fusekit.OcrEngine):
    """Run OCR in the cloud.

    Args:
        directory: The model directory,
            as in: here | there.
        mode: The accuracy mode.
        key (str): The API key.

    Requests are billed.
    """

    def __init__(
        self,
        *,
        directory: Path,
        key: SecretStr,
        mode: Literal["fast", "best"] = "fast",
        sizes: list[Annotated[int, Field(gt=0, le=9)]] | None = None,
        vectors: fusekit.Vectors = fusekit.default("fasttext", dim=8),
    ): ...

    def read(self, page): ...


@pytest.fixture(autouse=True)
def register_cloud_engine(reset_plugin_registry, monkeypatch):
    monkeypatch.setenv("FUSEKIT_CLOUD_KEY", "sesame")
    fusekit.register("ocr", "cloud", Cloud)


def test_signature_and_docstring_render_as_markdown():
    assert render_markdown(*describe_component("cloud")).splitlines() == [
        "### cloud",
        "",
        "Run OCR in the cloud.",
        "",
        "Requests are billed.",
        "",
        "| Option | Type | Default | Meaning |",
        "|---|---|---|---|",
        "| `directory` | path | required | The model directory, as in: here &#124; there. |",
        '| `mode` | "fast" or "best" | `"fast"` | The accuracy mode. |',
        "| `sizes` | list of integer > 0 and <= 9 | unset |  |",
        '| `vectors` | table naming a word vector model | `{ kind = "fasttext", dim = 8 }` |  |',
        "| `key` | secret | from `FUSEKIT_CLOUD_KEY`, required | The API key. |",
    ]


def test_command_shows_secret_variable_but_not_its_value():
    text, as_json = (CliRunner().invoke(run_command, ["cloud", *flag]).stdout for flag in ([], ["--json"]))
    assert 'mode: "fast" or "best" ("fast")\n      The accuracy mode.' in text
    assert "FUSEKIT_CLOUD_KEY" in text and "sesame" not in text + as_json
    schema = json.loads(as_json)[0]["schema"]
    assert schema["required"] == ["directory"] and "key" not in schema["properties"]
    assert schema["properties"]["mode"]["description"] == "The accuracy mode."


def test_overview_shows_install_commands_and_name_conflicts(install_plugin):
    install_plugin(
        "acme", "Entry('ocr', 'far', 'acme:Far', ('acme_engine',)), Entry('fusions', 'concat', 'acme:C')"
    )
    lines = [" ".join(line.split()) for line in CliRunner().invoke(run_command).stdout.splitlines()]
    assert "far acme (needs: pip install acme_engine)" in lines
    assert "concat acme (duplicate name: uninstall one package)" in lines
    assert "gated fusekit" in lines


def test_unknown_name_error_suggests_closest_match():
    with pytest.raises(fusekit.ConfigError, match='Did you mean "alpha_sum"'):
        describe_component("alphasum")


def test_reference_documents_every_builtin_and_option():
    page = render_reference()
    built_in = [
        component["name"]
        for components in list_components().values()
        for component in components
        if component["package"] == "fusekit"
    ]
    assert [line[4:] for line in page.splitlines() if line.startswith("### ")] == built_in
    assert [line for line in page.splitlines() if line.endswith("|  |")] == []
