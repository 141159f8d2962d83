"""Each component has selectable faults that its check must report. Without a fault, the check passes."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import fusekit
from fusekit.core.registry import get_plugin_registry
from fusekit.testing import check_adapter, check_encoder, check_fusion


class FaultyFusion(fusekit.Fusion):
    equal_widths = True

    def __init__(self, widths, *, fault: str = ""):
        super().__init__()
        self.fault, self.width = fault, next(iter(widths.values())) + (fault == "width")
        self.norm = nn.BatchNorm1d(self.width) if fault == "batch norm" else nn.Identity()
        self.gives_logits = fault == "logits"

    def forward(self, encodings, present):
        if self.fault == "detached":
            encodings = encodings | {"image": encodings["image"].detach()}
        if self.fault == "in place":
            encodings["image"] *= 2
        count = sum(present.values())[:, None]
        output = self.norm(sum(encodings.values()) / (count if self.fault == "none" else count.clamp(min=1)))
        if self.fault == "gradient":
            output = output.abs().sqrt()
        weights = {"image": torch.ones(len(output)) if self.fault == "weights" else present["image"].float()}
        return fusekit.Fused(
            output, weights, {"size": output.sum(1) if self.fault == "loss" else output.sum()}
        )


class FaultyAdapter(fusekit.Adapter):
    def __init__(self, in_width, *, fault: str = ""):
        super().__init__()
        self.fault, self.width = fault, in_width
        self.scale = torch.rand(in_width) if fault == "unsaved" else nn.Parameter(torch.rand(in_width))
        self.shift = nn.Buffer(torch.tensor(random.random() if fault == "unseeded" else 0.0))
        self.mean = 0

    def fit(self, encodings):
        if self.fault == "fit":
            self.mean = encodings.mean(0)

    def forward(self, encoding):
        encoding = nn.functional.dropout(encoding, 0.5, self.training or self.fault == "dropout")
        mean = encoding.mean(0) if self.fault == "batch" else self.mean
        output = (encoding - mean) * self.scale + self.shift
        return output.double() if self.fault == "double" else output


class FaultyEncoder(fusekit.Encoder):
    width = 4

    def __init__(self, *, fault: str = ""):
        super().__init__()
        self.fault, self.offset = fault, 0
        self.table = nn.Embedding(300, 4)

    def fit(self, values):
        if self.fault == "kept":
            self.offset = len(values)
        longest = max(map(len, values), default=0) if self.fault != "no values" else max(map(len, values))
        return {"longest": {"set": {longest}, "fit": random.random()}.get(self.fault, longest)}

    def prepare(self, value):
        codes = np.array([*value.encode()] + ([] if self.fault == "empty" else [256]), np.int64) + self.offset
        return np.append(codes, np.random.randint(256, size=9)) if self.fault == "prepare" else codes

    def augment(self, prepared, rng):
        return (np.random if self.fault == "augment" else rng).permutation(prepared)

    def collate(self, prepared):
        return nn.utils.rnn.pad_sequence([torch.tensor(codes) for codes in prepared], batch_first=True)

    def forward(self, batch):
        mask = torch.ones_like(batch) if self.fault == "padding" else batch > 0
        table = self.table(batch).detach() if self.fault == "detached" else self.table(batch)
        return (table * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


CASES = {
    (check_fusion, FaultyFusion): {
        "width": r"shape \[1, 8\], not \[1, 9\]",
        "none": "not finite",
        "batch norm": "training on a batch of one",
        "detached": 'no gradient reaches the branch "image"',
        "gradient": 'gradient of the branch "image" is not finite',
        "in place": "in place",
        "weights": '"image" has a weight where it is absent',
        "loss": 'loss "size" must be a finite scalar',
        "logits": "must be `classes`",
    },
    (check_adapter, FaultyAdapter): {
        "unsaved": "saved and loaded",
        "fit": "saved and loaded",
        "unseeded": "same seed gave different",
        "dropout": "two predictions",
        "batch": "rest of its batch",
        "double": "not torch.float32",
    },
    (check_encoder, FaultyEncoder): {
        "kept": "saved and loaded",
        "no values": "with no values",
        "set": "serializing the result of `fit`",
        "fit": "not deterministic",
        "empty": "not finite",
        "prepare": "`prepare` is cached",
        "augment": "`rng`",
        "padding": "rest of its batch",
        "detached": "no gradient reaches its parameters",
    },
}


@pytest.mark.parametrize(("check", "component"), CASES)
def test_valid_class_passes_and_is_not_left_registered(check, component):
    registrations = list(get_plugin_registry().registrations)
    check(component)
    assert get_plugin_registry().registrations == registrations


@pytest.mark.parametrize(
    ("check", "component", "fault"), [(*pair, fault) for pair, faults in CASES.items() for fault in faults]
)
def test_check_reports_fault(check, component, fault):
    with pytest.raises(AssertionError, match=f"^{component.__name__}: .*{CASES[check, component][fault]}"):
        check(component, fault=fault)


def test_fusion_that_rejects_all_default_branches_fails():
    with pytest.raises(AssertionError, match="Pass widths"):
        check_fusion("alpha_sum", alphas={"left": 0.5, "right": 0.5})
    check_fusion("alpha_sum", {"left": 2, "right": 3}, alphas={"left": 0.5, "right": 0.5})


def test_misspelled_option_or_wrong_base_class_fails():
    with pytest.raises(AssertionError, match='Did you mean "fault"'):
        check_adapter(FaultyAdapter, falt="")
    with pytest.raises(AssertionError, match=r"must subclass fusekit\.Fusion"):
        check_fusion(FaultyAdapter)
