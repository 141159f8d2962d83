"""Concurrent MPS calls crash the process, so workers must hold the device lock. A CPU simulates this."""

import threading
import traceback
from contextlib import contextmanager

from torch import nn

import fusekit
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.models.device import Hardware
from tests.factories import side_tuning_config


def test_worker_threads_hold_device_lock(scans, tmp_path, monkeypatch):
    thread_state, locked_calls, unlocked_calls = threading.local(), [], []

    @contextmanager
    def track_lock(_):
        thread_state.lock_depth = getattr(thread_state, "lock_depth", 0) + 1
        yield
        thread_state.lock_depth -= 1

    def record_calls(method):
        def call_method(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                calls = locked_calls if getattr(thread_state, "lock_depth", 0) else unlocked_calls
                calls.append(traceback.extract_stack(limit=2)[0].name)
            return method(*arguments, **options)

        return call_method

    monkeypatch.setattr(Hardware, "lock_device", track_lock)
    monkeypatch.setattr(TorchBranch, "_uses_onnx", False)  # As on a GPU.
    for target, name in ((Hardware, "to_device"), (nn.Module, "__call__"), (nn.Module, "state_dict")):
        monkeypatch.setattr(target, name, record_calls(getattr(target, name)))

    fusekit.train(side_tuning_config(), data=scans, out=tmp_path / "run", overrides={"train.epochs": 1})
    classifier = fusekit.load(tmp_path / "run", engine="torch", cache=True)
    pages = sorted(scans.glob("*/*.png"))
    classifier.predict(pages)
    fusekit.explain(classifier, pages[0])
    assert locked_calls
    assert set(unlocked_calls) == set()
