from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fusekit import Classification
from fusekit.data.reader import PAGE_IMAGE
from fusekit.inference.cascade import Cascade
from fusekit.inference.postprocessing import Postprocessor
from fusekit.training.distillation.augmentation import TRAINING_AUGMENTATIONS
from fusekit.training.distillation.comparison import list_metric_warnings
from fusekit.training.distillation.early_exit import restrict_early_exit
from tests.factories import make_page

BACKGROUND_LEVEL = 240


def make_predictor(name, compute_logit, thresholds):
    """Create a stub letter/email predictor whose logit is `compute_logit` of the top-left pixel."""
    task = Classification()
    task.setup({"labels": ["email", "letter"], "weights": {}})
    branch = SimpleNamespace(
        name=name,
        input_spec=PAGE_IMAGE,
        prepare=lambda page: [page.getpixel((0, 0))],
        encode_inputs=np.array,
    )

    def score_encodings(encodings):
        return SimpleNamespace(outputs=np.array([[0, compute_logit(pixel)] for [pixel] in encodings[name]]))

    model = SimpleNamespace(branches={name: branch}, score_encodings=score_encodings)
    return SimpleNamespace(
        model=model, postprocessor=Postprocessor(task), cascade=Cascade([[name]], thresholds)
    )


def make_restricted_cascade(compute_logit, page_count=100, fitted_threshold=0.8):
    """Return the student's cascade after validation on grey pages that the teacher labels as letters."""
    features = SimpleNamespace(
        get_rows=lambda split: np.arange(page_count),
        get_encodings=lambda name, rows: np.full((page_count, 1), BACKGROUND_LEVEL),
        load_input=lambda branch, row: Image.new("L", (16, 16), BACKGROUND_LEVEL),
    )
    student = make_predictor(
        "student", compute_logit, {"student": fitted_threshold, "opening + student": 0.6}
    )
    restrict_early_exit(make_predictor("large", lambda pixel: 9, {}), student, features, 0.005)
    return student.cascade


def should_exit(cascade, label, confidence, branch_subset="student"):
    answer = {"label": label, "confidence": confidence}
    return cascade.should_exit(
        SimpleNamespace(branch_subset=branch_subset, answer=answer, page_answers=[answer])
    )


def test_class_safe_under_all_augmentations_exits_above_threshold():
    cascade = make_restricted_cascade(lambda pixel: 3)
    assert should_exit(cascade, "letter", 0.81)
    assert not should_exit(cascade, "letter", 0.79)
    assert not should_exit(cascade, "email", 1.0), "no validation page was predicted as email"


def test_class_with_false_positives_on_cleaned_pages_never_exits():
    cascade = make_restricted_cascade(lambda pixel: -2 if pixel == 255 else 3)
    assert not should_exit(cascade, "email", 1.0)
    assert should_exit(cascade, "letter", 0.81)
    assert [should_exit(cascade, "email", value, "opening + student") for value in (0.79, 0.81)] == [
        False,
        True,
    ]
    assert [should_exit(cascade, "letter", value, "opening + student") for value in (0.59, 0.61)] == [
        False,
        True,
    ]


def test_threshold_is_never_lowered_and_requires_min_page_count():
    assert not should_exit(make_restricted_cascade(lambda pixel: 9, fitted_threshold=0.99), "letter", 0.98)
    assert not should_exit(make_restricted_cascade(lambda pixel: 3, page_count=99), "letter", 1.0)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("augment", TRAINING_AUGMENTATIONS.values())
def test_augmentation_changes_pixels_and_preserves_layout(augment, mode):
    page = make_page("letter", 0)[0].convert(mode)
    original = np.array(page)
    augmented = augment(page, np.random.default_rng(0))
    assert (augmented.size, augmented.mode) == (page.size, mode)
    assert (np.array(page) == original).all() and (np.array(augmented) != original).any()
    assert np.corrcoef(original.ravel(), np.ravel(augmented))[0, 1] > 0.8


@pytest.mark.parametrize(
    ("extra_errors", "expected"), [(1, []), (4, ["may be worse"]), (12, ["is clearly worse"])]
)
def test_metric_warning_depends_on_significance_and_size(extra_errors, expected):
    def make_run(error_count):
        names = list(map(str, range(100)))
        rows = {"identity": names, "group": names, "score": [index >= error_count for index in range(100)]}
        manifest = SimpleNamespace(metric=Classification.metric)
        return SimpleNamespace(directory="teacher", manifest=manifest, predictions={"test": rows})

    warnings = list_metric_warnings(make_run(5), make_run(5 + extra_errors), "test")
    assert [value.removeprefix("The small run ").split(":")[0] for value in warnings] == expected
