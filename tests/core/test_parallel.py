import threading

import pytest
import torch

from fusekit import FusekitError, cores
from fusekit.core import parallel as workers
from fusekit.models.device import Hardware


def test_cgroup_quota_limits_core_count(monkeypatch):
    """The host is a mock: 64 cores, of which the cgroup grants three."""
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda _: 3)
    assert cores() == 3


def test_fusekit_cores_sets_core_count_and_torch_threads(monkeypatch):
    monkeypatch.setenv("FUSEKIT_CORES", "1")
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        Hardware.select_device("cpu")
        assert cores() == torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(original_count)


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_invalid_fusekit_cores_is_rejected(monkeypatch, value):
    monkeypatch.setenv("FUSEKIT_CORES", value)
    with pytest.raises(FusekitError, match="FUSEKIT_CORES"):
        cores()


def test_map_parallel_is_sequential_when_cores_are_busy():
    def collect_thread_ids():
        return set(workers.map_parallel(lambda _: threading.get_ident(), range(4)))

    with workers.mark_cores_busy(True):
        assert collect_thread_ids() == {threading.get_ident()}
    assert threading.get_ident() not in collect_thread_ids()
