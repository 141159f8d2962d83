"""Each component has selectable faults that its check must report. Without a fault, the check passes."""

import random

import numpy as np
import pytest

import fusekit
from fusekit import Record, Word
from fusekit.testing import check_ocr, check_source, check_vectors


class FaultySource(fusekit.Source):
    def __init__(self, *, fault: str = ""):
        self.fault = fault

    def load(self):
        invalid_records = {
            "id": Record("0", {"text": "twin"}),
            "split": Record("x", {"text": "x"}, split="dev"),
            "undeclared": Record("x", {"price": "3"}),
            "path": Record("x", {"image": "page.png"}),
            "unreadable": Record("x", {"image": fusekit.File(lambda: 1 / 0)}),
        }
        records = [Record(str(index), {"text": "a", "image": fusekit.File(b"a")}) for index in range(20)]
        records += [invalid_records[self.fault]] if self.fault in invalid_records else []
        if self.fault == "order":
            random.shuffle(records)
        return fusekit.Dataset([] if self.fault == "empty" else records, {"text": "text", "image": "image"})


class FaultyEngine(fusekit.OcrEngine):
    def __init__(self, *, fault: str = ""):
        self.fault = fault

    def read(self, page):
        if self.fault == "draws":
            page.paste("black", (0, 0, 5, 5))
        if self.fault == "grey":
            _, _ = np.asarray(page).shape
        word = Word("total", (0.1, 0.1, 0.3, 0.2), 0.9)
        words = {
            "pixels": [word._replace(box=(10, 10, 30, 20))],
            "percent": [word._replace(confidence=90)],
            "phrase": [word._replace(text="total due")],
            "order": [word._replace(line=1), word],
            "random": [word._replace(confidence=random.random())],
            "nothing": [],
        }
        return words.get(self.fault, [word])


class FaultyVectors(fusekit.Vectors):
    dim = 1

    def __init__(self, *, fault: str = ""):
        self.fault, self.known = fault, {}

    def fit(self, sentences):
        known = {word: len(word) for sentence in sentences for word in sentence}
        if self.fault == "kept":
            self.known, known = known, {}
        return known

    def setup(self, state):
        self.known |= state

    def lookup(self, words):
        lookups = {"unknown": self.known.__getitem__, "random": lambda word: random.random()}
        rows = [lookups.get(self.fault, lambda word: self.known.get(word, 0))(word) for word in words]
        rows = np.array(rows, np.float64 if self.fault == "double" else np.float32)
        return rows if self.fault == "flat" or (self.fault == "no words" and not words) else rows[:, None]


CASES = {
    (check_source, FaultySource): {
        "id": '2 records have the id "0"',
        "split": 'split "dev"',
        "undeclared": "not in `Dataset.inputs`",
        "path": "Files are fusekit.File",
        "unreadable": "reading its files",
        "order": "two listings differ",
        "empty": "no records",
    },
    (check_ocr, FaultyEngine): {
        "pixels": "fractions of the page",
        "percent": "confidence",
        "phrase": "whitespace",
        "order": "reading order",
        "random": "different words",
        "nothing": "no word",
        "draws": "modifies the page",
        "grey": "in mode RGB",
    },
    (check_vectors, FaultyVectors): {
        "kept": "saved and loaded",
        "unknown": "KeyError",
        "random": "between lookups",
        "double": "not float32",
        "flat": "shape",
        "no words": r"shape \[0\], not \[0, 1\]",
    },
}


@pytest.mark.parametrize(
    ("check", "component", "fault"), [(*pair, fault) for pair, faults in CASES.items() for fault in faults]
)
def test_check_reports_fault(check, component, fault):
    check(component)
    with pytest.raises(AssertionError, match=f"^{component.__name__}: .*{CASES[check, component][fault]}"):
        check(component, fault=fault)


def test_source_locate_must_accept_only_supported_locations():
    class UnselectiveSource(FaultySource):
        @classmethod
        def locate(cls, location, labelled):
            return {}

    with pytest.raises(AssertionError, match="`locate` rejected"):
        check_source(FaultySource, "rows.txt")
    with pytest.raises(AssertionError, match="`locate` accepts"):
        check_source(UnselectiveSource, "rows.txt")
