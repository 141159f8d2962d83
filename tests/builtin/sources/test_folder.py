import hashlib
import json
import os
import subprocess
import sys

import pytest

import fusekit
from fusekit import FusekitError
from fusekit.builtin.sources.folder import FolderSource
from fusekit.testing import check_source


def create_files(root, *names):
    """Create the files `names` under `root`, each containing its own name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name, "utf-8")
    return root


def load_dataset(path, **options):
    return fusekit.create("sources", "folder", path=path, **options).load()


def get_labels_and_splits(dataset):
    return {record.id: (record.label, record.split) for record in dataset.records}


def get_texts(dataset):
    return {record.id: record.inputs["text"].text() for record in dataset.records if "text" in record.inputs}


def write_sort_log(root, *entries):
    lines = [
        {
            "to": to,
            "folder": to.split("/")[0],
            "label": label,
            "sha256": hashlib.sha256(to.encode()).hexdigest(),
        }
        for to, label in entries
    ]
    (root / ".fusekit-sort.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    "expected",
    [
        {
            "a b/1.PNG": ("a b", None),
            "a b/2019/deep/2.pdf": ("a b", None),
            "請求書/三.Jpeg": ("請求書", None),
        },
        {"Train/a/1.png": ("a", "train"), "valid/a/2.png": ("a", "val"), "TEST/b/3.png": ("b", "test")},
        {"x/y/training/a/1.png": ("a", "train"), "x/y/Validation/a/2.png": ("a", "val")},
        {"wrap/a/1.png": ("a", None), "wrap/b/2.png": ("b", None)},
        {"test/a/1.png": ("a", "test")},
        {"a/1.png": ("a", None), "a/old/2.png": ("a", None)},
        {"train/1.png": ("train", None), "bus/2.png": ("bus", None)},
        {"valid/2019/1.png": ("valid", None), "invalid/2020/2.png": ("invalid", None)},
        {"a/train/1.png": ("a", "train"), "a/test/2.png": ("a", "test")}
        | {"b/train/3.png": ("b", "train"), "b/test/4.png": ("b", "test")},
        {
            "a/1.png": ("a", None),
            "b/2.png": ("b", None),
            "copy/a/1.png": ("a", None),
            "copy/b/2.png": ("b", None),
        },
        {"Re\u0301sume\u0301/1.png": ("Résumé", None), "007/2.png": ("007", None)},
    ],
)
def test_layout_determines_labels_and_splits(tmp_path, expected):
    assert get_labels_and_splits(load_dataset(create_files(tmp_path, *expected))) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.png", "holdout/a/2.png"], '"train" looks like a split, but "holdout"'),
        (["a/1.png", "b/2.png", "test/a/3.png"], '"test" looks like a split'),
        (["train/Memo/1.png", "test/memo/2.png"], '"Memo" and "memo" differ only in case'),
        (["1.png", "2.png"], "1.png is in no class folder"),
        (["train/1.png", "test/2.png"], "test/2.png is in no class folder"),
        (["a/1.docx"], "no documents, only files such as a/1.docx"),
        ([], "no documents"),
    ],
)
def test_invalid_layout_error_names_cause(tmp_path, names, message):
    with pytest.raises(FusekitError, match=message):
        load_dataset(create_files(tmp_path, *names))


def test_identical_subdirectories_in_all_classes_add_note(tmp_path):
    dataset = load_dataset(create_files(tmp_path, "old/a/1.png", "old/b/2.png", "new/a/3.png", "new/b/4.png"))
    assert "new, old each hold a and b" in dataset.notes[0]


def test_system_files_are_ignored_without_note(tmp_path):
    system_files = ".DS_Store", "a/._1.png", "a/Thumbs.db", "__MACOSX/a/1.png", "a/.ipynb_checkpoints/1.png"
    dataset = load_dataset(create_files(tmp_path, "a/1.png", "b/2.png", *system_files))
    assert (list(get_labels_and_splits(dataset)), dataset.notes) == (["a/1.png", "b/2.png"], [])
    assert dataset.inputs == {"image": "image"}


def test_other_ignored_files_are_listed_in_notes(tmp_path):
    create_files(tmp_path, "a/1.png", "b/2.png", "a/README.txt", "c/x.docx", "cover.pdf", "Unsure/3.png")
    dataset = load_dataset(tmp_path)
    assert list(get_labels_and_splits(dataset)) == ["a/1.png", "b/2.png"]
    assert [note.partition(" (")[2] for note in dataset.notes] == [
        "1): cover.pdf",
        "1): Unsure/3.png",
        "1): c",
        "2): a/README.txt, c/x.docx",
    ]


def test_symlinks_are_followed_unless_cyclic(tmp_path):
    create_files(tmp_path, "data/a/1.png", "elsewhere/2.png", "outside.png")
    for link, target in {"b": "elsewhere", "a/up": "data", "a/over": ".", "a/self": "data/a/self"}.items():
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    (tmp_path / "data/a/dead.png").symlink_to(tmp_path / "gone.png")
    os.mkfifo(tmp_path / "data/a/pipe.png")
    assert list(get_labels_and_splits(load_dataset(tmp_path / "data"))) == [
        "a/1.png",
        "a/dead.png",
        "b/2.png",
    ]


def test_sidecar_texts_are_attached(tmp_path):
    dataset = load_dataset(
        create_files(tmp_path, "a/1.png", "a/1.txt", "a/2.v1.png", "a/2.v1.png.TXT", "b/3.png")
    )
    assert get_texts(dataset) == {"a/1.png": "a/1.txt", "a/2.v1.png": "a/2.v1.png.TXT"}
    assert dataset.inputs == {"image": "image", "text": "text"}


def test_ambiguous_sidecar_fails_both_documents(tmp_path):
    create_files(tmp_path, "a/scan.pdf", "a/scan.PNG", "a/scan.txt", "b/x.pdf", "b/x.png")
    errors = [record.error for record in load_dataset(tmp_path).records]
    assert [bool(error) for error in errors] == [True, True, False, False]
    assert "scan.pdf.txt" in errors[1]
    assert load_dataset(tmp_path / "a/scan.pdf", labelled=False).records[0].error == errors[1]


def test_text_directory_yields_text_records(tmp_path):
    dataset = load_dataset(create_files(tmp_path, "a/1.txt", "b/2.txt", "README.txt", "paper.pdf"))
    assert get_texts(dataset) == {"a/1.txt": "a/1.txt", "b/2.txt": "b/2.txt"}
    assert dataset.inputs == {"text": "text"}


def test_single_document_is_ignored_in_text_dataset(tmp_path):
    create_files(tmp_path, "a/1.txt", "a/stray.pdf", "b/2.txt")
    dataset = load_dataset(tmp_path)
    assert (
        list(get_labels_and_splits(dataset)) == ["a/1.txt", "b/2.txt"] and "a/stray.pdf" in dataset.notes[0]
    )
    assert len(load_dataset(tmp_path, labelled=False).records) == 3


def test_text_subdirectories_are_ignored_in_scan_dataset(tmp_path):
    dataset = load_dataset(create_files(tmp_path, "a/1.png", "a/ocr/1.txt", "b/2.png", "b/ocr/2.txt"))
    assert list(get_labels_and_splits(dataset)) == ["a/1.png", "b/2.png"]


def test_texts_directory_is_paired_by_path_and_unmatched_files_are_counted(tmp_path):
    create_files(
        tmp_path,
        "scans/a/1.png",
        "scans/b/1.png",
        "scans/b/2.png",
        "ocr/a/1.txt",
        "ocr/b/1.txt",
        "ocr/c/9.txt",
    )
    dataset = load_dataset(tmp_path / "scans", texts=tmp_path / "ocr")
    assert get_texts(dataset) == {"a/1.png": "ocr/a/1.txt", "b/1.png": "ocr/b/1.txt"}
    assert [note.partition(" (")[2] for note in dataset.notes] == ["1): b/2.png", "1): c/9.txt"]
    with pytest.raises(FusekitError, match=r"would need a/1\.txt"):
        load_dataset(tmp_path / "scans", texts=tmp_path)


def test_unlabelled_directory_is_listed_recursively(tmp_path):
    dataset = load_dataset(create_files(tmp_path, "b.png", "a.pdf", "unsure/c.png", "d.docx"), labelled=False)
    assert get_labels_and_splits(dataset) == {
        str(tmp_path / name): (None, None) for name in ("a.pdf", "b.png", "unsure/c.png")
    }
    assert "d.docx" in dataset.notes[0]


def test_single_file_loads_without_scanning_directory(tmp_path, monkeypatch):
    long_name = "x" * 251 + ".png"
    create_files(tmp_path, "a.png", "a.txt", "odd", long_name)
    monkeypatch.delattr(os, "scandir")
    records = [
        load_dataset(tmp_path / name, labelled=False).records[0]
        for name in ("a.png", "a.txt", "odd", long_name, "no")
    ]
    assert [list(record.inputs) for record in records] == [
        ["image", "text"],
        ["text"],
        ["image"],
        ["image"],
        [],
    ]
    assert [record.error for record in records] == [None, None, None, None, "no such file or folder."]


def test_model_labelled_files_are_train_only(tmp_path):
    output_directory = create_files(
        tmp_path / "train", "a_b/kept.png", "a_b/old.png", "a_b/wrong.png", "unsure/u.png", "c/added.png"
    )
    predictions = [(f"a_b/{name}.png", "a/b") for name in ("kept", "old", "wrong")]
    write_sort_log(output_directory, *predictions, ("unsure/u.png", None))
    for old, new in {"a_b/old": "a_b/new", "a_b/wrong": "c/wrong", "unsure/u": "a_b/u"}.items():
        (output_directory / f"{old}.png").rename(output_directory / f"{new}.png")
    for root in (output_directory, tmp_path):
        assert {
            record.id.removeprefix("train/"): (record.label, record.train_only)
            for record in load_dataset(root).records
        } == {
            "a_b/kept.png": ("a/b", True),
            "a_b/new.png": ("a/b", True),
            "a_b/u.png": ("a/b", False),
            "c/added.png": ("c", False),
            "c/wrong.png": ("c", False),
        }


def test_sort_output_classes_may_have_split_names(tmp_path):
    write_sort_log(
        create_files(tmp_path, "train/1.png", "test/2.png"), ("train/1.png", "train"), ("test/2.png", "test")
    )
    assert get_labels_and_splits(load_dataset(tmp_path)) == {
        "train/1.png": ("train", None),
        "test/2.png": ("test", None),
    }


def test_source_passes_contract_check(tmp_path):
    check_source("folder", create_files(tmp_path, "a/1.png", "a/1.txt", "b/2.png"))


def test_locate_accepts_only_directories_as_labelled_data(tmp_path):
    assert FolderSource.locate(str(tmp_path), True) == {"path": str(tmp_path)}
    assert FolderSource.locate(str(tmp_path / "missing"), True) is None


def test_locate_imports_no_heavy_modules():
    script = """
import sys
from fusekit.core.registry import get_plugin_registry
for registration in get_plugin_registry().list_registrations("sources"):
    if registration.package == "fusekit" and not registration.missing_modules:
        registration.load_class().locate("hf://a/b", True)
print(*{"datasets", "numpy", "pandas", "PIL", "pyarrow", "torch"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
