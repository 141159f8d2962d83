"""The `hf` source, using the real `datasets` library on local Parquet files."""

import io
import pickle
import sys
import tracemalloc
import zipfile

import pytest
from PIL import Image

from fusekit import FusekitError
from fusekit.builtin.sources.hf import HubSource

datasets = pytest.importorskip("datasets")


@pytest.fixture
def write_repository(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["ADVE", "Email"]))

    def write_splits(**splits):
        for split, get_rows in splits.items():
            columns = {"image": [image and {"bytes": image, "path": None} for image, _ in get_rows]}
            part = datasets.Dataset.from_dict(columns | {"label": [label for _, label in get_rows]}, features)
            (tmp_path / "repo/data").mkdir(parents=True, exist_ok=True)
            part.to_parquet(tmp_path / f"repo/data/{split}-00000-of-00001.parquet")
        return HubSource(repo=str(tmp_path / "repo"))

    return write_splits


def make_tiff(grey):
    stream = io.BytesIO()
    Image.new("L", (8, 8), grey).save(stream, "TIFF")
    return stream.getvalue()


def get_rows(dataset):
    return [
        (record.inputs["image"] and record.inputs["image"].read(), record.label, record.split)
        for record in dataset.records
    ]


def test_single_split_yields_class_names_and_no_split(write_repository):
    dataset = write_repository(train=[(make_tiff(1), 1), (None, 0), (make_tiff(2), 0)]).load()
    assert get_rows(dataset) == [
        (make_tiff(1), "Email", None),
        (None, "ADVE", None),
        (make_tiff(2), "ADVE", None),
    ]
    assert dataset.inputs == {"image": "image"}
    assert get_rows(pickle.loads(pickle.dumps(dataset))) == get_rows(dataset)


def test_standard_splits_are_preserved(write_repository):
    dataset = write_repository(
        train=[(make_tiff(1), 0)], val=[(make_tiff(2), 1)], test=[(make_tiff(3), 0)]
    ).load()
    assert set(get_rows(dataset)) == {
        (make_tiff(1), "ADVE", "train"),
        (make_tiff(2), "Email", "val"),
        (make_tiff(3), "ADVE", "test"),
    }


def test_unlabelled_split_is_skipped_with_note(write_repository):
    dataset = write_repository(train=[(make_tiff(1), 0)], test=[(make_tiff(2), -1)]).load()
    assert get_rows(dataset) == [(make_tiff(1), "ADVE", None)]
    assert dataset.notes == ['The split "test" was left out, as it has no labels.']


def test_images_are_loaded_lazily(write_repository):
    import pyarrow as pa

    source = write_repository(train=[(bytes([index]) * 500_000, 0) for index in range(40)])
    source.load()
    tracemalloc.start()
    before = pa.total_allocated_bytes()
    dataset = source.load()
    allocated_bytes = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert allocated_bytes < 2_000_000
    assert dataset.records[39].inputs["image"].read() == bytes([39]) * 500_000


def test_load_failure_raises_fusekit_error(write_repository, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(FusekitError, match="cannot be loaded"):
        HubSource(repo=str(tmp_path / "empty")).load()


def test_locate_works_without_datasets_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert HubSource.locate("hf://datasets/a/b@v1", True) == {"repo": "a/b", "revision": "v1"}
    assert HubSource.locate("a/b", True) is None
    with pytest.raises(FusekitError, match="pip install datasets"):
        HubSource(**HubSource.locate("hf://a/b", True)).load()


def test_label_lists_templates_and_exclude_match_table_source(write_repository, tmp_path):
    genres = datasets.List(datasets.ClassLabel(names=["Comedy", "Drama"]))
    features = datasets.Features(id=datasets.Value("int64"), year=datasets.Value("int64"), label=genres)
    part = datasets.Dataset.from_dict({"id": [7], "year": [1999], "label": [[0, 1]]}, features)
    part.to_parquet(tmp_path / "films/data/train-00000-of-00001.parquet")
    (tmp_path / "7.tif").write_bytes(make_tiff(1))
    source = HubSource(
        repo=str(tmp_path / "films"), columns={"image": f"{tmp_path}/{{id}}.tif"}, exclude=["year"]
    )
    dataset = source.load()
    assert (get_rows(dataset), dataset.inputs) == (
        [(make_tiff(1), "Comedy; Drama", None)],
        {"image": "image"},
    )


def test_images_in_a_zip_file_are_read(write_repository, tmp_path):
    for grey, label in enumerate(("memo", "form"), 1):
        (directory := tmp_path / "repo" / label).mkdir(parents=True)
        with zipfile.ZipFile(directory / "pages.zip", "w") as archive:
            archive.writestr(f"{label}/a.tif", make_tiff(grey))
    dataset = write_repository().load()
    assert not any(record.error for record in dataset.records)
    assert set(get_rows(dataset)) == {(make_tiff(1), "memo", None), (make_tiff(2), "form", None)}
