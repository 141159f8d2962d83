"""Twelve trials over frozen branches, against one run of the same composition. Both start with no cache."""

from pathlib import Path

from benchmarks.harness import create_temp_directory, time_cli, train_timed

FUSIONS = "concat,alpha_sum,gated,late"


def run_benchmark(data: Path) -> dict[str, float]:
    run_seconds = train_timed(data)[1].seconds
    trials = "--vary", f"fusion.kind={FUSIONS}", "--seeds", 3
    sweep_seconds = time_cli(
        "sweep", "--data", data / "rvl5", *trials, "--out", create_temp_directory() / "sweep"
    ).seconds
    return {
        "One cold run (s)": run_seconds,
        "Twelve trials from cold (s)": sweep_seconds,
        "Twelve over one (x)": sweep_seconds / run_seconds,
    }
