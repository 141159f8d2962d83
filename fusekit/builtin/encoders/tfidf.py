"""TF-IDF over word and character n-grams."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from fusekit import PreparedEncoder, State, principal_directions, thin
from fusekit.builtin.encoders.tfidf_preparation import TfidfPreparation, compute_tfidf

MAX_FIT_TEXTS = 2000


class Tfidf(PreparedEncoder):
    """Sparse TF-IDF weights of word and character n-grams, projected by an EmbeddingBag.

    Character n-grams are robust to OCR errors. The projection is initialized to the training texts' principal
    components (latent semantic analysis), so it also works frozen.

    Args:
        words: The lengths of the word n-grams.
        characters: The lengths of the character n-grams. They keep case and line breaks, and mask digits.
        shapes: The lengths of the word-shape n-grams, which keep only case, digits and punctuation.
        opening: The number of leading characters that get separate features, since headings are informative.
        features: The maximum vocabulary size. The most frequent n-grams are kept.
        width: The width of the projection.
        max_characters: The maximum number of characters read per page.
    """

    cache_version = 1
    preparation: TfidfPreparation

    def __init__(
        self,
        *,
        words: tuple[PositiveInt, ...] = (1, 2),
        characters: tuple[PositiveInt, ...] = (2, 3, 4),
        shapes: tuple[PositiveInt, ...] = (2, 3, 4, 5, 6),
        opening: NonNegativeInt = 300,
        features: PositiveInt = 50_000,
        width: PositiveInt = 192,
        max_characters: PositiveInt = 20_000,
    ) -> None:
        preparation = TfidfPreparation(
            words=words, characters=characters, shapes=shapes, opening=opening, max_characters=max_characters
        )
        super().__init__(preparation)
        if not (words or characters or shapes or opening):
            raise ValueError("words, characters, shapes and opening are all empty or 0. Set at least one.")
        self.features, self.width = features, width
        self.register_state_dict_post_hook(Tfidf._omit_frozen_weight)
        self.register_load_state_dict_pre_hook(Tfidf._restore_frozen_weight)

    def fit(self, values: Sequence[str]) -> State:
        ngram_counts = [self.preparation.count_ngrams(text) for text in thin(values, MAX_FIT_TEXTS)]
        all_ngrams = np.concatenate([np.empty(0, np.uint64), *(ngrams for ngrams, _ in ngram_counts)])
        ngrams, document_counts = np.unique(all_ngrams, return_counts=True)
        selected = np.sort(np.argsort(-document_counts, kind="stable")[: self.features])
        selected = selected[document_counts[selected] >= min(2, int(document_counts.max(initial=0)))]
        vocabulary = ngrams[selected]
        idf = (np.log((1 + len(ngram_counts)) / (1 + document_counts[selected])) + 1).astype(np.float32)
        matrix = torch.zeros(len(ngram_counts), max(1, len(vocabulary)))
        for row, counts in zip(matrix.numpy(), ngram_counts, strict=True):
            ids, weights = compute_tfidf(*counts, vocabulary, idf)
            row[ids] = weights
        directions = principal_directions(matrix, self.width).half().numpy()
        return {"vocabulary": vocabulary, "idf": idf, "directions": directions}

    def setup(self, state: State) -> None:
        super().setup(state)
        self.directions = torch.from_numpy(state["directions"])
        self.bag = nn.EmbeddingBag.from_pretrained(self.directions.float(), freeze=False, mode="sum")

    def _omit_frozen_weight(self, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Remove a frozen projection from `weights`: the fitted state already stores it in float16."""
        weight = self.bag.weight
        if not weight.requires_grad and torch.equal(weight.cpu(), self.directions.float()):
            del weights[f"{prefix}bag.weight"]

    def _restore_frozen_weight(self, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
        if not self.bag.weight.requires_grad:
            weights.setdefault(f"{prefix}bag.weight", self.bag.weight)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Map the `ids` and `weights` in `batch`, of shape [batch, n-grams], to [batch, width]."""
        return self.bag(batch["ids"], per_sample_weights=batch["weights"])
