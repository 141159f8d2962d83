"""The built-in commands, declared through the same hook as a plugin's."""

from fusekit.core.hooks import CommandEntry, hookimpl

SUMMARIES = {
    "review": "Label and correct documents in the browser.",
    "suggest": "List the documents to label next.",
    "train": "Train a model and save it as a run.",
    "distill": "Distill a run into a smaller, faster one.",
    "evaluate": "Score a run on labelled data.",
    "predict": "Classify files, directories or a table.",
    "sort": "File an inbox into a directory per class.",
    "split": "Split scanned stacks into documents.",
    "serve": "Serve a run over HTTP.",
    "embed": "Write each document's embedding to Parquet.",
    "read": "Print the text of each page.",
    "sweep": "Train and compare variants of a config.",
    "compare": "Test whether runs differ significantly.",
    "report": "Regenerate the HTML report of a run or sweep.",
    "explain": "Attribute a prediction to branches, regions and words.",
    "export": "Export a run as ONNX or as a self-contained bundle.",
    "prepare": "Cache OCR and frozen encodings before training.",
    "check": "Validate a config and its data without training.",
    "init": "Write an example config or a plugin package.",
    "plugins": "List the installed components and their options.",
    "cache": "Show or clear the cache.",
}


@hookimpl
def fusekit_commands() -> list[CommandEntry]:
    return [CommandEntry(name, f"fusekit.cli.{name}:run_command", text) for name, text in SUMMARIES.items()]
