from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusekit import Classification
from fusekit.inference.postprocessing import Postprocessor, ScoredPage
from fusekit.inference.segmentation import decoding as cuts
from fusekit.inference.segmentation.boundary_model import BoundaryModel
from fusekit.inference.segmentation.splitter import PageObservation, StackSegmenter
from fusekit.inference.segmentation.text_features import PageTextFeatures

A, B, AMBIGUOUS = [9.0, 0.0], [0.0, 9.0], [0.0, 0.0]


def make_postprocessor(*, has_boundary_model):
    task = Classification()
    task.setup({"labels": ["a", "b"], "weights": {}})
    boundaries = BoundaryModel({}, [], np.zeros(1), np.zeros(0), rate=0.5, label_noise=0.05)
    return Postprocessor(task, boundary_model=boundaries if has_boundary_model else None)


def segment_outputs(outputs, evidence=None):
    pairs = enumerate(zip(outputs, evidence or [0] * len(outputs), strict=True), 1)
    pages = [ScoredPage(number, np.array(row), "image", False, log_odds) for number, (row, log_odds) in pairs]
    return make_postprocessor(has_boundary_model=evidence is not None).segment_pages("stack", pages)


def test_forward_backward_matches_exhaustive_enumeration():
    rng, count = np.random.default_rng(0), 4
    odds, first, later = rng.uniform(0.1, 3, count), *rng.uniform(0.1, 2, (2, count, 3))
    totals = {}
    for starts in product([0, 1], repeat=count - 1):
        totals[starts] = 0
        for labels in product(range(3), repeat=count):
            weight = first[0, labels[0]]
            for index, start in enumerate(starts, 1):
                same = labels[index] == labels[index - 1]
                change = cuts.CLASS_REPEAT_PROBABILITY * same + (1 - cuts.CLASS_REPEAT_PROBABILITY) / 3
                weight *= (
                    odds[index] * change * first[index, labels[index]]
                    if start
                    else same * later[index, labels[index]]
                )
            totals[starts] += weight
    posteriors = np.array(list(totals.values())) / sum(totals.values())
    probabilities, any_cut = cuts._run_forward_backward(odds, first, later)
    assert probabilities[1:] == pytest.approx(posteriors @ np.array(list(totals)))
    assert any_cut == pytest.approx(1 - posteriors[0])


def test_class_change_resolves_an_uncertain_boundary():
    assert [part.first_page for part in segment_outputs([A, A, A], [0, 9, -1])] == [1, 2]
    assert [part.first_page for part in segment_outputs([A, A, B], [0, 9, -1])] == [1, 2, 3]


def test_uncertain_boundary_marks_only_the_adjacent_parts_unsure():
    parts = segment_outputs([A, A, A, A], [0, 9, 0.9, 9])
    assert [(part.label, part.doubtful_pages) for part in parts] == [
        ("a", []),
        (None, [3]),
        (None, [3]),
        ("a", []),
    ]
    assert parts[1].reason == "doubtful cut: before page 3"


def test_weak_evidence_cuts_a_stack_but_not_a_possible_single_document():
    assert len(segment_outputs([A, A, A], [0, 1.5, -9])) == 1
    assert len(segment_outputs([A, A, A], [0, 1.5, 9])) == 3


def test_weak_boundary_in_an_uncut_file_is_reported_as_doubtful():
    [part] = segment_outputs([A] * 6, [0, -9, -9, 1.5, -9, -9])
    assert (part.label, part.doubtful_pages) == (None, [4])
    [part] = segment_outputs([A] * 6, [0, -9, -9, -1.5, -9, -9])
    assert (part.label, part.doubtful_pages) == ("a", [])


def test_two_long_documents_are_split():
    assert len(segment_outputs([A] * 60, [-6] * 30 + [7] + [-6] * 29)) == 2


def test_ambiguous_page_between_classes_is_doubtful_without_a_boundary_model():
    assert [part.doubtful_pages for part in segment_outputs([A, AMBIGUOUS, B])] == [[2, 3], [3]]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", "blank", "separator", "coded"]), min_size=1, max_size=14))
def test_every_page_is_in_one_part_or_listed_as_separator(kinds):
    segmenter = StackSegmenter(make_postprocessor(has_boundary_model=False))
    for number, kind in enumerate(kinds, 1):
        page = ScoredPage(number, np.array(B if kind == "b" else A), "image")
        scored = None if kind in ("blank", "separator") else page
        segmenter.add_page(PageObservation(number, scored, is_boundary=kind in ("separator", "coded")))
    parts = segmenter.build_parts("stack", len(kinds), 0)
    kept = [number for part in parts for number in part.pages]
    dropped = [number for part in parts for number in part.separators]
    assert kept == sorted(kept)
    assert sorted(kept + dropped) == list(range(1, len(kinds) + 1))
    assert {kinds[number - 1] for number in dropped} <= {"separator", "blank"}
    assert all(kinds[part.first_page - 1] != "blank" for part in parts[1:])
    if {"a", "b", "coded"} & set(kinds):
        assert "separator" not in {kinds[number - 1] for number in kept}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Acme Ltd\nPage 2 of 3\nDear Sir", (2, 3)),
        ("Mr. Smith   -2-   May 5, 1990", (2, 0)),
        ("Mr. Smith\nPage Two", (2, 0)),
        ("Rechnung\nSeite 1/2", (1, 2)),
        ("as we have said on page 4 of the last report, it is so", (0, 0)),
        ("Call 555-12-3456\n12/05/2020", (0, 0)),
    ],
)
def test_page_numbers_are_parsed_and_other_numbers_ignored(text, expected):
    assert PageTextFeatures.from_text(text)[:2] == expected
