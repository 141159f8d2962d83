"""Concatenation of several sources."""

from typing import Any

from fusekit import Dataset, Source, combine_datasets, create


class CombinedSource(Source):
    """Concatenates the records of several sources. A run saves this source for `--data A --data B`.

    Args:
        parts: The config table of each source, such as `{ kind = "folder", path = "/data/scans" }`.
    """

    def __init__(self, *, parts: list[dict[str, Any]]) -> None:
        if not parts or not all("kind" in part for part in parts):
            raise ValueError("`parts` must list one or more sources, each with a `kind`.")
        self.paths = [part.get("path") for part in parts]
        self.sources: list[Source] = [
            create("sources", part["kind"], **{name: part[name] for name in part if name != "kind"})
            for part in parts
        ]

    def check(self) -> None:
        for source in self.sources:
            source.check()

    def load(self) -> Dataset:
        return combine_datasets([source.load() for source in self.sources], self.paths)
