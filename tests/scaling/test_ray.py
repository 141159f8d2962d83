import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.factories import make_scans

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "predict_on_ray.py"


def test_two_ray_workers_match_predict_command(hosts, trained, cli, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    archive = make_scans(tmp_path / "archive", 12, first=100)
    (archive / "letter" / "100.txt").unlink()  # This page requires OCR.
    (archive / "invoice" / "damaged.png").write_bytes(b"\x89PNG\r\n\x1a\n and no more")
    Image.new("L", (420, 480), 255).save(archive / "report" / "blank.png")
    monkeypatch.chdir(tmp_path)
    arguments = [trained, "archive", "missing.pdf", "--min-confidence", "0.9"]
    expected = cli("predict", *arguments, "--format", "jsonl").stdout.splitlines()

    # Without this file, Ray queries cloud metadata servers, even with usage stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    on_loopback = {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, EXAMPLE, *arguments, "--workers", "2", "--out", "ray.jsonl"]
    wait = hosts[0].start_command(
        command, tmp_path, HOME=str(tmp_path), RAY_USAGE_STATS_ENABLED="0", **on_loopback
    )
    exit_code, output = wait()
    assert exit_code == 1 and "Traceback" not in output, output

    lines = Path("ray.jsonl").read_text().splitlines()
    assert lines == expected
    predictions = [json.loads(line) for line in lines]
    assert [line["path"] for line in predictions if "error" in line] == [
        "archive/invoice/damaged.png",
        "missing.pdf",
    ]
    assert any(line.get("reason") for line in predictions) and any(line.get("label") for line in predictions)
