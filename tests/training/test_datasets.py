import pandas as pd
import pytest

import fusekit
from fusekit.training.plan import create_plan
from tests.factories import frozen_config, make_page, make_scans

pytestmark = pytest.mark.usefixtures("warm_cache")


def group_ids_by_split(data):
    samples = create_plan(frozen_config(), data).samples
    return {
        split: {sample.record.id for sample in samples if sample.split == split}
        for split in ("train", "val", "test")
    }


def write_table(path, first, label="label"):
    rows = [
        (name, make_page(name, seed)[1]) for name in ("invoice", "letter") for seed in range(first, first + 8)
    ]
    pd.DataFrame(rows, columns=[label, "text"]).to_csv(path, index=False)
    return path


def test_directories_with_equal_names_combine_into_a_usable_run(tmp_path, cli):
    first_path, second_path = (
        make_scans(tmp_path / "a" / "scans", 6),
        make_scans(tmp_path / "b" / "scans", 6, first=6),
    )
    for path in list(second_path.glob("*/*")):
        path.rename(path.with_stem(str(int(path.stem) - 6)))
    # Wrong labels make sure that the report has mistakes to show.
    for label, wrong in (("letter", "memo"), ("invoice", "letter"), ("memo", "invoice")):
        (second_path / label).rename(second_path / wrong)
    config = tmp_path / "tiny.toml"
    config.write_text(fusekit.load_config(frozen_config()).to_toml())
    command = "train", config, "--data", first_path, "--data", second_path, "--out", tmp_path / "run"
    assert cli(*command).exit_code == 0
    ids = {row["id"] for row in fusekit.Run(tmp_path / "run").split}
    assert len(ids) == 36
    assert {"a/scans/invoice/0.png", "b/scans/invoice/0.png"} <= ids
    assert "already finished" in cli(*command, "--resume").stderr
    assert "36 records" in cli("check", config, "--data", first_path, "--data", second_path).stdout
    assert "36 records" in cli("check", tmp_path / "run" / "config.toml").stdout
    assert cli("report", tmp_path / "run", "--with-pages", "--out", tmp_path / "pages.html").exit_code == 0
    assert "data:image/" in (tmp_path / "pages.html").read_text()
    assert cli("export", tmp_path / "run", "--onnx", tmp_path / "onnx").exit_code == 0


def test_explicit_test_split_is_kept_when_combined_with_unsplit_data(tmp_path):
    make_scans(tmp_path / "a" / "train", 4)
    make_scans(tmp_path / "a" / "test", 1, first=4)
    splits = group_ids_by_split([tmp_path / "a", make_scans(tmp_path / "b", 4, first=5)])
    assert splits["test"] == {f"a/test/{label}/4.png" for label in ("invoice", "letter", "report")}
    assert len(splits["train"] | splits["val"]) == 24


def test_directory_table_and_dataframe_are_combined(tmp_path):
    frame = pd.read_csv(write_table(tmp_path / "frame.csv", 30))
    data = [make_scans(tmp_path / "scans", 4), write_table(tmp_path / "rows.csv", 10), frame]
    run = fusekit.train(frozen_config(), data=data, out=tmp_path / "run").run
    assert len(run.split) == 12 + 16 + 16
    assert not fusekit.load(run.directory).predict(tmp_path / "scans")[0].error


def test_two_paths_to_one_directory_count_once(tmp_path):
    scans = make_scans(tmp_path / "scans", 4)
    assert group_ids_by_split([scans, scans / ".." / "scans"]) == group_ids_by_split(scans)


def test_table_layout_options_apply_to_later_evaluation(tmp_path):
    first_path, second_path, later = (
        write_table(tmp_path / f"{first}.csv", first, "type") for first in (0, 10, 20)
    )
    overrides = {"data.source.label": "type", "branches.image.enabled": False}
    fusekit.train(frozen_config(), data=[first_path, second_path], out=tmp_path / "run", overrides=overrides)
    assert fusekit.load(tmp_path / "run").evaluate(later)["count"] == 16


def test_labels_differing_only_in_case_are_rejected(tmp_path):
    first_path, second_path = make_scans(tmp_path / "a", 2), make_scans(tmp_path / "b", 2, first=2)
    (second_path / "letter").rename(second_path / "Letter")
    with pytest.raises(fusekit.FusekitError, match=r'"letter" in a and "Letter" in b'):
        group_ids_by_split([first_path, second_path])


@pytest.mark.parametrize("command", ["evaluate", "report", "export"])
def test_single_dataset_commands_reject_repeated_data_option(command, cli):
    result = cli(command, "run", "--data", "a", "--data", "b")
    assert result.exit_code == 2
    assert "--data only once" in result.stderr
