"""The paper's model as a plain PyTorch script would have it. It imports no fusekit.

    python plain_pytorch.py epoch DIRECTORY     prints the seconds of a second training epoch
    python plain_pytorch.py predict DIRECTORY   prints the seconds to classify every page
    python plain_pytorch.py epoch DIRECTORY cuda   the median of five, with eight loader workers

DIRECTORY holds class directories of pages with their texts. The word vectors are random.
"""

import statistics
import sys
import time
import zlib
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

MAX_WORDS, VOCABULARY_SIZE = 500, 50_000


class PageDataset(Dataset):
    def __init__(self, directory: Path) -> None:
        self.pages = sorted(directory.glob("*/*.png"))
        self.labels = sorted({page.parent.name for page in self.pages})
        self.transform = transforms.Compose(
            [transforms.Resize((384, 384)), transforms.ToTensor(), transforms.Normalize(0.9, 0.2)]
        )

    def __len__(self) -> int:
        return len(self.pages)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        page = self.pages[index]
        words = page.with_suffix(".txt").read_text(encoding="utf-8").split()[:MAX_WORDS]
        ids = [1 + zlib.crc32(word.encode()) % (VOCABULARY_SIZE - 1) for word in words] + [0] * (
            MAX_WORDS - len(words)
        )
        pixels = self.transform(Image.open(page)).repeat(3, 1, 1)
        return pixels, torch.tensor(ids), self.labels.index(page.parent.name)


class SideTuning(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.base = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True, num_classes=0)
        self.side = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True, num_classes=0)
        self.vectors = nn.Embedding(VOCABULARY_SIZE, 300, padding_idx=0).requires_grad_(False)
        self.windows = nn.ModuleList(nn.Conv2d(1, 512, (size, 300)) for size in (3, 4, 5))
        self.adapter = nn.Sequential(nn.Dropout(), nn.Linear(1536, 1280))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(1280, 1024), nn.Dropout(), nn.Linear(1024, classes))

    def forward(self, pixels: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            base = self.base.eval()(pixels)
        words = self.vectors(ids)[:, None]
        text = torch.cat([window(words).relu().squeeze(3).max(2).values for window in self.windows], 1)
        return self.head(0.2 * base + 0.3 * self.side(pixels) + 0.5 * self.adapter(text))


def time_epoch(model: SideTuning, pages: PageDataset, device: str = "cpu") -> float:
    model.to(device)
    on_gpu, seconds = device == "cuda", []
    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True} if on_gpu else {}
    loader = DataLoader(pages, batch_size=16, shuffle=True, **workers)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.001, momentum=0.9)
    for _ in range(6 if on_gpu else 2):
        start = time.perf_counter()
        for batch in loader:
            pixels, ids, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels, ids), labels).backward()
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


@torch.no_grad()
def time_prediction(model: SideTuning, pages: PageDataset) -> float:
    model.eval()(*(tensor[None] for tensor in pages[0][:2]))
    start = time.perf_counter()
    for pixels, ids, _ in DataLoader(pages, batch_size=16):
        model(pixels, ids).softmax(1)
    return time.perf_counter() - start


if __name__ == "__main__":
    data = PageDataset(Path(sys.argv[2]))
    print(
        {"epoch": time_epoch, "predict": time_prediction}[sys.argv[1]](
            SideTuning(len(data.labels)), data, *sys.argv[3:]
        )
    )
