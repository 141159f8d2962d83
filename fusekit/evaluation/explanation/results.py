"""The result types of `fusekit.explain`. Their field names are the keys of `explain --json`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from PIL.Image import Image

from fusekit.core.console import format_percent


@dataclass(frozen=True)
class Evidence:
    """The effect of occluding one feature of an input.

    Attributes:
        kind: An image `region`, all occurrences of a `word`, or a table `cell`.
        input: The name of the input that contains the feature.
        weight: The decrease in the label's log-odds when it is occluded. Negative if it opposes the label.
        confidence_without: The label's probability after occlusion. `None` if untested or no input remains.
        text: The word, or the cell as `column = value`.
        boxes: Its (left, top, right, bottom) boxes, as fractions of the upright page, if known.
    """

    kind: Literal["region", "word", "cell"]
    input: str
    weight: float
    confidence_without: float | None
    text: str = ""
    boxes: tuple[tuple[float, float, float, float], ...] = ()


@dataclass(frozen=True)
class BranchShare:
    """The contribution of one branch to the label.

    Attributes:
        present: Whether the prediction used the branch.
        skipped: Whether early exit stopped before the branch's input was read.
        weight: Its Shapley value, in log-odds of the label.
        share: `weight` as a fraction of the sum of positive weights, or 0 if it is negative.
        confidence_without: The label's probability with the branch masked. `None` if it is absent or alone.
    """

    name: str
    present: bool
    skipped: bool
    weight: float
    share: float
    confidence_without: float | None

    @property
    def formatted_share(self) -> str:
        """`share` as a percentage, or else "skipped", "absent" or "against"."""
        if not self.present:
            return "skipped" if self.skipped else "absent"
        return "against" if self.weight < 0 else format_percent(self.share)


@dataclass
class Explanation:
    """The result of `fusekit.explain`. Weights are in log-odds of `label`, for the whole document.

    Attributes:
        summary: The prediction and its main cause, in one sentence.
        label: The most probable class, even if the model abstains.
        confidence: The probability of `label`, as `predict` returns it.
        reason: The abstention reason, if any.
        branches: The contribution of every branch. Empty for a blank document, as is `evidence`.
        page: The 1-based number of the page whose features were occluded.
        evidence: The features of that page's inputs, by descending weight.
        pictures: The upright images, by input name.
        texts: The texts whose words were occluded, by input name.
    """

    path: str
    label: str
    confidence: float
    probabilities: dict[str, float]
    reason: str | None
    page: int
    pages: int
    branches: list[BranchShare]
    evidence: list[Evidence] = field(default_factory=list)
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    pictures: dict[str, Image] = field(default_factory=dict, repr=False)
    texts: dict[str, str] = field(default_factory=dict, repr=False)

    def strongest(self, kind: str) -> list[Evidence]:
        """Return the evidence of `kind` ("region", "word" or "cell") with positive weight, largest first."""
        return [item for item in self.evidence if item.kind == kind and item.weight > 0]

    def table(self) -> dict[str, Any]:
        """Return the dict that `explain --json` prints: every field except `pictures` and `texts`."""
        fields = asdict(replace(self, pictures={}, texts={}))
        return {key: value for key, value in fields.items() if key not in ("pictures", "texts")}
