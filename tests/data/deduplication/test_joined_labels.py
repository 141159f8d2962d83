import random

import fusekit
from tests.factories import WORDS

CONFIG = {
    "task": {"kind": "multilabel"},
    "branches": {"text": {"input": "text", "frozen": True, "encoder": {"kind": "tfidf", "width": 8}}},
    "fusion": {"kind": "concat"},
    "train": {"optimizer": "auto"},
}


def write_texts(directory, seed):
    """Write four texts per class under `directory`, and four that belong to both classes."""
    rng = random.Random(seed)
    for index, labels in enumerate([["invoice"], ["letter"], ["invoice", "letter"]] * 4):
        text = " ".join(word for label in labels for word in rng.choices(WORDS[label], k=12))
        for label in labels:
            (directory / label).mkdir(parents=True, exist_ok=True)
            (directory / label / f"{index}.txt").write_text(text)
    return directory


def test_file_in_two_class_directories_has_both_labels(tmp_path):
    examples = write_texts(tmp_path / "examples", 0)
    classifier = fusekit.train(CONFIG, data=examples, out=tmp_path / "run")
    trained_labels = [row["label"] for row in classifier.run.split]
    assert sorted(trained_labels) == sorted(["invoice", "letter", "invoice; letter"] * 4)
    for data in (examples, write_texts(tmp_path / "new", 1)):
        scores = classifier.evaluate(data)
        assert (scores["count"], scores["per_class"]["letter"]["count"]) == (12, 8)
