from datetime import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fusekit
from fusekit import ConfigError, FusekitError
from fusekit.builtin.sources.table import TableSource
from fusekit.data.sources import load_data
from fusekit.testing import check_source

CSV_TEXT = 'text,price,label\n"one, two; three",3,NA\n"café\nau lait",,None\nlabel,2.5,007\n'
ROWS = [
    ({"text": "one, two; three", "price": "3"}, "NA"),
    ({"text": "café\nau lait", "price": None}, "None"),
    ({"text": "label", "price": "2.5"}, "007"),
]


def load_dataset(directory, content, name="t.csv", **options):
    if content is not None:
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return fusekit.create("sources", "table", path=directory / name, **options).load()


def get_rows(dataset):
    return [(record.inputs, record.label) for record in dataset.records]


def replace_delimiter(delimiter):
    return CSV_TEXT.replace(",", delimiter).replace(f"one{delimiter}", "one,")


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT,
        "\ufeff" + CSV_TEXT,
        CSV_TEXT.replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        replace_delimiter(";"),
        replace_delimiter("\t"),
        "sep=;\n" + replace_delimiter(";"),
        CSV_TEXT.replace("text,price,label", " Text , PRICE,Label ,,"),
        "\n,,\n" + CSV_TEXT.replace("NA\n", "NA\n,,\n\n") + ",,\n",
        "Stock list\n\n" + CSV_TEXT,
        "Stock list,,\nPrinted,Monday,\n" + CSV_TEXT,
        CSV_TEXT.replace("NA\n", "NA\ntext,price,label\n"),
        ',text,price,label\n0,"one, two; three",3,NA\n1,"café\nau lait",,None\n2,label,2.5,007\n',
    ],
)
def test_csv_dialects_yield_identical_records(tmp_path, content):
    dataset = load_dataset(tmp_path, content)
    assert get_rows(dataset) == ROWS
    assert [record.id for record in dataset.records] == ["t.csv:1", "t.csv:2", "t.csv:3"]


def test_jsonl_and_parquet_match_csv(tmp_path):
    lines = (
        '{"text": "one, two; three", "price": 3.0, "label": "NA"}\n\n'
        '{"Text": "café\\nau lait", "label": "None"}\n{"text": "label", "price": 2.5, "label": "007"}'
    )
    assert get_rows(load_dataset(tmp_path, lines, "t.jsonl")) == ROWS
    pq.write_table(
        pa.Table.from_pylist([{**cells, "label": label} for cells, label in ROWS]), tmp_path / "t.pq"
    )
    assert get_rows(load_dataset(tmp_path, None, "t.pq")) == ROWS


def test_parquet_numbers_keep_precision(tmp_path):
    columns = {"big": [2**60 + 1, None], "small": pa.array([0.1, 3], pa.float32()), "text": ["", None]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert [cells for cells, _ in get_rows(load_dataset(tmp_path, None, "t.parquet", labelled=False))] == [
        {"big": "1152921504606846977", "small": "0.1", "text": ""},
        {"big": None, "small": "3", "text": None},
    ]


def test_single_column_is_not_split_and_allows_long_cells(tmp_path):
    cells = ["a; text; c", "word " * 40_000]
    assert [
        row["text"]
        for row, _ in get_rows(load_dataset(tmp_path, "\n".join(["text", *cells]), labelled=False))
    ] == cells


def test_cell_matching_column_name_is_not_detected_as_header(tmp_path):
    dataset = load_dataset(tmp_path, "kind,size\nimage,3\ntext,4\n", labelled=False)
    assert [row["kind"] for row, _ in get_rows(dataset)] == ["image", "text"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CSV_TEXT + "a,b,c,d\n", "line 6: 4 cells"),
        ("t.csv", CSV_TEXT + "a,b\n", "line 6: 2 cells"),
        ("t.csv", CSV_TEXT + '"open,1,a\nb,2,c\n', "line 6: unpaired quotes"),
        ("t.csv", "text,label,Text\na,b,c\n", 'line 1: two columns are called "text"'),
        ("t.csv", "text,,label\na,b,c\n", "column 2 has cells but no name"),
        ("t.csv", "text,label,split\n\na,b,train\nc,d,tset\n", 'line 4: "tset" is not a split'),
        ("t.csv", "text,label,split\na,b,train\nc,d,\n", "line 3: the split is empty"),
        ("t.csv", CSV_TEXT.encode("cp1252"), "not UTF-8.*data.source.encoding"),
        ("t.csv", CSV_TEXT.encode("utf-16"), "not UTF-8"),
        ("t.csv", "text,label\n", "no rows"),
        ("t.csv", "", "no rows"),
        ("t.csv", "text,label\na,Tax form\nb,tax\xa0form\n", 'line 3: .*"tax form" and "Tax form"'),
        ("t.csv", None, "no such file"),
        ("t.jsonl", '{"text": "a"}\n{"text": ', "line 2: not a JSON object"),
        ("t.parquet", "text", "cannot be read as Parquet"),
        ("t.xlsx", "PK", "cannot be read as a workbook"),
        ("t.ods", "PK", r"save this table as \.csv"),
    ],
)
def test_malformed_table_error_names_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(FusekitError, match=message):
        load_dataset(tmp_path, content, name)


def test_encoding_option_is_applied_and_validated(tmp_path):
    assert get_rows(load_dataset(tmp_path, CSV_TEXT.encode("cp1252"), encoding="cp1252")) == ROWS
    with pytest.raises(ConfigError, match="no encoding named"):
        load_dataset(tmp_path, CSV_TEXT, encoding="ansi!")


def test_source_passes_contract_check(tmp_path):
    (tmp_path / "t.csv").write_text(CSV_TEXT, "utf-8")
    check_source("table", tmp_path / "t.csv")


def test_locate_selects_tables_by_extension():
    assert TableSource.locate("A.CSV", True) == {"path": "A.CSV"}
    assert TableSource.locate("a.jsonl", False) == {"path": "a.jsonl", "labelled": False}
    assert TableSource.locate("a.png", False) is None


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8", "iso2022_jp_2"])
def test_configured_encoding_also_accepts_utf_8(tmp_path, encoding):
    for saved_as in (encoding, "utf-8", "utf-8-sig"):
        assert get_rows(load_dataset(tmp_path, CSV_TEXT.encode(saved_as), encoding=encoding)) == ROWS


def build_workbook(*lines):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    return book


def test_workbook_with_cover_sheet_and_title_matches_csv(tmp_path):
    typed = [[cells["text"], cells["price"] and float(cells["price"]), label] for cells, label in ROWS]
    book = build_workbook(["Stock list"], [], ["Text", "price", "label"], *typed)
    book.active["C6"], book.active["C6"].number_format = 7, "000"
    book.create_sheet("Cover", 0)["A1"] = "Text"
    book.save(tmp_path / "t.xlsx")
    dataset = load_dataset(tmp_path, None, "t.xlsx")
    assert get_rows(dataset) == ROWS
    assert "not Cover" in dataset.notes[-1]


def test_workbook_cells_are_read_as_displayed(tmp_path):
    book = build_workbook(["x", "label"], [0.07, "a"], [datetime(2024, 2, 1)], ["#DIV/0!", "b"])
    book.active["A2"].number_format = "0%"
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    dataset = load_dataset(tmp_path, None, "t.xlsx")
    assert get_rows(dataset)[:2] == [({"x": "7%"}, "a"), ({"x": "2024-02-01"}, "a")]
    assert dataset.records[2].error.startswith('t.xlsx, line 4, "x": #DIV/0!')


def test_formula_without_cached_result_is_reported(tmp_path):
    build_workbook(["x", "label"], ["=1+1", "a"]).save(tmp_path / "t.xlsx")
    with pytest.raises(FusekitError, match="cell A2: the formula has no saved result"):
        load_dataset(tmp_path, None, "t.xlsx")


def test_run_reuses_source_options_for_later_tables(tmp_path):
    table = [["id", "secret", "label"]]
    for index in range(24):
        label, words = [("café", "milk and beans"), ("thé", "leaves in water")][index % 2]
        (tmp_path / f"{index}.txt").write_text(f"{words} {index}")
        table.append([str(index), "#REF!", label])
    text = "\n".join(map(",".join, table))
    (tmp_path / "old.csv").write_text(text, "cp1252")
    (tmp_path / "new.csv").write_text(text, "utf-8")
    build_workbook(*(line[:1] for line in table)).save(tmp_path / "new.xlsx")
    source_options = {"encoding": "cp1252", "columns": {"text": "{id}.txt"}, "exclude": ["secret"]}
    overrides = {f"data.source.{name}": value for name, value in source_options.items()}
    fusekit.train(data=tmp_path / "old.csv", out=tmp_path / "run", overrides=overrides)
    run = fusekit.load(tmp_path / "run")
    for name in ("old.csv", "new.csv", "new.xlsx"):
        assert [answer.guess for answer in run.predict(tmp_path / name)] == ["café", "thé"] * 12
    assert (
        run.evaluate(tmp_path / "old.csv")["accuracy"] == run.evaluate(tmp_path / "new.csv")["accuracy"] == 1
    )
    assert load_data(tmp_path / "new.xlsx", source_options, training=False).inputs == {"text": "text"}
