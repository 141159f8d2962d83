import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fusekit import FusekitError, TextFile, read_frame


@pytest.fixture
def read_table(tmp_path):
    (tmp_path / "files").mkdir()
    for name in ("a.JPG", "b.pdf", "a.wav", "a.txt"):
        (tmp_path / "files" / name).write_text(name)
    return lambda data, **options: read_frame(pd.DataFrame(data), name="t", base=tmp_path, **options)


def get_cells(dataset, name):
    return [record.inputs[name] for record in dataset.records]


def test_metadata_columns_are_not_inputs(read_table):
    dataset = read_table(
        {" ID": [7, 8], "Label ": [1.0, None], "SPLIT": ["Valid", "train"], "group": ["g", ""], "n": [1, 5]}
    )
    assert (dataset.inputs, dataset.is_table) == ({"n": "value"}, True)
    assert [(record.id, record.label, record.split, record.group) for record in dataset.records] == [
        ("7", "1", "val", "g"),
        ("8", None, "train", None),
    ]


def test_input_kinds_are_inferred(read_table):
    dataset = read_table(
        {
            "photo": ["files/a.JPG", "files\\b.pdf", None, "files/a.JPG"],
            "sound": ["files/a.wav"] * 4,
            "notes": ["files/a.txt"] * 4,
            "title": ["red cotton shirt", "oak table", "steel wall clock", "tea cup"],
            "名前": ["これは日本語で書かれた短い説明" + end for end in "一二三四"],
            "aisle": ["Home and garden"] * 4,
            "price": ["1 200,50", "3", None, "$4"],
            "text": ["1", "2", "3", "4"],
        }
    )
    assert dataset.inputs == {
        **{"image": "image", "sound": "file", "aisle": "value", "price": "value"},
        **dict.fromkeys(["notes", "title", "名前", "text"], "text"),
    }
    assert [file and file.read() for file in get_cells(dataset, "image")] == [
        b"a.JPG",
        b"b.pdf",
        None,
        b"a.JPG",
    ]
    assert isinstance(get_cells(dataset, "notes")[0], TextFile)
    assert [record.id for record in dataset.records] == [
        "files/a.JPG (t:1)",
        "files\\b.pdf",
        "t:3",
        "files/a.JPG (t:4)",
    ]


def test_prediction_row_allows_absent_image(read_table):
    [record] = read_table({"photo": [None], "text": ["a"]}, labelled=False).records
    assert (record.id, record.inputs) == ("t:1", {"photo": None, "image": None, "text": "a"})


def test_missing_file_sets_error_on_its_record_only(read_table):
    dataset = read_table({"front": ["files/a.JPG", "files/gone.png", None]}, lines=[2, 5, 6])
    assert [bool(record.error) for record in dataset.records] == [False, True, False]
    assert dataset.records[1].error.startswith('t, line 5, "front": no file')
    assert read_table({"photo": ["gone.png"], "text": ["a"]}, labelled=False).records[0].error


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("link", [f"https://example.com/{index}.jpg" for index in range(12)]),
        ("source", [f"memo/scan {index}.tif" for index in range(12)]),
        ("origin", [f"C:\\mail\\{index}" for index in range(12)]),
        ("n", range(12, 0, -1)),
        ("n", range(500, 3500)),
        ("customer_id", [1, 2] * 6),
        ("userid", [f"{index * index}.0" for index in range(12)]),
        ("Invoice No.", range(100, 1300, 100)),
        ("code", [f"AB-{index * index}" for index in range(12)]),
        ("barcode", [40_000_000 + 97 * index for index in range(12)]),
    ],
)
def test_path_and_id_columns_are_excluded_only_from_training(read_table, name, values):
    data = {name: values, "text": "words", "label": "a"}
    dataset = read_table(data)
    assert list(dataset.inputs) == ["text"]
    assert f'"{name.lower()}" was left out' in dataset.notes[0]
    assert name.lower() in read_table(data, labelled=False).inputs


def test_unique_numeric_columns_are_not_ids(read_table):
    data = {
        "age": range(30, 42),
        "paid": range(5, 1200, 100),
        "weight": np.linspace(0.5, 9, 12),
        "rooms": [1, 2] * 6,
        "uric_acid": np.linspace(3.1, 7.9, 12),
        "lipid": range(150, 270, 10),
        "lab_ref": np.linspace(0.25, 3, 12),
        "euros": [f"{index}.37 EUR" for index in range(12)],
        "rupees": [f"Rs. {index * 7}" for index in range(12)],
        "tight": [f"{index}.5EUR" for index in range(12)],
        "sparse": [f"CHF 1 {index}00" for index in range(5)] + ["N/A"] * 7,
    }
    assert read_table(data).inputs == dict.fromkeys(data, "value")


def test_column_mapping_restricts_inputs(read_table):
    data = {"Body": ["x"], "shop_id": [3], "other": [1], "Kind": ["k"], "who": ["w"]}
    [record] = read_table(
        data, columns={"text": "body", "shop": "shop_id", "group": "who"}, label="kind"
    ).records
    assert (record.inputs, record.label, record.group) == ({"text": "x", "shop": "3"}, "k", "w")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"body": ["x"]}, {"columns": {"text": "bdy"}}, 'no column "bdy". Did you mean "body"'),
        ({"body": ["x"]}, {"label": "kind"}, 'no column "kind"'),
        ({"label": ["x"]}, {"columns": {"text": "label"}}, "never an input"),
        ({"text": ["x"], "Text": ["y"]}, {}, "two columns"),
        ({"text": ["x"], "label": [{"a": "b"}]}, {}, "one text or number"),
        ({"text": ["x"], "notes": ["y"]}, {"exclude": ["note"]}, 'no column "note" to exclude.*"notes"'),
        ({"text": ["x"], "label": ["y"]}, {"exclude": ["label"]}, "both used and excluded"),
        ({"id": ["x"]}, {"columns": {"image": "{key}.jpg"}}, 'no column "key" for {key}.jpg'),
        ({"id": ["../x"]}, {"columns": {"image": "files/{id}.jpg"}}, 'row 1, "id": ../x leads out'),
        ({"text": ["x", "y"], "label": ["a", "#REF!"]}, {}, 'row 2, "label": #REF! is a spreadsheet error'),
        ({"tags": [["a"]], "label": ["a"]}, {}, "no column to use.*lists"),
    ],
)
def test_error_names_invalid_column(read_table, data, options, message):
    with pytest.raises(FusekitError, match=message):
        read_table(data, **options)


def test_numbers_are_formatted_as_in_csv(read_table):
    dataset = read_table(
        {"x": [3.0, 0.1, np.nan], "n": pd.array([1, None, 2], "Int64"), "text": ["NA", "", None]}
    )
    assert [get_cells(dataset, name) for name in dataset.inputs] == [
        ["3", "0.1", None],
        ["1", None, "2"],
        ["NA", "", None],
    ]


def test_image_cells_accept_paths_bytes_and_structs(read_table, tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "page.png")
    column = [
        page := (tmp_path / "page.png").read_bytes(),
        tmp_path / "files/b.pdf",
        {"bytes": b"x", "path": "y"},
        {"bytes": None, "path": "files/a.JPG"},
    ]
    assert [file.read() for file in get_cells(read_table({"page": column}), "image")] == [
        page,
        b"b.pdf",
        b"x",
        b"a.JPG",
    ]
    assert read_table({"sound": [b"RIFF"]}).inputs == {"sound": "file"}


@pytest.mark.parametrize("mode", ["1", "L", "RGBA", "I;16", "CMYK", "F"])
def test_pil_images_keep_their_pixels_and_dpi(read_table, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (5, 7), np.uint8)).convert(mode)
    image.info["dpi"] = 204, 98
    copy = Image.open(io.BytesIO(get_cells(read_table({"page": [image]}), "image")[0].read()))
    assert (copy.mode, copy.tobytes()) == (mode, image.tobytes())
    assert copy.info["dpi"] == pytest.approx((204, 98), abs=0.1)


def test_pil_images_keep_their_orientation(read_table):
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(stream, "JPEG", exif=exif)
    [file] = get_cells(read_table({"image": [Image.open(stream)]}), "image")
    assert Image.open(io.BytesIO(file.read())).getexif()[0x0112] == 6


@pytest.mark.parametrize(
    ("raw_labels", "labels"),
    [
        (["1.0", "1", "2.00", "2.0", "#N/A"], ["1", "1", "2.0", "2.0", None]),
        (["1.1", "1.10", "007", "7", "7.000"], ["1.1", "1.10", "007", "7", "7.000"]),
        ([["b", " a"], np.array([1.0, 2.0]), {"d", "c"}, [], "e"], ["b; a", "1; 2", "c; d", None, "e"]),
    ],
)
def test_labels_are_normalized(read_table, raw_labels, labels):
    assert [record.label for record in read_table({"text": "x", "label": raw_labels}).records] == labels


def test_unused_label_column_is_input_only_if_mapped(read_table):
    data = {"text": ["x"], "price": [9.5], "label": ["toys"]}
    [record] = read_table(data, label="price").records
    assert (record.inputs, record.label) == ({"text": "x"}, "9.5")
    assert read_table(data, label="price", columns={"aisle": "label"}).records[0].inputs == {"aisle": "toys"}


@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?", "#WERT!", "Err:502", "########"])
def test_formula_error_fails_row_unless_column_is_excluded(read_table, error):
    dataset = read_table(
        {"ratio": ["1.5", error], "user_id": [error, "7"], "tag": ["#YOLO!", "#1"]}, lines=[2, 4]
    )
    assert [record.error for record in dataset.records] == [
        None,
        f't, line 4, "ratio": {error} is a spreadsheet error. Correct or empty the cell.',
    ]


@pytest.mark.parametrize("labelled", [True, False])
def test_path_template_adds_input(read_table, labelled):
    data = {"Name": ["a", None, "gone"], "size": [1, 5, 5], "secret": [1, 2, 2]}
    columns = {"image": "files/{Name}.JPG", "notes": "files/{name}.txt"}
    dataset = read_table(data, columns=columns, exclude=["Secret"], labelled=labelled)
    assert dataset.inputs == {"image": "image", "notes": "text", "size": "value"}
    present, absent, missing = dataset.records
    assert (present.id, present.inputs["image"].read(), present.error) == ("files/a.JPG", b"a.JPG", None)
    assert (absent.inputs["image"], absent.error) == (None, None)
    assert "gone.JPG" in missing.error


@pytest.mark.parametrize("row", [{"image": ["files/a.JPG"]}, {"id": ["new"], "image": [b"a.JPG"]}])
def test_prediction_row_may_replace_template_and_omit_excluded_columns(read_table, row):
    [record] = read_table(row, columns={"image": "files/{id}.JPG"}, exclude=["notes"], labelled=False).records
    assert (record.inputs["image"].read(), record.error) == (b"a.JPG", None)


def test_excluded_metadata_columns_are_ignored(read_table):
    [record] = read_table({"text": ["x"], "id": ["Ann"], "split": ["50/50"]}, exclude=["id", "split"]).records
    assert (record.id, record.split) == ("t:1", None)
