import pytest

import fusekit
from fusekit import FusekitError
from fusekit.builtin.sources.rvl_cdip import RvlCdipSource


@pytest.fixture
def root(tmp_path):
    for directory in ("labels", "images", "ocr/imagesa/a", "ocr/other"):
        (tmp_path / directory).mkdir(parents=True)
    lists = {
        "train": "imagesa/a/1.tif 0\r\nimagesa/a/2.tif 15\n\n",
        "val": "imagesb/3.tif 11",
        "test": "4 x.tif 5",
    }
    for split, content in lists.items():
        (tmp_path / "labels" / f"{split}.txt").write_text(content)
    return tmp_path


def load_dataset(root, **options):
    return fusekit.create("sources", "rvl_cdip", path=root, **options).load()


def test_label_lists_determine_classes_and_splits(root):
    assert [
        (record.inputs["image"].source, record.label, record.split) for record in load_dataset(root).records
    ] == [
        (root / "images/imagesa/a/1.tif", "letter", "train"),
        (root / "images/imagesa/a/2.tif", "memo", "train"),
        (root / "images/imagesb/3.tif", "invoice", "val"),
        (root / "images/4 x.tif", "scientific report", "test"),
    ]


def test_supplied_texts_are_paired_and_unmatched_files_are_counted(root):
    (root / "ocr/imagesa/a/2.txt").write_text("two")
    (root / "ocr/other/2.txt").write_text("stray")
    dataset = load_dataset(root, texts=root / "ocr")
    assert [
        record.inputs["text"].text() if "text" in record.inputs else None for record in dataset.records
    ] == [
        None,
        "two",
        None,
        None,
    ]
    assert "(3): imagesa/a/1.tif" in dataset.notes[0]
    assert "(1): other/2.txt" in dataset.notes[1]


def test_invalid_line_is_reported_with_line_number(root):
    (root / "labels/val.txt").write_text("a.tif 1\nb.tif 16\n")
    with pytest.raises(FusekitError, match=r"val\.txt, line 2"):
        load_dataset(root)


def test_locate_accepts_only_official_layout(root):
    assert RvlCdipSource.locate(str(root), True) == {"path": str(root)}
    assert RvlCdipSource.locate(str(root / "ocr"), True) is None
