"""Simulated hosts: network namespaces that are connected only to each other."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import pytest

INTERFACE = "link0"


def run_ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@dataclass
class Host:
    name: str
    address: str

    def start_command(self, command, directory, **variables):
        """Start `command` in `directory`, and return a function that waits for its exit code and output."""
        log = directory / f"{self.name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.name, *map(str, command)],
                cwd=directory,
                env=os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE} | variables,
                stdout=output,
                stderr=output,
            )
        return lambda: (process.wait(timeout=600), log.read_text())

    def delete_namespace(self):
        for pid in run_ip("netns", "pids", self.name).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        run_ip("netns", "delete", self.name)


@pytest.fixture
def hosts():
    """Create two hosts connected by a veth pair."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need Linux and iproute2's `ip`")
    pair = [Host(f"fusekit-{os.getpid()}-{number}", f"192.0.2.{number}") for number in (1, 2)]
    with ExitStack() as cleanup:
        try:
            for host in pair:
                run_ip("netns", "add", host.name)
                cleanup.callback(host.delete_namespace)
            run_ip(
                "-n",
                pair[0].name,
                "link",
                "add",
                INTERFACE,
                "type",
                "veth",
                "peer",
                INTERFACE,
                "netns",
                pair[1].name,
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"creating network namespaces requires root: {error.stderr.strip()}")
        for host in pair:
            run_ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                run_ip("-n", host.name, "link", "set", interface, "up")
        yield pair
