import numpy as np
import torch

import fusekit
from fusekit.core.config.layers import read_layers
from fusekit.training.pseudo_labels import PseudoLabelInputs, assign_pseudo_labels
from tests.training.test_ridge_solver import make_text_frame


def test_adapted_tfidf_preserves_similarity_between_new_texts_and_examples():
    """Otherwise new documents get higher scores than the held-out ones that confidence was fitted on."""
    examples, new = list(make_text_frame([8] * 3)["text"]), list(make_text_frame([2] * 3, seed=1)["text"])
    encoder = fusekit.create("encoders", "tfidf")
    encoder.setup(state := encoder.fit(examples))
    options = dict(read_layers(None).values["branches"]["text"]["adapter"])
    adapter = fusekit.create("adapters", options.pop("kind"), in_width=encoder.width, **options)
    prepared = [encoder.prepare(text) for text in examples + new]
    with torch.no_grad():
        encodings = encoder(encoder.collate(prepared))
        adapter.fit(encodings[:24])
        rows = adapter(encodings).numpy()
    weights = np.array([np.bincount(item["ids"], item["weights"], len(state["idf"])) for item in prepared])
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    np.testing.assert_allclose(rows[24:] @ rows[:24].T, weights[24:] @ weights[:24].T, atol=0.005)


def test_zero_shot_class_gets_pseudo_labels_among_classes_with_examples():
    rng = np.random.default_rng(0)
    classes = np.r_[np.repeat([0, 1], 10), np.repeat([0, 1, 2], 60)]
    rows = np.c_[np.eye(3)[classes] + rng.normal(0, 0.2, (200, 3)), np.ones((200, 4))].astype("f")
    prior = 1.5 * (np.eye(3)[classes] - 1 / 3) + rng.normal(0, 0.3, (200, 3))
    task = fusekit.Classification()
    task.setup(task.fit(["a", "b", "c"]))
    targets = task.linear_targets(["abc"[index] for index in classes[:20]])
    _, _, pseudo_labels = assign_pseudo_labels(
        PseudoLabelInputs(rows, targets, np.ones(20), prior), np.ones(180), np.ones(7), task
    )
    assert (pseudo_labels == 2).sum() >= 20
    assert set(classes[20:][pseudo_labels == 2]) == {2}
