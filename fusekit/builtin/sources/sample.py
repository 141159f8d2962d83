"""The source of synthetic pages, for a trial run without data."""

from functools import lru_cache, partial

from pydantic import PositiveInt

from fusekit import Dataset, File, Record, Source

CLASSES = (
    "Advertisement",
    "Email",
    "Form",
    "Letter",
    "Memo",
    "News",
    "Note",
    "Report",
    "Resume",
    "Scientific",
)

NOTES = (
    "These are generated pages for a short trial run. No figure from them is a result.",
    "For the real Tobacco3482, add: --data path/to/Tobacco3482 --set train.epochs=100 "
    "(or --data hf://maveriq/tobacco3482).",
)


class SampleSource(Source):
    """Synthetic scanned pages in Tobacco3482's ten classes, for a trial run. They have no supplied text.

    Args:
        per_class: The number of pages per class.
        seed: The random seed. The same seed yields the same bytes.
    """

    def __init__(self, *, per_class: PositiveInt = 20, seed: int = 0) -> None:
        self.per_class, self.seed = per_class, seed

    def load(self) -> Dataset:
        records = [
            Record(
                f"{label}/{index:03}.jpg",
                {"image": File(partial(_render_page, label, index, self.seed))},
                label,
            )
            for label in CLASSES
            for index in range(self.per_class)
        ]
        return Dataset(records, {"image": "image"}, list(NOTES))


# Each page is read several times: for its digest, its pixels and its OCR.
@lru_cache(maxsize=256)
def _render_page(label: str, index: int, seed: int) -> bytes:
    from . import sample_layouts
    from .sample_page import PageCanvas

    page = PageCanvas(label, f"{seed}/{label}/{index}")
    getattr(sample_layouts, f"draw_{label.lower()}")(page)
    return page.simulate_scan()
