import io
import subprocess
import sys
from collections import Counter

from PIL import Image

import fusekit


def load_dataset(**options):
    return fusekit.create("sources", "sample", **options).load()


def get_digests(**options):
    return [record.inputs["image"].digest for record in load_dataset(**options).records]


def test_dataset_has_ten_balanced_classes_of_distinct_greyscale_pages():
    dataset = load_dataset(per_class=2)
    assert list(Counter(record.label for record in dataset.records).values()) == [2] * 10
    assert len({*get_digests(per_class=2), *get_digests(per_class=1, seed=1)}) == 30
    for record in dataset.records:
        page = Image.open(io.BytesIO(record.inputs["image"].read()))
        assert (page.mode, page.height, list(record.inputs)) == ("L", 1000, ["image"])
    assert "generated" in dataset.notes[0]


def test_pages_are_deterministic_across_processes():
    script = (
        "import fusekit; records = fusekit.create('sources', 'sample', per_class=1).load().records;"
        "print(*[record.inputs['image'].digest for record in records])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == get_digests(
        per_class=1
    )


def test_tesseract_reads_generated_page():
    letter = next(record for record in load_dataset(per_class=1).records if record.label == "Letter")
    words = fusekit.create("ocr", "tesseract").read(Image.open(io.BytesIO(letter.inputs["image"].read())))
    assert "Dear" in [word.text for word in words]
