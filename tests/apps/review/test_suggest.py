import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fusekit
from fusekit.apps.review import active_learning
from tests.factories import WORDS, frozen_config, make_scans


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_lazy_greedy_selection_matches_exhaustive_greedy_search():
    rng = np.random.default_rng(0)
    points, weights, labelled = normalize_rows(rng.normal(size=(60, 5))), rng.random(60), np.arange(60) < 4
    similarity, expected = (points @ points.T).clip(0), [0, 1, 2, 3]
    for _ in range(8):
        expected.append(max(range(60), key=lambda index: similarity[[*expected, index]].max(0) @ weights))
    assert active_learning.select_representatives(points, weights, labelled, 8) == expected[4:]


def test_clusters_are_small_pure_and_sorted_by_uncertainty():
    kinds = np.repeat([0, 1, 2], [30, 6, 5])
    points = normalize_rows(np.eye(3)[kinds] + np.random.default_rng(0).normal(0, 0.05, (41, 3)))
    groups = active_learning.cluster_documents(points, np.array([[1, 0], [0, 1], [0.5, 0.5]])[kinds])
    assert sorted(np.concatenate(groups)) == list(range(41))
    assert all(len(group) <= 12 and len(set(kinds[group])) == 1 for group in groups)
    assert sorted(groups[0]) == [36, 37, 38, 39, 40]


def test_suggestions_without_a_run_cover_every_class_and_skip_duplicates_and_blanks(tmp_path):
    inbox = make_scans(tmp_path / "pile", 5)
    shutil.copy(inbox / "letter/0.png", inbox / "letter/copy.png")
    Image.new("L", (420, 480), 255).save(inbox / "blank.png")
    paths = [Path(suggestion.path) for suggestion in fusekit.suggest(inbox, count=99, config=frozen_config())]
    assert {path.parent.name for path in paths[:3]} == set(WORDS)
    assert sorted(paths) == sorted(inbox.glob("*/?.png"))


def test_suggestions_with_a_run_skip_training_samples_and_report_unreadable_files(tmp_path, cli, trained):
    inbox = make_scans(tmp_path / "pile", 3, first=18)  # The run has pages 0 to 19.
    (inbox / "bad.png").write_bytes(b"no image")
    result = cli("suggest", inbox, "--run", trained, "--count", 5, "--format", "jsonl")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert {line["path"]: line["guess"] for line in lines} == {
        str(inbox / label / "20.png"): label for label in WORDS
    }
    assert result.exit_code == 1
    assert "bad.png" in result.stderr


def test_missing_or_empty_input_is_rejected(tmp_path):
    with pytest.raises(fusekit.FusekitError, match="no such file"):
        fusekit.suggest(tmp_path / "absent")
    with pytest.raises(fusekit.FusekitError, match="holds no documents"):
        fusekit.suggest(tmp_path)
