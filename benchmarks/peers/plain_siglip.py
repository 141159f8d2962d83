"""Batched SigLIP with a linear head, as a plain script would have it. It imports no fusekit.

    python plain_siglip.py MODEL DIRECTORY DEVICE WORKERS...

For each count of loader workers, prints the median seconds of three passes over DIRECTORY's PNG pages.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, SiglipVisionModel

if __name__ == "__main__":
    model_name, directory, device, *worker_counts = sys.argv[1:]
    torch.multiprocessing.set_start_method("fork")
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = SiglipVisionModel.from_pretrained(model_name).to(device).eval()
    head = torch.nn.Linear(model.config.hidden_size, 5).to(device)
    pages = sorted(Path(directory).rglob("*.png"))

    def load_batch(paths: list[Path]) -> torch.Tensor:
        return processor(
            [Image.open(path).convert("RGB") for path in paths], return_tensors="pt"
        ).pixel_values

    @torch.inference_mode()
    def time_prediction(paths: list[Path], worker_count: int) -> float:
        start = time.perf_counter()
        for pixels in DataLoader(paths, 64, num_workers=worker_count, collate_fn=load_batch, pin_memory=True):
            head(model(pixels.to(device, non_blocking=True)).pooler_output).softmax(1).tolist()
        return time.perf_counter() - start

    time_prediction(pages[:64], 0)
    for count in map(int, worker_counts):
        print(statistics.median(time_prediction(pages, count) for _ in range(3)))
