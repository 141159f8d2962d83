"""The command-line interface: a thin wrapper around the Python API, with one module per command."""

import gc
import logging
import os
import sys

import click

from fusekit.cli.group import LazyCommandGroup


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fusekit")
def fusekit() -> None:
    """Train and run multimodal classifiers for scanned documents, photos, text and tables."""


def configure_process() -> None:
    """Apply process-wide allocator and verbosity settings, which importing the library must not change."""
    import ctypes
    import platform

    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        # By default glibc unmaps each large tensor when it is freed, so the next step page-faults again.
        mmap_max, trim_threshold, arena_max = -4, -1, -8
        for option, value in ((mmap_max, 0), (trim_threshold, 2**31 - 1), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def main() -> None:
    if sys.argv[1:] not in ([], ["-h"], ["--help"]):
        configure_process()
    # torch and its exporter create millions of long-lived objects, which every collection would traverse.
    gc.set_threshold(100_000)
    # A dependency that calls `logging.basicConfig` must not change the format of the messages.
    logging.getLogger("fusekit").propagate = False
    # A filename may be invalid in the terminal's encoding.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    fusekit(prog_name="fusekit")
