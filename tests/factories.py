"""Small data sets and configs that many tests share."""

import random

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fusekit import Classification
from fusekit.core.metrics import compute_metrics

WORDS = {
    "invoice": ["amount", "total", "payment", "account", "balance", "price", "order", "tax"],
    "letter": ["dear", "sincerely", "regards", "thank", "writing", "pleased", "yours", "enclosed"],
    "report": ["results", "method", "sample", "figure", "study", "analysis", "table", "summary"],
}
COMMON_WORDS = ["the", "and", "for", "with", "this", "from", "have", "will"]
TINY_IMAGE = {"kind": "timm", "model": "test_resnet.r160_in1k", "size": 64}


def make_page(label, seed):
    """Return a small upright page whose layout and words both depend on `label`, and its text."""
    rng = random.Random(f"{label}{seed}")
    lines = [" ".join(rng.choices(WORDS[label] + COMMON_WORDS[:4], k=4)) for _ in range(4)]
    page = Image.new("L", (420, 480), 255)
    draw = ImageDraw.Draw(page)
    top = 20 + 150 * list(WORDS).index(label) + rng.randrange(12)
    draw.rectangle((20, top, 200 + rng.randrange(180), top + 14), fill=0)
    draw.multiline_text((20, top + 24), "\n".join(lines), fill=0, font=ImageFont.load_default(20))
    return page, "\n".join(lines)


def make_scans(directory, per_class=10, *, texts=True, first=0):
    """Write `per_class` pages to each class directory, with text files if `texts` is true."""
    for label in WORDS:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for seed in range(first, first + per_class):
            page, text = make_page(label, seed)
            page.save(directory / label / f"{seed}.png")
            if texts:
                (directory / label / f"{seed}.txt").write_text(text)
    return directory


def frozen_config():
    """Return a miniature of the recommended config, which trains in about a second."""
    return {
        "branches": {
            "image": {
                "input": "image",
                "frozen": True,
                "encoder": TINY_IMAGE | {"stages": 2, "bands": 3},
                "adapter": {"kind": "normalize"},
            },
            "text": {"input": "text", "frozen": True, "encoder": {"kind": "tfidf", "width": 16}},
        },
        "fusion": {"kind": "concat", "width": 8},
        "train": {"optimizer": "lbfgs", "cross_validation": 3, "ocr_sample": 0, "precision": "float32"},
    }


def side_tuning_config():
    """Return a miniature of the paper's config."""
    return {
        "branches": {
            "base": {"input": "image", "frozen": True, "encoder": dict(TINY_IMAGE)},
            "side": {"input": "image", "encoder": dict(TINY_IMAGE)},
            "text": {
                "input": "text",
                "encoder": {"kind": "kim_cnn", "filters": 8, "vectors": {"kind": "fasttext", "dim": 16}},
            },
        },
        "fusion": {"kind": "alpha_sum", "alphas": {"base": 0.2, "side": 0.3, "text": 0.5}},
        "head": {"hidden": 16},
        "train": {"epochs": 3, "batch_size": 4, "ocr_sample": 0, "precision": "float32"},
    }


def classified(targets, probabilities, labels):
    """Return the metrics and prediction rows that a run would save for `probabilities`."""
    task = Classification()
    task.setup({"labels": labels, "weights": {}})
    answers = [task.answer(np.log(np.maximum(row, 1e-30)), {}) for row in probabilities]
    rows = {
        "label": targets,
        "answer": [answer["label"] for answer in answers],
        "confidence": [answer["confidence"] for answer in answers],
        "score": task.scores(answers, targets).tolist(),
    }
    return compute_metrics(task, answers, targets), rows
