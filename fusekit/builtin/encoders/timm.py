"""Image backbones from timm."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import timm
import torch
from PIL import Image
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from fusekit import ConfigError, FusekitError, State, Tokens, summarize_error, thin
from fusekit.builtin.encoders.backbone import BackboneEncoder
from fusekit.builtin.encoders.custom_gradients import install_custom_gradients
from fusekit.builtin.encoders.pooling import pool_bands
from fusekit.builtin.encoders.timm_preparation import TimmPreparation
from fusekit.builtin.hub import HubFiles

MAX_FIT_PAGES = 2000


class Timm(BackboneEncoder):
    """A CNN or vision transformer over the whole page or photo, resized without cropping.

    Args:
        model: The timm model name, as `architecture.tag`.
        revision: A branch, tag or commit of the model's repository on the Hugging Face Hub.
        size: The side length in pixels of the square input. Defaults to the model's input size.
        pretrained: If `false`, the weights are initialized randomly.
        statistics: Standardize pixels with the statistics of the pretrained `model` or the training `data`.
        stages: Pool this many final stages, and any expansion layer after them. 0 uses the model's pooling.
        bands: Pool each stage over this many horizontal bands, which preserves the page layout.
        train_stages: Train only this many final stages, and freeze the others.
        augment: Apply random rotation, translation, scaling and contrast in training, but no flips.
    """

    cache_version = 1

    def __init__(
        self,
        *,
        model: str = "mobilenetv2_100.ra_in1k",
        revision: str | None = None,
        size: PositiveInt | None = None,
        pretrained: bool = True,
        statistics: Literal["model", "data"] = "model",
        stages: NonNegativeInt = 0,
        bands: PositiveInt = 1,
        train_stages: PositiveInt | None = None,
        augment: bool = False,
    ) -> None:
        if not timm.is_model(model):
            similar = timm.list_models(f"{model[:5]}*", pretrained=True)[:4]
            hint = f"Similar: {', '.join(similar)}" if similar else "See timm.list_models()."
            raise ValueError(f'timm has no model "{model}". {hint}')
        try:
            config = timm.models.get_pretrained_cfg(model)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        if config is None or (pretrained and not config.has_weights):
            raise ValueError(f"timm has no weights for {model}. Choose another, or set pretrained = false.")
        size = size or config.input_size[-1]
        super().__init__(TimmPreparation(size=size, augment=augment))
        self.config, self.size = config, size
        self.name, self.pretrained, self.statistics = model, pretrained, statistics
        self.stages, self.bands = stages or int(bands > 1), bands
        self.train_stages = train_stages
        # A few timm checkpoints are hosted at a URL instead of on the Hub.
        self.files = HubFiles(config.hf_hub_id, revision) if pretrained and config.hf_hub_id else None
        if revision and pretrained and not self.files:
            raise ValueError(f'revision is "{revision}", but {model} is not on the Hugging Face Hub.')

    def check(self) -> None:
        if self.files:
            self._find_weights_filename(self.files)

    def download(self) -> None:
        if self.files:
            self.files.fetch_file(self._find_weights_filename(self.files))
        else:
            self.load_pretrained()

    def _find_weights_filename(self, files: HubFiles) -> str:
        bin_name = self.config.hf_hub_filename or "pytorch_model.bin"
        safetensors = bin_name.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
        if filename := files.find_filename(safetensors, bin_name):
            return filename
        raise FusekitError(f"{files.origin} has no file {safetensors}. Choose another revision.")

    def version(self) -> str:
        return f"{timm.__version__} {Image.__version__}"

    @property
    def needs_data(self) -> bool:
        return self.statistics == "data"

    def fit(self, values: Sequence[Image.Image]) -> State:
        if self.statistics == "model" or not values:
            return {"size": self.size, "mean": list(self.config.mean), "std": list(self.config.std)}
        counts = np.zeros((3, 256))
        for image in thin(values, MAX_FIT_PAGES):
            counts += [np.bincount(channel.ravel(), minlength=256) for channel in self.prepare(image).T]
        frequencies, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = frequencies @ levels
        std = np.sqrt(np.maximum(frequencies @ levels**2 - mean**2, 1e-4))
        return {"size": self.size, "mean": mean.tolist(), "std": std.tolist()}

    def setup(self, state: State) -> None:
        super().setup(state)
        mean, std = (torch.tensor(state[name]).view(1, 3, 1, 1) for name in ("mean", "std"))
        self.gain = nn.Buffer(1 / (255 * std), persistent=False)
        self.offset = nn.Buffer(-mean / std, persistent=False)
        self._build_network(pretrained=False)
        try:
            self.network.eval()
            with torch.no_grad():
                self.width = self._encode_pixels(self._create_probe_input()).shape[1]
        except (AssertionError, AttributeError, RuntimeError) as error:
            raise ConfigError(
                f"{self.name} does not run with size={self.size} and stages={self.stages}: {error}"
            ) from None
        if hasattr(self.network, "forward_intermediates"):
            self.token_width = list(self.network.feature_info)[-1]["num_chs"]

    def _create_probe_input(self) -> Tensor:
        side = self.size if self.config.fixed_input_size else min(self.size, 128)
        return torch.linspace(0, 999, 3 * side * side).sin().view(1, side, side, 3).permute(0, 3, 1, 2)

    def load_pretrained(self) -> None:
        if not self.pretrained:
            return
        overlay = {}
        if self.files:
            path = self.files.fetch_file(self._find_weights_filename(self.files))
            overlay = {"file": str(path), "source": "", "custom_load": self.config.custom_load == "hf"}
            self.origin = self.files.origin
        try:
            self._build_network(pretrained=True, pretrained_cfg_overlay=overlay)
        except Exception as error:  # urllib, safetensors and torch each raise their own types.
            source = overlay.get("file", self.config.url)
            raise FusekitError(
                f"the weights of {self.name} cannot be loaded from {source}: {summarize_error(error)}."
            ) from None

    def _build_network(self, **options: Any) -> None:
        if self.config.fixed_input_size:
            options["img_size"] = self.size
        network: Any = timm.create_model(self.name, num_classes=0, **options)
        self.network = network
        install_custom_gradients(self.network.to(memory_format=torch.channels_last))
        if self.train_stages and (frozen_stages := list(network.feature_info)[: -self.train_stages]):
            # Freeze all modules, in definition order, up to the end of the last frozen stage.
            modules, last_stage = list(network.modules()), network.get_submodule(frozen_stages[-1]["module"])
            self.freeze_modules(modules[: modules.index(list(last_stage.modules())[-1]) + 1])

    def forward(self, batch: Tensor) -> Tensor:
        """Map `batch`, uint8 of shape [batch, size, size, 3], to [batch, width]."""
        return self._encode_pixels(self._standardize_pixels(batch))

    def forward_tokens(self, batch: Tensor) -> tuple[Tensor, Tokens]:
        """Return the encoding, and the last stage's patches in row-major order as tokens."""
        pixels = self._standardize_pixels(batch)
        output, stages = self.network.forward_intermediates(pixels, indices=self.stages or 1)
        patches = stages[-1].flatten(2).transpose(1, 2)
        pooled = self._pool_stages(output, stages) if self.stages else self.network.forward_head(output)
        return pooled, Tokens(patches, torch.ones_like(patches[:, :, 0], dtype=torch.bool))

    def _standardize_pixels(self, batch: Tensor) -> Tensor:
        return torch.addcmul(self.offset, batch.permute(0, 3, 1, 2).float(), self.gain)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        if not self.stages:
            return self.network(pixels)
        return self._pool_stages(*self.network.forward_intermediates(pixels, indices=self.stages))

    def _pool_stages(self, output: Tensor, stages: list[Tensor]) -> Tensor:
        if output.shape[2:] == stages[-1].shape[2:] and output.shape[1] > stages[-1].shape[1]:
            stages.append(output)
        # The channels-last view matches the memory layout.
        band_means = (pool_bands(stage.permute(0, 2, 3, 1), self.bands) for stage in stages)
        return torch.cat([means.transpose(1, 2).flatten(1) for means in band_means], 1)
