"""Each encoder, adapter and fusion, on a small and a large input."""

import json
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import fusekit
from fusekit.core.registry import get_plugin_registry

ENCODERS: dict[str, dict[str, Any]] = {
    "timm MobileNetV2, 288 px": {"kind": "timm", "size": 288},
    "timm ResNet50, 384 px": {"kind": "timm", "model": "resnet50.a1_in1k", "size": 384},
    "transformers DINOv2": {"kind": "transformers", "model": "facebook/dinov2-small", "takes": "image"},
    "transformers MiniLM": {"kind": "transformers", "model": "sentence-transformers/all-MiniLM-L6-v2"},
    "kim_cnn": {"kind": "kim_cnn"},
    "tfidf": {"kind": "tfidf"},
    "tabular": {"kind": "tabular"},
}


def _format_timings(function: Callable[[Any], object], small: Any, large: Any) -> str:
    return " / ".join(
        f"{1000 * min(timeit.repeat(partial(function, batch), number=1, repeat=3)):.3g}"
        for batch in (small, large)
    )


def _encode_values(encoder: fusekit.Encoder, values: list) -> torch.Tensor:
    return encoder(encoder.collate([encoder.prepare(value) for value in values]))


@torch.no_grad()
def run_benchmark(data: Path) -> dict[str, str]:
    lines = (data / "tobacco-text/pages.jsonl").read_text(encoding="utf-8").splitlines()[::60]
    inputs = {
        "text": [json.loads(line)["text"] for line in lines],
        "image": [Image.open(page).copy() for page in sorted(data.glob("rvl5/val/*/*.png"))[::12]],
        "values": [{"price": str(index * 1.5), "brand": f"b{index % 7}"} for index in range(50)],
    }
    results = {}
    for name, options in ENCODERS.items():
        encoder = fusekit.create(
            "encoders", options["kind"], **{k: v for k, v in options.items() if k != "kind"}
        )
        values = inputs[encoder.takes]
        encoder.setup(encoder.fit(values))
        encoder.load_pretrained()
        results[f"{name}, 1 / 16 pages (ms)"] = _format_timings(
            partial(_encode_values, encoder.eval()), values[:1], values[:16]
        )
    widths = dict.fromkeys("abc", 512)
    small, large = ({name: torch.randn(rows, 512) for name in widths} for rows in (1, 1024))
    for name in (
        registration.entry.name for registration in get_plugin_registry().list_registrations("adapters")
    ):
        adapter = fusekit.create("adapters", name, in_width=512, out_width=512).eval()
        results[f"{name}, 1 / 1,024 rows (ms)"] = _format_timings(adapter, small["a"], large["a"])
    for name in (
        registration.entry.name for registration in get_plugin_registry().list_registrations("fusions")
    ):
        fusion = fusekit.create("fusions", name, widths=widths, classes=10).eval()

        def apply_fusion(rows: dict[str, torch.Tensor], fusion: fusekit.Fusion = fusion) -> object:
            return fusion(
                rows, {name: torch.ones(len(batch), dtype=torch.bool) for name, batch in rows.items()}
            )

        results[f"{name}, 1 / 1,024 rows (ms)"] = _format_timings(apply_fusion, small, large)
    return results
