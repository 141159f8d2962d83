"""Summarize an `Explanation` in one plain-English sentence for end users."""

from collections import defaultdict
from collections.abc import Mapping

from fusekit.core.console import format_percent
from fusekit.data.reader import IMAGE, TEXT, WORDS
from fusekit.evaluation.explanation.results import Explanation
from fusekit.inference.postprocessing import BLANK_PAGE_REASON

MAX_QUOTE_COUNT = 3
MAX_QUOTE_LENGTH = 60


def format_summary(explanation: Explanation, input_types: Mapping[str, str], threshold: float) -> str:
    """Describe the prediction, as a guess if below `threshold`. `input_types` is keyed by branch name."""
    if explanation.reason == BLANK_PAGE_REASON:
        return "The model gives no label, because it found only blank paper."
    prediction = f"“{explanation.label}” with {format_percent(explanation.confidence)} confidence"
    reason = explanation.reason
    if not reason and explanation.confidence < threshold:
        reason = f"under the run's threshold of {format_percent(threshold)}"
    predicate = f"is unsure ({reason}), but guesses" if reason else "says"
    return f"The model {predicate} {prediction}, {_describe_cause(explanation, input_types)}."


def _describe_cause(explanation: Explanation, input_types: Mapping[str, str]) -> str:
    """Describe the input type whose branches have the largest total attribution."""
    totals: dict[str, float] = defaultdict(float)
    for branch in explanation.branches:
        totals[TEXT if input_types[branch.name] == WORDS else input_types[branch.name]] += branch.share
    input_type = max(totals, key=totals.__getitem__)
    if not totals[input_type]:
        return "though nothing in the input speaks for it"
    if input_type == IMAGE:
        return "mainly because of how the page looks"
    if input_type == TEXT:
        return f"mainly because of {_quote_evidence(explanation, 'word') or 'its text'}"
    if input_type == "values":
        return f"mainly because of {_quote_evidence(explanation, 'cell') or 'its cells'}"
    return "mainly because of the file as a whole"


def _quote_evidence(explanation: Explanation, kind: str) -> str:
    """Return a phrase such as `the words “dear” and “yours”`, or "" if no `kind` has a positive weight."""
    texts = list(dict.fromkeys(item.text for item in explanation.strongest(kind)))[:MAX_QUOTE_COUNT]
    if not texts:
        return ""
    *leading, last = (f"“{text[:MAX_QUOTE_LENGTH]}{'…' * (len(text) > MAX_QUOTE_LENGTH)}”" for text in texts)
    return f"the {kind}s {', '.join(leading)} and {last}" if leading else f"the {kind} {last}"
