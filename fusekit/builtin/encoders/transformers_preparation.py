"""Tokenization and image resizing for the `transformers` encoder."""

from typing import Any, Literal

import numpy as np

from fusekit import Preparation, State

# A tokenizer truncates only after processing the whole text, so long texts are truncated first.
MAX_CHARACTERS_PER_TOKEN = 100


class TransformersPreparation(Preparation):
    """Applies the tokenizer or the image size in the fitted state."""

    cache_version = 1

    def __init__(self, *, takes: Literal["text", "image"], max_length: int) -> None:
        self.takes, self.max_length = takes, max_length

    def setup(self, state: State) -> None:
        if self.takes == "text":
            from tokenizers import Tokenizer  # An inference-only installation may not include it.

            self.tokenizer, self.pad_token_id = Tokenizer.from_str(state["tokenizer"]), state["padding"]
        else:
            self.image_size, self.resample = tuple(state["size"]), state["resample"]

    def prepare(self, value: Any) -> np.ndarray:
        """Convert a text to token ids [tokens], or an image to uint8 pixels [height, width, 3]."""
        if self.takes == "image":
            return np.asarray(value.resize(self.image_size, self.resample).convert("RGB"))
        text = value[: MAX_CHARACTERS_PER_TOKEN * self.max_length].encode(errors="replace").decode()
        # Unlike `encode`, this releases the GIL.
        (tokens,) = self.tokenizer.encode_batch_fast([text])
        return np.array(tokens.ids or [self.pad_token_id], np.int32)

    def collate(self, prepared: list[np.ndarray]) -> Any:
        if self.takes == "image":
            return np.stack(prepared)
        mask = super().collate([np.ones(len(tokens), np.int64) for tokens in prepared])
        ids = np.where(mask, super().collate(prepared), self.pad_token_id).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask}
