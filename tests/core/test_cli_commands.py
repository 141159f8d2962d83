"""The commands that only forward arguments and print results."""

import json

import tomli_w

from tests.factories import frozen_config


def test_check_and_prepare_report_record_and_page_counts(cli, scans, tmp_path):
    (config := tmp_path / "config.toml").write_text(tomli_w.dumps(frozen_config()))
    assert "60 records; 0 blank; 0 unreadable." in cli("check", config, "--data", scans).stdout
    assert "Prepared 60 pages." in cli("prepare", config, "--data", scans).stderr


def test_read_prints_pages_and_logs_errors(cli, scans):
    page = scans / "letter/0.png"
    assert json.loads(cli("read", page, "--format", "jsonl").stdout)["path"] == str(page)
    result = cli("read", page, "missing\n.png")
    assert result.exit_code == 1 and result.stdout.startswith(f"--- {page}, page 1")
    assert result.stderr.startswith("error: missing\\n.png: ")


def test_evaluate_and_explain_print_summaries(cli, trained, scans, tmp_path):
    assert "Left out: " in cli("evaluate", trained, "--data", scans).stdout
    result = cli("explain", trained, scans / "letter/0.png", "--out", tmp_path / "page.html")
    assert "Confidence without it" in result.stdout and f"Wrote {tmp_path / 'page.html'}." in result.stderr
