import json
import shutil

import pytest


@pytest.mark.parametrize(("threshold", "is_marked"), [(1.0, True), (0.3, False)])
def test_table_marks_prediction_below_threshold(cli, trained, scans, tmp_path, threshold, is_marked):
    manifest = shutil.copytree(trained, tmp_path / "run") / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"threshold": threshold}))
    line = cli("predict", tmp_path / "run", scans / "letter/0.png").stdout
    assert line.startswith("letter") and ("under the run's threshold" in line) == is_marked
