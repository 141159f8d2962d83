"""The student image encoder that `fusekit distill` trains."""

from pathlib import Path

import torch
from pydantic import PositiveInt
from safetensors import SafetensorError, safe_open

from fusekit import FusekitError, State
from fusekit.builtin.encoders.timm import Timm

MARKER_BUFFER = "is_distilled"


class Distilled(Timm):
    """A timm network with weights from `fusekit distill`. Its last stage is pooled over horizontal bands.

    Args:
        model: The timm model name, as `architecture.tag`.
        revision: A branch, tag or commit of the pretrained model.
        size: The side length in pixels of the square input.
        bands: The number of horizontal bands.
        train_stages: The number of final stages that distillation trains. The others are frozen.
        weights: The `weights.safetensors` of a distilled run. Defaults to the model's pretrained weights.
    """

    cache_version = 1

    def __init__(
        self,
        *,
        model: str = "mobilenetv2_100.ra_in1k",
        revision: str | None = None,
        size: PositiveInt = 224,
        bands: PositiveInt = 3,
        train_stages: PositiveInt = 2,
        weights: Path | None = None,
    ) -> None:
        super().__init__(
            model=model, revision=revision, size=size, stages=1, bands=bands, train_stages=train_stages
        )
        self.weights = weights
        if weights:
            self.files = None

    def download(self) -> None:
        if self.weights is None:
            super().download()

    def setup(self, state: State) -> None:
        super().setup(state)
        # Identifies this encoder's key prefix in a weights file that also holds other branches.
        self.register_buffer(MARKER_BUFFER, torch.ones(1))

    def load_pretrained(self) -> None:
        if self.weights is None:
            super().load_pretrained()
            return
        try:
            with safe_open(self.weights, "pt") as file:
                keys = file.offset_keys()
                [prefix] = [key.removesuffix(MARKER_BUFFER) for key in keys if key.endswith(MARKER_BUFFER)]
                encoder_keys = [key for key in keys if key.startswith(prefix)]
                self.load_state_dict({key.removeprefix(prefix): file.get_tensor(key) for key in encoder_keys})
        except (OSError, SafetensorError, ValueError, RuntimeError):
            raise FusekitError(
                f"{self.weights} cannot be read as the weights of a distilled {self.name}. Set the encoder's "
                "`weights` to the weights.safetensors of the run that `fusekit distill` wrote."
            ) from None
