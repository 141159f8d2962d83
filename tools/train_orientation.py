"""Train the network that classifies the orientation of a patch of print, on generated sheets only.

Install the Debian packages that `--help` lists, then run `python -m tools.train_orientation`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import nn

from fusekit import progress
from fusekit.data.documents.ink import TILE_SIZE
from fusekit.data.documents.patch_network import LAYERS, WEIGHTS_PATH, normalize_patches
from tools.orientation_sheets import PACKAGES, SIDE, generate_sheets

CHANNELS = (1, 24, 48, 64, 64)
BATCH_SIZE = 128


def build_network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for (kernel, stride), in_channels, out_channels in zip(LAYERS, CHANNELS, CHANNELS[1:], strict=False):
        layers += [
            nn.Conv2d(in_channels, out_channels, kernel, stride, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], 4))


def sample_batch(rng: np.random.Generator, images: np.ndarray, has_print: np.ndarray) -> list[torch.Tensor]:
    """Return patches and their target distributions over four rotations: uniform where there is no print."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (TILE_SIZE, TILE_SIZE), axis=(1, 2))
    sheet_indices = rng.integers(len(images), size=BATCH_SIZE)
    patches = windows[sheet_indices, *rng.integers(SIDE - TILE_SIZE + 1, size=(2, BATCH_SIZE))]
    rotations = np.arange(BATCH_SIZE) % 4
    for rotation in range(4):
        patches[rotation::4] = np.rot90(patches[rotation::4], -rotation, axes=(1, 2))
    legible = has_print[sheet_indices] & (patches.std(axis=(1, 2)) > 10)
    targets = np.where(legible[:, None], np.eye(4)[rotations], 0.25)
    return [
        torch.tensor(array, dtype=torch.float32) for array in (normalize_patches(patches)[:, None], targets)
    ]


def train_network(images: np.ndarray, has_print: np.ndarray, steps: int, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model = build_network().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=steps, pct_start=0.1)
    for _ in progress(range(steps), "Training", steps):
        patches, targets = sample_batch(rng, images, has_print)
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(model(patches), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def save_weights(model: nn.Sequential, path: Path) -> None:
    """Save layers as matrices over flattened [row, column, channel] windows, with batch norm folded in."""
    layers = [nn.utils.fuse_conv_bn_eval(model[3 * n], model[3 * n + 1]) for n in range(len(LAYERS))]
    tensors = {}
    for index, layer in enumerate([*layers, model[-1]]):
        tensors[f"{index}.weight"] = layer.weight.movedim(1, -1).flatten(1).T
        tensors[f"{index}.bias"] = layer.bias
    save_file({name: array.detach().half().contiguous().numpy() for name, array in tensors.items()}, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Debian packages: {PACKAGES}")
    parser.add_argument("--share", type=Path, default=Path("/usr/share"), help="holds fonts/ and locale/")
    parser.add_argument("--sheets", type=int, default=24_000)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    save_weights(
        train_network(
            *generate_sheets(options.sheets, options.share, options.seed), options.steps, options.seed
        ),
        WEIGHTS_PATH,
    )
