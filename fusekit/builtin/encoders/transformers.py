"""Text and image models from the `transformers` library."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor, nn

from fusekit import ConfigError, State, Tokens
from fusekit.builtin.encoders import pretrained
from fusekit.builtin.encoders.backbone import BackboneEncoder
from fusekit.builtin.encoders.pooling import pool_bands, pool_tokens
from fusekit.builtin.encoders.transformers_preparation import TransformersPreparation
from fusekit.builtin.hub import HubFiles, ModelFiles


def _resolve_local_model(model: str | Path) -> str | Path:
    """Convert a local `model` to a `Path`, which the config resolves and the cache checks for changes."""
    return Path(model) if str(model).startswith((".", "~")) or Path(model).is_dir() else model


class Transformers(BackboneEncoder):
    """A pretrained text or image model from the Hugging Face Hub or a local directory.

    The run stores the model's config, tokenizer and weights, so it loads offline. Only safetensors weights
    are read, and remote code is never run.

    Args:
        model: A Hub repository, such as `sentence-transformers/all-MiniLM-L6-v2`, or a directory, such as
            `./my-model`.
        revision: A branch, tag or commit of the Hub repository.
        takes: The model's input modality: `text` or `image`.
        max_length: The maximum number of tokens per text, capped at the model's limit.
        size: The side length in pixels of the square input. Defaults to the model's input size.
        pooling: The `mean` over all tokens, or the first token, `cls`. Defaults to the model's pooling: the
            pooled output of an image or two-tower model, the pooling and dense layers of a
            sentence-transformers model (without normalization), and otherwise the mean.
        layers: For an image, the 1-based indices of the layers whose patches are normalized, averaged and
            prepended to the pooled output.
        bands: Average each of `layers` over this many horizontal bands, which preserves the page layout.
        train_layers: Train only this many final layers. By default the whole model is trained.
    """

    cache_version = 1
    mean: Tensor
    spread: Tensor

    def __init__(
        self,
        *,
        model: Annotated[str | Path, AfterValidator(_resolve_local_model)],
        revision: str | None = None,
        takes: Literal["text", "image"] = "text",
        max_length: Annotated[int, Field(ge=4)] = 256,
        size: Annotated[int, Field(ge=16, le=2048)] | None = None,
        pooling: Literal["mean", "cls"] | None = None,
        layers: tuple[PositiveInt, ...] = (),
        bands: PositiveInt = 1,
        train_layers: PositiveInt | None = None,
    ) -> None:
        super().__init__(TransformersPreparation(takes=takes, max_length=max_length))
        if layers and takes != "image":
            raise ValueError(f'layers={list(layers)} requires takes = "image". Set it, or remove layers.')
        if bands > 1 and not layers:
            raise ValueError(f"bands={bands} requires layers, which is empty. Set layers, or remove bands.")
        is_local = isinstance(model, Path) or Path(model).is_absolute()
        if revision and is_local:
            raise ValueError(f'revision is "{revision}", but model is a local directory. Remove revision.')
        self.files = ModelFiles(model) if is_local else HubFiles(str(model), revision)
        self.layers, self.bands = layers, bands
        self.model, self.max_length, self.size = str(model), max_length, size
        self.pooling: str | None = pooling
        self.train_layers = train_layers

    @property
    def needs_data(self) -> bool:
        return False

    def version(self) -> str:
        return ", ".join(f"{name} {version(name)}" for name in ("transformers", "tokenizers"))

    def check(self) -> None:
        pretrained.fetch_config(self.files, self.takes)

    def download(self) -> None:
        _, _, dense_layers = self._fetch_architecture()
        pretrained.download_preprocessor(self.files, self.takes)
        pretrained.download_dense_weights(self.files, dense_layers)
        pretrained.download_weights(self.files)

    def fit(self, values: Sequence[Any]) -> State:
        config, pooling, dense_layers = self._fetch_architecture()
        if self.takes == "text":
            preprocessing = pretrained.fetch_tokenizer(self.files, config, self.max_length, pooling)
        else:
            preprocessing = pretrained.fetch_pixel_settings(self.files, self.size)
        return {"config": config, "pooling": pooling, "dense": dense_layers, **preprocessing}

    def _fetch_architecture(self) -> tuple[State, list[str], list[State]]:
        """Return the model's config, its pooling modes and the settings of its dense layers."""
        config = pretrained.fetch_config(self.files, self.takes)
        pooling = [self.pooling] if self.pooling else pretrained.fetch_pooling(self.files, config, self.takes)
        skip_dense = self.pooling or pooling == [pretrained.MODEL_POOLING]
        return config, pooling, [] if skip_dense else pretrained.fetch_dense_layers(self.files)

    def setup(self, state: State) -> None:
        super().setup(state)
        self.config = state["config"]
        # A state of run format 1 has no "pooling" key, and was trained with `fallback_pooling`.
        self.pooling_modes: list[str] = state.get("pooling", [])
        self.network = pretrained.build_network(self.config, self.takes, self.pooling_modes)
        self.dense_layers = state.get("dense", [])
        self.dense = pretrained.build_dense_layers(self.dense_layers)
        self.forward_options = {"output_hidden_states": True} if self.layers else {}
        if self.takes == "image":
            for name in ("mean", "spread"):
                self.register_buffer(name, torch.tensor(state[name]).reshape(-1, 1, 1), persistent=False)
            if self.size and "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters:
                self.forward_options["interpolate_pos_encoding"] = True
        weights = dict(self.network.named_parameters())
        has_cls_token = any("cls_token" in name for name in weights)
        self.fallback_pooling = self.pooling or ("cls" if has_cls_token else "mean")
        for name, weight in weights.items():
            if "mask_token" in name:  # Used in pretraining only.
                weight.requires_grad_(False)
        self.width, self.token_width = self._infer_widths()
        if self.train_layers:
            self._freeze_early_layers(self.train_layers)
        self.train(self.training)

    def load_pretrained(self) -> None:
        self.network.load_state_dict(
            pretrained.fetch_weights(self.files, self.config, self.takes, self.pooling_modes)
        )
        self.dense.load_state_dict(pretrained.fetch_dense_weights(self.files, self.dense_layers))
        self.origin = self.files.origin

    def describe(self, texts: Sequence[str]) -> np.ndarray | None:
        if self.takes != "image" or not (self._uses_pooler and pretrained.has_two_towers(self.config)):
            return None
        vectors = pretrained.embed_descriptions(self.files, self.config, list(texts) or [""])
        return None if vectors is None else vectors[: len(texts)]

    @property
    def _uses_pooler(self) -> bool:
        return self.pooling_modes == [pretrained.MODEL_POOLING]

    def forward(self, batch: Any) -> Tensor:
        """Map the collated `batch` to encodings of shape [batch, width]."""
        return self.forward_tokens(batch)[0]

    def forward_tokens(self, batch: Any) -> tuple[Tensor, Tokens]:
        """Return the encoding, and the last hidden states as tokens."""
        if self.takes == "image":
            batch = {"pixel_values": (batch.permute(0, 3, 1, 2) - self.mean) / self.spread}
        output = self.network(**batch, **self.forward_options)
        layer_features = [
            self._pool_layer(output.hidden_states, layer, batch["pixel_values"]) for layer in self.layers
        ]
        states, mask = output.last_hidden_state, batch.get("attention_mask")
        pooled = torch.cat([*layer_features, self.dense(self._pool_output(output, mask))], dim=1)
        if states.ndim == 4:
            states = states.flatten(2).transpose(1, 2)
        if mask is None:
            mask = torch.ones_like(states[:, :, 0])
        return pooled, Tokens(states, mask.bool())

    def _pool_output(self, output: Any, mask: Tensor | None) -> Tensor:
        if self._uses_pooler and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:  # A convolutional model's [batch, width, rows, columns].
            return states.mean(dim=(2, 3))
        if mask is None:
            mask = torch.ones_like(states[:, :, 0], dtype=torch.long)
        modes = [] if self._uses_pooler else self.pooling_modes
        return torch.cat(
            [pool_tokens(states, mask, mode) for mode in modes or [self.fallback_pooling]], dim=1
        )

    def _pool_layer(self, hidden_states: Sequence[Tensor], layer: int, pixels: Tensor) -> Tensor:
        """Pool the patches of `layer` to [batch, bands * width], with the top band first."""
        if layer >= len(hidden_states):
            raise ConfigError(
                f'layers includes {layer}, but "{self.model}" has {len(hidden_states) - 1} layers. Lower it.'
            )
        states = hidden_states[layer]
        if states.ndim == 4:
            grid = states.permute(0, 2, 3, 1)
        else:
            rows, columns = (side // self.network.config.patch_size for side in pixels.shape[2:])
            while rows * columns > states.shape[1]:  # Swin halves its grid from stage to stage.
                rows, columns = (rows + 1) // 2, (columns + 1) // 2
            # Class and register tokens come before the patches.
            grid = states[:, -rows * columns :].unflatten(1, (rows, columns))
        return pool_bands(nn.functional.layer_norm(grid, grid.shape[3:]), self.bands).flatten(1)

    def _infer_widths(self) -> tuple[int, int]:
        """Return the encoding and token widths from a forward pass, since their config keys vary."""
        blank = Image.new("L", (8, 8)) if self.takes == "image" else ""
        self.network.eval()
        try:
            with torch.no_grad(), pretrained.silence_transformers():
                pooled, tokens = self.forward_tokens(self.collate([self.prepare(blank)]))
                return pooled.shape[1], tokens.values.shape[2]
        except (ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise ConfigError(
                f'the transformers model "{self.model}" fails with takes = "{self.takes}": '
                f"{str(error).rstrip('.')}. Choose another model{', or size' if self.size else ''}."
            ) from error

    def _freeze_early_layers(self, trainable_count: int) -> None:
        module_lists = [module for module in self.network.modules() if isinstance(module, nn.ModuleList)]
        layers: Any = max(
            module_lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=[]
        )
        if trainable_count > len(layers):
            raise ConfigError(
                f'train_layers is {trainable_count}, but "{self.model}" has {len(layers)} layers. Lower it.'
            )
        # `modules()` yields modules in execution order, with a parent before its children.
        modules = list(self.network.modules())
        self.freeze_modules(modules[: modules.index(layers[-trainable_count])])
