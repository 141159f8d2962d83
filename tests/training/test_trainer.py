import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import fusekit
from fusekit.builtin.encoders.timm import Timm
from fusekit.builtin.ocr.tesseract import Tesseract
from fusekit.core.config.schema import TrainSection
from fusekit.data.documents import Document
from fusekit.training.distributed import isolate_accelerate_state
from fusekit.training.loop import compute_learning_rate
from tests.factories import TINY_IMAGE, frozen_config, make_page, make_scans, side_tuning_config


def have_equal_weights(first, second):
    first, second = (load_file(directory / "weights.safetensors") for directory in (first, second))
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def fail_on_call(monkeypatch, target, name):
    monkeypatch.setattr(target, name, lambda *arguments: pytest.fail(f"{target.__name__}.{name} ran"))


@pytest.fixture
def small_dataset(tmp_path):
    return make_scans(tmp_path / "few", 6)


def test_learning_rate_schedule_matches_the_paper():
    rates = [compute_learning_rate(TrainSection(lr=0.01), step, 100) for step in (0, 36, 75, 99)]
    assert rates == pytest.approx([0.01, 0.008, 0.005, 0.001])


@pytest.mark.parametrize(
    "optimizer", [{"train.optimizer": "sgd"}, {"train.optimizer": "adamw", "train.lr": 0.003}]
)
def test_side_tuning_learns_and_leaves_the_base_bit_identical(scans, tmp_path, optimizer):
    overrides = optimizer | {"train.epochs": 6}
    classifier = fusekit.train(side_tuning_config(), data=scans, out=tmp_path / "run", overrides=overrides)
    pretrained = Timm(model=TINY_IMAGE["model"])
    pretrained.setup(pretrained.fit([]))
    pretrained.load_pretrained()
    base, side = (
        fusekit.load(tmp_path / "run", engine="torch").predictor.model.branches[name].encoder.state_dict()
        for name in ("base", "side")
    )
    assert all(value.equal(base[name]) for name, value in pretrained.state_dict().items())
    assert not any(value.equal(side[name]) for name, value in pretrained.state_dict().items())
    assert classifier.metrics["test"]["accuracy"] > 0.8


@pytest.mark.parametrize("clip_norm", [0, 0.01])
def test_gradient_clipping_limits_step_length(scans, tmp_path, clip_norm):
    def train_and_get_weights(lr):
        step = {"optimizer": "sgd", "epochs": 1, "batch_size": 99, "lr": lr, "clip_norm": clip_norm}
        overrides = {f"train.{key}": value for key, value in step.items()}
        trained = fusekit.train(frozen_config(), data=scans, out=tmp_path / str(lr), overrides=overrides)
        return torch.nn.utils.parameters_to_vector(
            trained.predictor.model.get_trainable_parameters()
        ).detach()

    length = float((train_and_get_weights(2) - train_and_get_weights(1)).norm())
    assert length == pytest.approx(clip_norm, rel=0.01) if clip_norm else length > 0.1


@pytest.mark.parametrize("kept", ["base", "side", "text"])
def test_branch_with_zero_alpha_is_neither_run_nor_read(tmp_path, monkeypatch, kept):
    data = make_scans(tmp_path / "data", 4, texts=kept == "text")
    fail_on_call(monkeypatch, *((Timm, "setup") if kept == "text" else (Tesseract, "read")))
    if kept == "text":
        fail_on_call(monkeypatch, Document, "render_view")
    alphas = {name: float(name == kept) for name in ("base", "side", "text")}
    overrides = {"fusion.alphas": alphas, "train.epochs": 1, "head.hidden": 0}
    model = fusekit.train(
        side_tuning_config(), data=data, out=tmp_path / "run", overrides=overrides
    ).predictor.model
    encoder = model.branches[kept].encoder
    assert list(model.branches) == [kept]
    head = 3 * (encoder.width + 1)
    encoder_parameter_count = (
        0 if kept == "base" else sum(parameter.numel() for parameter in encoder.parameters())
    )
    assert (
        sum(parameter.numel() for parameter in model.get_trainable_parameters())
        == encoder_parameter_count + head
    )


def test_weights_depend_on_seed_and_not_on_cache_state(small_dataset, tmp_path, monkeypatch):
    config = side_tuning_config()
    config["branches"]["side"]["encoder"] |= {"augment": True, "statistics": "data"}
    config["train"] |= {"modality_dropout": 0.3, "epochs": 2}
    fusekit.train(config, data=small_dataset, out=tmp_path / "cold")
    fusekit.train(config, data=small_dataset, out=tmp_path / "warm")
    fusekit.train(config, data=small_dataset, out=tmp_path / "other", overrides={"train.seed": 1})
    monkeypatch.setenv("FUSEKIT_CACHE_DIR", str(tmp_path / "small"))
    monkeypatch.setenv("FUSEKIT_CACHE_SIZE", "20kB")
    fusekit.train(config, data=small_dataset, out=tmp_path / "outgrown")
    assert have_equal_weights(tmp_path / "cold", tmp_path / "warm")
    assert have_equal_weights(tmp_path / "cold", tmp_path / "outgrown")
    assert not have_equal_weights(tmp_path / "cold", tmp_path / "other")


def test_second_run_skips_ocr_decoding_and_frozen_encoders(tmp_path, monkeypatch):
    data = make_scans(tmp_path / "data", 3, texts=False)
    first = fusekit.train(frozen_config(), data=data, out=tmp_path / "first")
    assert first.run.info["text_sources"] == {"tesseract": 9}
    for target, name in [
        (Tesseract, "read"),
        (Document, "render_view"),
        (Document, "render_for_ocr"),
        (Timm, "prepare"),
    ]:
        fail_on_call(monkeypatch, target, name)
    fusekit.train(frozen_config(), data=data, out=tmp_path / "second")
    assert have_equal_weights(tmp_path / "first", tmp_path / "second")


def test_encoders_are_not_fitted_on_validation_or_test(tmp_path):
    for index, split in enumerate(("train", "val", "test")):
        make_scans(tmp_path / "data" / split, 4, first=10 * index)
    overrides = {"branches.image.encoder.statistics": "data"}
    before = fusekit.train(frozen_config(), data=tmp_path / "data", out=tmp_path / "a", overrides=overrides)
    for index, split in enumerate(("val", "test")):
        make_scans(tmp_path / "data" / split, 3, first=100 + 10 * index)
    after = fusekit.train(frozen_config(), data=tmp_path / "data", out=tmp_path / "b", overrides=overrides)
    np.testing.assert_equal(
        after.run.read_fitted_state()["branches"], before.run.read_fitted_state()["branches"]
    )


def test_early_stopping_keeps_the_best_validation_epoch(scans, tmp_path):
    overrides = {"train.optimizer": "sgd", "train.lr": 30, "train.patience": 2, "train.schedule": "constant"}
    for page in (data := shutil.copytree(scans, tmp_path / "noisy")).glob("letter/1*"):
        page.rename(data / "report" / f"wrong{page.name}")
    run = fusekit.train(frozen_config(), data=data, out=tmp_path / "run", overrides=overrides).run
    best = max(run.history, key=lambda metrics: (metrics["val_accuracy"], -metrics["val_loss"]))
    assert run.info["best_epoch"] == best["epoch"] == len(run.history) - 2
    assert run.metrics["val"]["accuracy"] == best["val_accuracy"]


def test_lbfgs_matches_scikit_learn_logistic_regression(scans, tmp_path):
    overrides = {"train.l2": 0.5, "train.epochs": 500, "task.class_weights": "none"}
    classifier = fusekit.train(frozen_config(), data=scans, out=tmp_path / "run", overrides=overrides)
    training_rows = [row for row in classifier.run.split if row["split"] != "test"]
    records, branches = (
        classifier.records([scans / row["id"] for row in training_rows]),
        classifier.predictor.model.branches,
    )
    encoded = list(classifier.predictor.map_documents(records, lambda item: item))
    encodings = {
        name: torch.tensor(np.vstack([item.stack_encodings(branch)[0] for item in encoded]))
        for name, branch in branches.items()
    }
    inputs = torch.cat(list(classifier.predictor.model.top.apply_adapters(encodings).values()), 1)
    reference = LogisticRegression(alpha=0.5, tol=1e-8, max_iter=999).fit(
        inputs, [row["label"] for row in training_rows]
    )
    actual = classifier.predictor.model.top.head(inputs).softmax(1).detach()
    np.testing.assert_allclose(actual, reference.predict_proba(inputs), atol=5e-3)


def test_divergent_loss_raises_with_remedy(small_dataset, tmp_path):
    with pytest.raises(fusekit.FusekitError, match=r"Lower train\.lr"):
        fusekit.train(
            side_tuning_config(), data=small_dataset, out=tmp_path / "run", overrides={"train.lr": 1e12}
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("config", [frozen_config, side_tuning_config])
@pytest.mark.parametrize("sizes", [(2, 2, 2), (50, 1, 2), (3, 2, 2)])
def test_tiny_and_imbalanced_datasets_train(tmp_path, config, sizes):
    data = make_scans(tmp_path / "data", max(sizes))
    for directory, size in zip(sorted(data.iterdir()), sizes, strict=True):
        for file in (file for file in list(directory.iterdir()) if int(file.stem) >= size):
            file.unlink()
    classifier = fusekit.train(config(), data=data, out=tmp_path / "run", overrides={"train.epochs": 1})
    assert classifier.labels == ["invoice", "letter", "report"]
    assert sum(classifier.predict(data / "letter/0.png")[0].probabilities.values()) == pytest.approx(1)


def test_unreadable_files_are_all_listed_or_skipped_on_request(small_dataset, tmp_path):
    (small_dataset / "letter/cut.png").write_bytes((small_dataset / "letter/0.png").read_bytes()[:900])
    (small_dataset / "report/junk.pdf").write_bytes(b"%PDF-1.4 junk")
    with pytest.raises(
        fusekit.FusekitError, match=r"(?s)--skip-unreadable.*letter/cut\.png.*report/junk\.pdf"
    ):
        fusekit.train(frozen_config(), data=small_dataset, out=tmp_path / "run")
    run = fusekit.train(
        frozen_config(), data=small_dataset, out=tmp_path / "run", overrides={"data.skip_unreadable": True}
    ).run
    assert list(run.info["skipped"]) == ["letter/cut.png", "report/junk.pdf"]
    assert len(run.split) == 18


def test_supplied_text_run_is_also_scored_with_ocr(scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    for text in data.rglob("*.txt"):
        text.write_text(f"zq{text.parent.name[::-1]}zq")
    overrides = {"train.ocr_sample": 6, "branches.image.enabled": False}
    check = fusekit.train(frozen_config(), data=data, out=tmp_path / "run", overrides=overrides).run.info[
        "through_ocr"
    ]
    assert (check["count"], check["supplied"]) == (6, 1)
    assert check["ocr"] < 0.9


def test_branch_absent_from_first_batches_still_trains(tmp_path):
    rows = [
        {
            "image": make_page(label, index)[0] if index < 2 else None,
            "text": f"{label} {index}",
            "label": label,
        }
        for label in ("letter", "report")
        for index in range(12)
    ]
    overrides = {"train.epochs": 1, "train.batch_size": 2, "data.train": 0.95, "data.val": 0}
    run = fusekit.train(
        side_tuning_config(), data=pd.DataFrame(rows), out=tmp_path / "run", overrides=overrides
    ).run
    assert np.isfinite(run.history[0]["loss"])


def test_caller_accelerate_state_is_preserved(scans, tmp_path):
    from accelerate import Accelerator
    from accelerate.state import is_initialized

    with isolate_accelerate_state():
        fusekit.train(frozen_config(), data=scans, out=tmp_path / "before")
        assert not is_initialized()
        caller_accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        fusekit.train(frozen_config(), data=scans, out=tmp_path / "after")
        assert caller_accelerator.mixed_precision == "bf16"
