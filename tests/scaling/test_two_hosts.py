import sys

import pytest
import tomli_w

import fusekit
from tests.factories import frozen_config, make_scans
from tests.training.test_distributed import assert_same_training, divisible_config

pytestmark = pytest.mark.slow

# Makes the second host measure the opposite order of branch costs and fit different encoder states.
SECOND_HOST_SCRIPT = """
from fusekit.builtin.encoders.tfidf import Tfidf
from fusekit.cli import main
from fusekit.training import diagnostics

fit = Tfidf.fit
Tfidf.fit = lambda self, texts: fit(self, texts[::2])
diagnostics._time_branches = lambda reader, branches, pages: {"branch text": 9.0}
main()
"""


def train_on_hosts(hosts, directories, out, second_program=("-m", "fusekit")):
    """Train with one process and cache per host, and return each process's exit code and output."""
    waits = []
    for rank, (host, directory, program) in enumerate(
        zip(hosts, directories, [("-m", "fusekit"), second_program], strict=True)
    ):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        torchrun += [f"--master-addr={hosts[0].address}", f"--local-addr={host.address}"]
        command = [*torchrun, *program, "train", "my.toml", "--data", "data", "--out", out]
        waits.append(host.start_command(command, directory, FUSEKIT_CACHE_DIR=str(directory / "cache")))
    return [wait() for wait in waits]


def create_working_directories(root, config):
    """Create two working directories in `root`, each with `config` and the same data."""
    directories = [root / "first", root / "second"]
    for directory in directories:
        make_scans(directory / "data", 12)
        (directory / "my.toml").write_text(tomli_w.dumps(config))
    return directories


def test_heterogeneous_hosts_with_separate_caches_match_single_process(hosts, tmp_path):
    config = divisible_config()
    config["branches"]["more"] = {"input": "text", "encoder": {"kind": "tfidf", "width": 4}}
    config["fusion"] = {"kind": "concat", "width": 8}
    directories = create_working_directories(tmp_path, config)
    (tmp_path / "another.py").write_text(SECOND_HOST_SCRIPT)
    results = train_on_hosts(hosts, directories, tmp_path / "two", second_program=[tmp_path / "another.py"])
    assert [exit_code for exit_code, _ in results] == [0, 0], "\n".join(output for _, output in results)
    assert [output.count("Test accuracy") for _, output in results] == [1, 0]
    expected = fusekit.train(config, data=directories[0] / "data", out=tmp_path / "one").run
    assert_same_training(expected, fusekit.Run(tmp_path / "two"))


def test_ridge_solver_on_two_hosts_matches_single_process(hosts, tmp_path):
    config = frozen_config()
    config["train"]["optimizer"], config["fusion"] = "auto", {"kind": "concat"}
    directories = create_working_directories(tmp_path, config)
    results = train_on_hosts(hosts, directories, tmp_path / "two")
    assert [exit_code for exit_code, _ in results] == [0, 0], "\n".join(output for _, output in results)
    expected = fusekit.train(config, data=directories[0] / "data", out=tmp_path / "one").run
    assert_same_training(expected, fusekit.Run(tmp_path / "two"))


def test_hosts_with_different_data_are_rejected(hosts, tmp_path):
    directories = create_working_directories(tmp_path, divisible_config())
    (directories[1] / "data" / "letter" / "0.txt").write_text("an older copy")
    for exit_code, output in train_on_hosts(hosts, directories, tmp_path / "two"):
        assert exit_code and "error: process 1 differs from process 0 in its data." in output, output


def test_unshared_run_directory_is_rejected_before_training(hosts, tmp_path):
    directories = create_working_directories(tmp_path, divisible_config())
    for exit_code, output in train_on_hosts(hosts, directories, "two"):
        assert exit_code and "error: process 1 cannot see" in output and "Epoch" not in output, output
    assert not list(directories[0].glob("*two*"))
