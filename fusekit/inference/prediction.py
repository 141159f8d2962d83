"""The result types of `predict` and `split`."""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any


def _make_key_property(key: str, default_factory: Callable[[], Any] | None = None) -> Any:
    """Return a read-only property for the dict entry `key`, which is required without `default_factory`."""
    return property(lambda self: self.get(key, default_factory()) if default_factory else self[key])


class Prediction(dict[str, Any]):
    """A dict with the keys that `predict --format jsonl` prints, which are also readable as attributes.

    Attributes:
        path: The input's path or record id.
        label: The predicted class, or `None` if the model abstains or the input failed.
        guess: The most probable class, even if the model abstains.
        confidence: The probability of the most probable class.
        probabilities: The probability of each class.
        labels: With the `multilabel` task, the predicted labels in descending order of probability.
        value: With the `regression` task, the predicted number.
        interval: The lower and upper bound of `value`.
        reason: Why the model abstains, or `None`.
        parts: One `Part` per document, if the file contains several.
        error: Why the input could not be read, or `None`.
    """

    path: str = _make_key_property("path")
    label: str | None = _make_key_property("label", NoneType)
    confidence: float | None = _make_key_property("confidence", NoneType)
    probabilities: dict[str, float] = _make_key_property("probabilities", dict)
    labels: list[str] | None = _make_key_property("labels", NoneType)
    value: float | None = _make_key_property("value", NoneType)
    interval: list[float] | None = _make_key_property("interval", NoneType)
    reason: str | None = _make_key_property("reason", NoneType)
    parts: "list[Part]" = _make_key_property("parts", list)
    error: str | None = _make_key_property("error", NoneType)

    @property
    def guess(self) -> str | None:
        return max(self.probabilities, key=self.probabilities.__getitem__, default=None)


class Part(Prediction):
    """A `Prediction` for a page range of a file, with the keys that `split --format jsonl` prints.

    An unreadable file yields one part that has only `path` and `error`.

    Attributes:
        first_page: The 1-based number of its first page.
        last_page: The number of its last page, which may be a blank reverse side.
        confidence: The probability that its page range is correct, and also its class if the run has classes.
        separators: The separator sheets and their blank reverse sides that precede it. The last part also
            lists those that follow it.
        doubtful_pages: The pages from `first_page` to the next part's first page at which the boundary
            decision is uncertain. If there are any, the model abstains.
    """

    first_page: int = _make_key_property("first_page")
    last_page: int = _make_key_property("last_page")
    separators: list[int] = _make_key_property("separators", list)
    doubtful_pages: list[int] = _make_key_property("doubtful_pages", list)

    @property
    def pages(self) -> range:
        """The page numbers from `first_page` to `last_page`, inclusive."""
        return range(self.first_page, self.last_page + 1)

    @property
    def page_range(self) -> str:
        """The page numbers as text, such as `page 3` or `pages 3-5`."""
        return (
            f"pages {self.first_page}-{self.last_page}" if len(self.pages) > 1 else f"page {self.first_page}"
        )


def extend_page_ranges(parts: Sequence[Part], last_page: int, first_page: int = 1) -> None:
    """Extend `parts` in place to cover `first_page` to `last_page`. A gap joins the preceding part."""
    parts[0]["first_page"] = first_page
    next_starts = [*(part.first_page for part in parts[1:]), last_page + 1]
    for part, next_start in zip(parts, next_starts, strict=True):
        part["last_page"] = next_start - 1


def strip_label_names(value: Any) -> Any:
    """Convert an answer field keyed by label, such as `probabilities`, to a list. Return others unchanged."""
    return list(value.values()) if isinstance(value, dict) else value
