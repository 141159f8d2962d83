import time

import fusekit
from fusekit.inference.backends.torch_branch import TorchBranch
from tests.factories import frozen_config


def test_stages_do_not_depend_on_measured_time(scans, tmp_path, monkeypatch):
    config = frozen_config() | {"predict": {"early_exit": True}}
    config["branches"]["opening"] = config["branches"]["text"] | {"input": "text.opening"}
    encode, perf_counter, elapsed = TorchBranch.encode_inputs, time.perf_counter, [0.0]

    def encode_slowly(branch, prepared):
        elapsed[0] += 60 * (branch.name == "opening")
        return encode(branch, prepared)

    monkeypatch.setattr(TorchBranch, "encode_inputs", encode_slowly)
    monkeypatch.setattr(time, "perf_counter", lambda: perf_counter() + elapsed[0])
    manifest = fusekit.train(config, data=scans, out=tmp_path / "run").run.manifest
    assert manifest.stage_seconds["branch opening"] >= 60
    assert manifest.stages == [["image"], ["opening"]]
