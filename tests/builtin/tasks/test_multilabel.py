import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from fusekit import FusekitError, Multilabel
from fusekit.core.metrics import compute_metrics

NAMES = np.array(list("abcde"))


def fit_task(labels, **options):
    task = Multilabel(**options)
    task.setup(task.fit(labels))
    return task


def generate_data(seed, count=600):
    """Return label cells, their multi-hot matrix, and noisy outputs with a large negative bias."""
    rng = np.random.default_rng(seed)
    targets = rng.random((count, 5)) < [0.6, 0.5, 0.4, 0.2, 0.05]
    targets[~targets.any(1), 0] = True
    return (
        ["; ".join(NAMES[row]) for row in targets],
        targets,
        2 * targets + rng.normal(size=targets.shape) - 4,
    )


def test_f1_matches_sklearn_with_unseen_label():
    labels, targets, outputs = generate_data(0)
    task = fit_task(["a; b", "c; d"])
    answers = [task.answer(row[:4] + 3, {}) for row in outputs]
    predicted = np.array([np.isin(NAMES, answer["labels"]) for answer in answers])
    metrics = compute_metrics(task, answers, labels)
    for average in ("micro", "macro"):
        assert metrics[f"{average}_f1"] == pytest.approx(f1_score(targets, predicted, average=average))


def test_calibrated_threshold_is_near_optimal_on_test_data():
    (held_out, _, held_outputs), (labels, targets, outputs) = generate_data(0), generate_data(1)
    task = fit_task(held_out)

    def compute_f1(calibration):
        return task.scores([task.answer(row, calibration) for row in outputs], labels).mean()

    best = max(
        f1_score(targets, outputs > threshold, average="micro") for threshold in np.linspace(-5, -1, 20)
    )
    assert compute_f1(task.calibrate(held_outputs, held_out)) > best - 0.01 > compute_f1({}) + 0.1


def test_calibration_never_reverses_the_outputs():
    labels, _, outputs = generate_data(0)
    assert fit_task(labels).calibrate(-outputs, labels)["scale"] > 0


@pytest.mark.parametrize(
    "cell", ["b c;a", " a ; b c; a;", "['b c', 'a']", '["a","b c"]', "['a' 'b c']", "[a, b c]"]
)
def test_list_formats_parse_identically(cell):
    assert Multilabel().read([cell, "[]", "Books, used"]) == ["a; b c", None, "Books, used"]


@pytest.mark.parametrize(
    "cells", [["a, b", "a"], ["a|b", "b|c"], ["a/b", "b"], ["a; b", "b, a"], ["a; b", "A; c"]]
)
def test_ambiguous_labels_are_rejected(cells):
    with pytest.raises(FusekitError, match=r"semicolons|differ only in case"):
        Multilabel().read(cells)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, -np.log([0.8, 0.6]).sum()),
        ({"class_weights": {"a": 3, "b": 5}}, -np.log([0.8, 0.6]) @ [3, 1]),
        ({"class_weights": "balanced"}, -np.log([0.8, 0.6]) @ [2, 1]),
        ({"label_smoothing": 0.2}, -np.log([0.8, 0.6, 0.2, 0.4]) @ [0.9, 0.9, 0.1, 0.1]),
    ],
)
def test_loss_applies_class_weights_and_smoothing(options, expected):
    task = fit_task(["a; b", "b", "b"], **options)
    loss = task.loss(torch.tensor([[0.8, 0.4]]).logit(), torch.from_numpy(task.targets(["a"])))
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "cells",
    [
        ["[1, 0, 1]", "[0, 0, 1]", "[]"],
        ["[1. 0. 0.]", "[0. 1. 0.]"],
        ["1; 0", "0; 1"],
        ["(1, 0, 0)", "(0, 1, 0)"],
        ["True,False,True", "False,True,False"],
        ["101", "001"],
    ],
)
def test_multi_hot_vectors_are_rejected(cells):
    with pytest.raises(FusekitError, match="0/1 vector"):
        Multilabel().read(cells)


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["billing account", "account", "billing"], " "),
        (["credit card billing", "credit card", "billing"], " "),
        (["red small", "red large", "blue small"], " "),
        (["[3 5]", "[3]", "[5]"], " "),
        (["a+b", "a", "b"], "+"),
        (["a and b", "a", "b"], " and "),
    ],
)
def test_joined_labels_are_rejected_with_their_separator(cells, separator):
    with pytest.raises(FusekitError) as caught:
        Multilabel().read(cells)
    assert f'"{separator}" as the separator' in str(caught.value)
    assert len(set(Multilabel(literal_labels=True).read(cells))) == 3


@pytest.mark.parametrize(
    "cells",
    [
        ["0", "1", "0; 1"],
        ["science fiction", "fiction", "(other)"],
        ["a b; c", "a", "b"],
        ["tax form", "tax bill"],
    ],
)
def test_class_ids_and_multiword_labels_are_accepted(cells):
    assert Multilabel().read(cells) == cells


def test_tuple_and_set_literals_parse_as_lists():
    assert Multilabel().read(["('b', 'a')", "{'a'}", "('b',)"]) == ["a; b", "a", "b"]
