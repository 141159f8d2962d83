import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file

import fusekit
from fusekit.cli import fusekit as commands
from fusekit.data.ocr import OcrRunner
from fusekit.training import checkpoint
from fusekit.training.distillation import feature_matching, student_plan
from tests.factories import TINY_IMAGE, make_page, make_scans

STUDENT_OVERRIDES = {
    "branches.student.encoder.model": TINY_IMAGE["model"],
    "branches.student.encoder.size": 32,
}
TEACHER_CONFIG = {
    "branches": {
        "large": {"input": "image", "frozen": True, "encoder": TINY_IMAGE | {"stages": 2, "bands": 3}},
        "text": {"input": "text", "frozen": True, "encoder": {"kind": "tfidf", "width": 8}},
    },
    "data": {"few": 0},
    "train": {"optimizer": "auto", "ocr_sample": 0, "precision": "float32"},
}


def patch_small_limits(patch):
    patch.setattr(student_plan, "MIN_TEACHER_PARAMETERS", 1)
    patch.setattr(feature_matching, "MAX_EPOCHS", 3)
    patch.setattr(OcrRunner, "start_engine", lambda self: pytest.fail("OCR was started"))


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """Interrupt and resume a distillation on image-only data that duplicates the labelled pages."""
    root = tmp_path_factory.mktemp("distilling")
    labelled, unlabelled = (
        make_scans(root / "labelled", 6),
        make_scans(root / "unlabelled", 8, texts=False, first=50),
    )
    for page in labelled.glob("*/*.png"):
        with Image.open(page) as image:
            image.resize((380, 434)).save(unlabelled / f"{page.parent.name}-{page.stem}.jpg", quality=95)
    (unlabelled / "broken.png").write_bytes(b"no picture")
    save, epochs = checkpoint.TrainingState.save, []

    def save_and_interrupt_once(state, *arguments):
        save(state, *arguments)
        epochs.append(len(state.history))
        if epochs == [1]:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(root / "cache"))
        patch_small_limits(patch)
        patch.setattr(checkpoint.TrainingState, "save", save_and_interrupt_once)
        teacher = fusekit.train(TEACHER_CONFIG, data=labelled, out=root / "teacher").run
        test_id = next(row["id"] for row in teacher.split if row["split"] == "test")
        pages = [Image.open(labelled / test_id), make_page("invoice", 70)[0]]
        make_page("letter", 70)[0].save(unlabelled / "stack.tif", save_all=True, append_images=pages)
        arguments = [
            "distill",
            str(teacher.directory),
            "--unlabelled",
            str(unlabelled),
            "--out",
            str(root / "small"),
        ]
        arguments += [f"--set={key}={value}" for key, value in STUDENT_OVERRIDES.items()]
        results = [
            CliRunner().invoke(commands, arguments + extra_arguments, catch_exceptions=False)
            for extra_arguments in ([], [], ["--resume"])
        ]
    assert results[-1].exit_code == 0, results[-1].stderr
    student = fusekit.Run(root / "small")
    return SimpleNamespace(
        root=root, unlabelled=unlabelled, teacher=teacher, student=student, results=results, epochs=epochs
    )


@pytest.fixture
def run_distill(distilled, tmp_path, monkeypatch):
    patch_small_limits(monkeypatch)
    monkeypatch.setenv("FUSEKIT_CACHE_DIR", str(distilled.root / "cache"))
    defaults = {"unlabelled": distilled.unlabelled, "out": tmp_path / "small", "overrides": STUDENT_OVERRIDES}
    return lambda run=distilled.teacher.directory, **options: fusekit.distill(run, **defaults | options)


def load_student_weights(run):
    weights = load_file(run.directory / "weights.safetensors")
    return {name: array.tolist() for name, array in weights.items() if ".encoder.network." in name}


def test_resume_continues_from_last_epoch_and_loss_decreases(distilled):
    assert [result.exit_code for result in distilled.results] == [130, 2, 0]
    assert "Pass --resume" in distilled.results[1].stderr
    assert distilled.epochs == [1, 2, 3]
    losses = [line["loss"] for line in distilled.student.distillation["history"]]
    assert losses[-1] < losses[0] - 0.1


def test_summary_compares_runs_and_warns_about_small_transfer_set(distilled):
    rows = {line.split("  ")[0]: line.split() for line in distilled.results[-1].stdout.splitlines()}
    scores = [f"{run.metrics['test']['accuracy']:.1%}" for run in (distilled.teacher, distilled.student)]
    assert rows["Test accuracy"][-2:] == scores
    assert {"Time for a page", "Size"} <= rows.keys()
    assert "unseen unlabelled pages" in distilled.results[-1].stdout
    assert "--unlabelled is too small to help" in distilled.results[-1].stdout


def test_duplicates_of_test_documents_are_excluded(distilled):
    trained_hashes = {hashes[0] for hashes in distilled.student.distillation["learned"]}
    names = {
        path.name
        for path in distilled.unlabelled.rglob("*.*")
        if fusekit.File(path).digest[:32] in trained_hashes
    }
    test_names = {
        row["id"].replace("/", "-").replace(".png", ".jpg")
        for row in distilled.student.split
        if row["split"] == "test"
    }
    assert test_names and all((distilled.unlabelled / name).exists() for name in test_names)
    assert not names & test_names
    assert sum(name.endswith(".jpg") for name in names) == 3 * 6 - len(test_names), (
        "all non-test pages are used"
    )
    assert distilled.student.split == distilled.teacher.split


def test_test_page_inside_multi_page_file_is_excluded(distilled):
    summary, non_test_rows = (
        distilled.student.distillation,
        [row for row in distilled.student.split if row["split"] != "test"],
    )
    assert summary["pages"] + summary["unseen_pages"] == 3 * 8 + len(non_test_rows) + 2


def test_relocated_run_predicts_without_torch(distilled, tmp_path):
    shutil.copytree(distilled.student.directory, tmp_path / "moved")
    code = (
        "import json, sys, fusekit; answers = fusekit.load(sys.argv[1]).predict(sys.argv[2]);"
        "print(json.dumps([[answer.guess for answer in answers], 'torch' in sys.modules]))"
    )
    command = [sys.executable, "-c", code, tmp_path / "moved", make_scans(tmp_path / "new", 1, first=90)]
    assert json.loads(subprocess.check_output(command)) == [["invoice", "letter", "report"], False]


def test_retraining_keeps_student_weights_in_new_run(distilled, tmp_path):
    retrained = fusekit.train(distilled.student.directory / "config.toml", out=tmp_path / "again").run
    assert load_student_weights(retrained) == load_student_weights(distilled.student) != {}
    assert retrained.table["branches"]["student"]["encoder"]["weights"] == "weights.safetensors"


def test_moved_data_is_accepted_and_changed_data_rejected(distilled, run_distill, tmp_path):
    teacher = shutil.copytree(distilled.teacher.directory, tmp_path / "teacher")
    config = teacher / "config.toml"
    config.write_text(config.read_text().replace('/labelled"', '/gone"'))
    with pytest.raises(fusekit.FusekitError, match="pass their new path as --data"):
        run_distill(teacher)
    moved = shutil.copytree(distilled.root / "labelled", tmp_path / "moved")
    student = run_distill(teacher, data=moved, reuse=distilled.student.directory).run
    assert load_student_weights(student) == load_student_weights(distilled.student)
    (moved / "letter/0.png").rename(moved / "invoice/other.png")
    (moved / "letter/0.txt").rename(moved / "invoice/other.txt")
    with pytest.raises(fusekit.FusekitError, match=r"1 relabelled \(invoice/other.png\).*fusekit train"):
        run_distill(teacher, data=moved, overwrite=True)


def test_invalid_requests_are_rejected_without_output(distilled, run_distill, tmp_path, monkeypatch):
    with pytest.raises(fusekit.FusekitError, match="is too small: it has 0 training pages"):
        run_distill(unlabelled=distilled.unlabelled / "broken.png")
    with pytest.raises(fusekit.FusekitError, match="Distil its teacher run"):
        run_distill(distilled.student.directory)
    with pytest.raises(fusekit.FusekitError, match="--minutes"):
        run_distill(minutes=0)
    monkeypatch.setattr(student_plan, "MIN_TEACHER_PARAMETERS", 5_000_000)
    with pytest.raises(fusekit.FusekitError, match="nothing to distil"):
        run_distill()
    assert not list(tmp_path.iterdir())


def test_student_files_have_teacher_permissions(distilled):
    modes = [
        {file.stat().st_mode for file in run.directory.iterdir()}
        for run in (distilled.teacher, distilled.student)
    ]
    assert modes[0] == modes[1]
