"""Every command that has no benchmark of its own, from a cold start, on a small and a large input."""

import sys
from pathlib import Path

from benchmarks.harness import (
    SHARED_CACHE,
    copy_pages,
    create_temp_directory,
    join_pdfs,
    time_cli,
    train_untimed,
)


def _make_output_path(name: str = "out") -> Path:
    """Return a path that does not exist yet."""
    return create_temp_directory() / name


def run_benchmark(data: Path) -> dict[str, object]:
    root, texts, products = data / "rvl5", data / "tobacco-text/pages.jsonl", data / "products/products.csv"
    model = train_untimed("recommended", root).run.directory
    pages, receipts = sorted(root.glob("test/*/*.png")), sorted(data.glob("receipts/*/*.pdf"))
    small_input, large_input = copy_pages(root / "test", pages[::16], texts=True), root / "test"
    small_sweep, large_sweep = _make_output_path("sweep"), _make_output_path("sweep")
    short, long = join_pdfs(receipts[:3])[0], join_pdfs(receipts[::3])[0]
    fusions = "--vary", "fusion.kind=concat,alpha_sum,gated,late"
    cold = {
        "--help": ["--help"],
        "plugins": ["plugins"],
        "init": ["init", "fast", _make_output_path()],
        "read, one scan": ["read", copy_pages(root, pages[:1], texts=False)],
        "read, 110 receipts": ["read", data / "receipts"],
        "check, 25 pages": ["check", "--data", small_input],
        "check, 1,050 products": ["check", "--data", products],
        "train, 25 pages": ["train", "--data", small_input, "--out", _make_output_path()],
        "train, 3,482 texts": ["train", "--data", texts, "--out", _make_output_path()],
        "predict, one page": ["predict", model, pages[0]],
        "predict, 400 pages": ["predict", model, large_input],
        "sort, one page": [
            "sort",
            model,
            copy_pages(root, pages[:1], texts=True),
            "--to",
            _make_output_path(),
        ],
        "sort, 400 pages": ["sort", model, large_input, "--to", _make_output_path()],
        "split, 3 receipts": ["split", model, short, "--to", _make_output_path()],
        "split, 37 receipts": ["split", model, long, "--to", _make_output_path()],
        "explain, one page": ["explain", model, pages[0], "--out", _make_output_path()],
        "explain, 3 receipts in one file": ["explain", model, short, "--out", _make_output_path()],
        "report": ["report", model, "--out", _make_output_path()],
        "export --onnx": ["export", model, "--onnx", _make_output_path()],
        "export --bundle": ["export", model, "--bundle", _make_output_path()],
    }
    cached = {
        "cache": ["cache"],
        "prepare, 1,400 pages": ["prepare", "--data", root],
        "train, 1,400 pages": ["train", "--data", root, "--out", _make_output_path()],
        "evaluate, 25 pages": ["evaluate", model, "--data", small_input],
        "evaluate, 400 pages": ["evaluate", model, "--data", root],
        "embed, 25 pages": [
            "embed",
            model,
            small_input,
            "--cache",
            "--out",
            _make_output_path("out.parquet"),
        ],
        "embed, 1,400 pages": ["embed", model, root, "--cache", "--out", _make_output_path("out.parquet")],
        "suggest, 25 pages": ["suggest", small_input, "--count", 5],
        "suggest, 1,400 pages": ["suggest", root],
        "sweep of 4 fusions, 25 pages": ["sweep", "--data", small_input, *fusions, "--out", small_sweep],
        "sweep of 4 fusions, 1,400 pages": ["sweep", "--data", root, *fusions, "--out", large_sweep],
        "compare, 25 pages": ["compare", small_sweep],
        "compare, 1,400 pages": ["compare", large_sweep],
    }
    results: dict[str, object] = {}
    for commands, cache, state in ((cold, None, "cold"), (cached, SHARED_CACHE, "cached")):
        for name, arguments in commands.items():
            completed = time_cli(*arguments, cache=cache)
            results[f"{name}, {state} (s, peak MB)"] = f"{completed.seconds:.1f}, {completed.peak_mb:.0f}"
            print(name, f"{completed.seconds:.1f} s", file=sys.stderr, flush=True)
    return results
