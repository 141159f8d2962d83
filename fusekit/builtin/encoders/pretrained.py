"""Loading of a `transformers` model's config, tokenizer and weights, without running remote code."""

import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import nn

from fusekit import ConfigError, FusekitError, State, summarize_error
from fusekit.builtin.hub import ModelFiles, silence_hub, silence_logger

logger = logging.getLogger(__name__)

TOWER_ATTRIBUTES = {"text": "text_model", "image": "vision_model"}
INPUT_ARGUMENTS = {"text": "input_ids", "image": "pixel_values"}
# Each of these can make the library fetch and run code.
UNSAFE_KEYS = ("auto_map", "_implementation", "_implementation_internal", "quantization_config", "_kernels")
# The flags of a sentence-transformers pooling config, in concatenation order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
TOKENIZER_CONFIG_FILES: tuple[str, ...] = ("tokenizer_config.json", "special_tokens_map.json")
# The source files of a tokenizer, if the model has no tokenizer.json.
VOCABULARY_FILES = (
    *("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "bpe.codes"),
    *("spiece.model", "spm.model", "sentencepiece.bpe.model", "sentencepiece.model", "tokenizer.model"),
)
ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}
DENSE_WEIGHTS = "dense layers (which the encoder's pooling option skips)"
MODEL_POOLING = "model"
"""The pooling mode that selects the model's `pooler_output`."""


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress the warnings, logging and progress bars of `transformers` within the block."""
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        with warnings.catch_warnings(action="ignore"), silence_hub(), silence_logger("transformers"):
            yield
    finally:
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def _translate_errors(part: str, model: ModelFiles) -> Iterator[None]:
    """Convert any exception in the block to a `FusekitError` that names `part` and `model`."""
    try:
        with silence_transformers():
            yield
    except FusekitError:
        raise
    except Exception as error:  # The library raises many exception types for an unusable model.
        raise FusekitError(
            f'cannot load the {part} of the transformers model "{model.name}": {summarize_error(error)}.'
        ) from error


def _load_pretrained(part: str, loader: Any, model: ModelFiles, **options: Any) -> Any:
    """Call `loader.from_pretrained` offline on `model.directory`, which must already contain the files."""
    with _translate_errors(part, model):
        return loader.from_pretrained(
            model.directory, trust_remote_code=False, local_files_only=True, **options
        )


def download_weights(model: ModelFiles) -> None:
    """Fetch the safetensors weights, with all shards of a large model."""
    with _translate_errors("safetensors weights", model):
        path = _require_file(model, "model.safetensors", "model.safetensors.index.json")
        if path.suffix == ".json":
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                _require_file(model, shard)


def _require_file(model: ModelFiles, *filenames: str) -> Path:
    if path := model.fetch_file(*filenames):
        return path
    raise FileNotFoundError(f"it has no {filenames[0]}")


def download_preprocessor(model: ModelFiles, takes: str) -> None:
    """Fetch the files of the image processor if `takes` is "image", and otherwise those of the tokenizer."""
    if takes == "image":
        model.fetch_file("preprocessor_config.json", "processor_config.json")
        return
    for filename in TOKENIZER_CONFIG_FILES + (() if model.fetch_file("tokenizer.json") else VOCABULARY_FILES):
        model.fetch_file(filename)


def _load_tokenizer(model: ModelFiles) -> Any:
    download_preprocessor(model, "text")
    return _load_pretrained("tokenizer", transformers.AutoTokenizer, model)


def _get_model_class(config: Any) -> Any:
    network: Any = transformers.MODEL_MAPPING.get(type(config), None)
    return network[0] if isinstance(network, tuple) else network


def fetch_config(model: ModelFiles, takes: str) -> State:
    """Return the model's config. Raise `ConfigError` if the model does not accept the modality `takes`."""
    if not model.origin and not model.directory.is_dir():
        raise ConfigError(f'the transformers model "{model.name}" is not a directory. Correct model.')
    model.fetch_file("config.json")
    config = _load_pretrained("config", transformers.AutoConfig, model)
    network = _get_model_class(config)
    accepted = inspect.signature(network.forward).parameters if network else {}
    kinds = [kind for kind, name in INPUT_ARGUMENTS.items() if name in accepted]
    if takes not in kinds:
        remedy = f'Set takes = "{kinds[0]}" on the encoder.' if kinds else "Choose a text or image model."
        raise ConfigError(f'the transformers model "{model.name}" does not take {takes}. {remedy}')
    return _sanitize_config(json.loads(config.to_json_string(use_diff=False)))


def has_two_towers(config: State) -> bool:
    return "text_config" in config and "vision_config" in config


def _is_siglip(config: State) -> bool:
    """Return whether `config` is SigLIP's, which expects lowercase text padded to full length, unmasked."""
    return config["model_type"].startswith("siglip")


def fetch_pooling(model: ModelFiles, config: State, takes: str) -> list[str]:
    """Return the pooling modes that the model was trained with. Their outputs are concatenated."""
    if takes == "image" or has_two_towers(config):
        return [MODEL_POOLING]
    with _translate_errors("pooling config", model):
        for module in _fetch_modules(model):
            if module["type"].endswith(".Pooling"):
                settings = _fetch_json(model, f"{module['path']}/config.json")
                flagged = [mode for flag, mode in POOLING_FLAGS.items() if settings.get(flag)]
                modes = settings.get("pooling_mode") or flagged or "mean"
                modes = [modes] if isinstance(modes, str) else modes
                if not set(modes) <= set(POOLING_FLAGS.values()):
                    raise ValueError(f"the pooling {modes} is unknown, so set the encoder's pooling")
                return modes
    return ["mean"]


def fetch_dense_layers(model: ModelFiles) -> list[State]:
    """Return the settings of the dense layers that follow a sentence-transformers model's pooling."""
    with _translate_errors("dense layers", model):
        modules = _fetch_modules(model)
        paths = [module["path"] for module in modules if module["type"].endswith(".Dense")]
        return [_fetch_json(model, f"{path}/config.json") | {"path": path} for path in paths]


def build_dense_layers(layers: Sequence[State]) -> nn.Sequential:
    """Build a linear layer and an activation for each of `layers`."""
    dense = nn.Sequential()
    for layer in layers:
        activation = layer.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ACTIVATIONS:
            raise ConfigError(
                f"the activation {activation} is unknown. Set the encoder's pooling to skip it."
            )
        dense.append(nn.Linear(layer["in_features"], layer["out_features"], layer.get("bias", True)))
        dense.append(ACTIVATIONS[activation]())
    return dense


def download_dense_weights(model: ModelFiles, layers: Sequence[State]) -> list[Path]:
    """Fetch the weights file of each of `layers`, and return the paths."""
    with _translate_errors(DENSE_WEIGHTS, model):
        return [_require_file(model, f"{layer['path']}/model.safetensors") for layer in layers]


def fetch_dense_weights(model: ModelFiles, layers: Sequence[State]) -> dict[str, torch.Tensor]:
    """Return the pretrained state dict of the module that `build_dense_layers` builds."""
    with _translate_errors(DENSE_WEIGHTS, model):
        return {
            name.replace("linear", str(2 * index)): weight
            for index, path in enumerate(download_dense_weights(model, layers))
            for name, weight in load_file(path).items()
        }


def _fetch_json(model: ModelFiles, filename: str) -> Any:
    return json.loads(_require_file(model, filename).read_bytes())


def _fetch_modules(model: ModelFiles) -> list[State]:
    """Return a sentence-transformers model's modules, or none for any other model."""
    return _fetch_json(model, "modules.json") if model.fetch_file("modules.json") else []


def fetch_tokenizer(model: ModelFiles, config: State, max_length: int, pooling: list[str]) -> State:
    """Return the serialized tokenizer, truncating at `max_length` tokens or at the model's limit."""
    tokenizer = _load_tokenizer(model)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Without tokenizer files, the library builds a tokenizer with an empty vocabulary.
    if backend is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FusekitError(
            f'the transformers model "{model.name}" has no tokenizer.json. Save one beside it.'
        )
    positions = config.get("text_config", config).get("max_position_embeddings") or max_length
    limit = min(max_length, tokenizer.model_max_length, positions)
    if limit < max_length:
        logger.info("%s reads at most %d tokens of a page.", model.name, limit)
    backend.no_padding()
    backend.enable_truncation(limit)
    if _is_siglip(config) and pooling == [MODEL_POOLING]:
        backend.enable_padding(length=positions, pad_id=tokenizer.pad_token_id)
        backend.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        )
    return {"tokenizer": backend.to_str(), "padding": tokenizer.pad_token_id or 0}


def fetch_pixel_settings(model: ModelFiles, size: int | None) -> State:
    """Return the image size, resampling filter and pixel statistics. `size` overrides the model's size."""
    download_preprocessor(model, "image")
    settings = _load_pretrained("image processor", transformers.AutoImageProcessor, model).to_dict()
    model_size = (settings.get("do_center_crop") and settings.get("crop_size")) or settings.get("size") or {}
    default_size = model_size.get("shortest_edge") or 224
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    return {
        "size": [size or model_size.get(axis) or default_size for axis in ("width", "height")],
        "resample": int(settings.get("resample", 3)),
        "mean": (torch.tensor(mean) / scale).tolist(),
        "spread": (torch.tensor(std) / scale).tolist(),
    }


def build_network(config: State, takes: str, pooling: list[str]) -> Any:
    """Build the submodule that encodes the modality `takes`, with zero weights and no download."""
    with silence_transformers():
        model_config = transformers.AutoConfig.for_model(**_sanitize_config(config))
        with torch.device("meta"):
            full_model = transformers.AutoModel.from_config(
                model_config, trust_remote_code=False, dtype=torch.float32
            )
        encoder = _extract_encoder(full_model, takes, pooling).to_empty(device="cpu")
        for weight in encoder.parameters():
            # `np.zeros` allocates lazily, so it costs no time or memory until it is written to.
            weight.data = torch.from_numpy(np.zeros(weight.shape, np.float32))
        # As in `from_pretrained`, `initialize_weights` then fills only buffers, such as position ids.
        for weight in full_model.parameters():
            weight._is_hf_initialized = True
        full_model.initialize_weights()
    return encoder


def fetch_weights(
    model: ModelFiles, config: State, takes: str, pooling: list[str]
) -> dict[str, torch.Tensor]:
    """Return the pretrained state dict of the module that `build_network` builds."""
    return _fetch_tower(model, config, takes, pooling)[1].state_dict()


@torch.no_grad()
def embed_descriptions(model: ModelFiles, config: State, texts: Sequence[str]) -> np.ndarray | None:
    """Embed `texts` with a two-tower model, in the space of its vision tower's pooled output."""
    full_model, _ = _fetch_tower(model, config, "text", [MODEL_POOLING])
    if not hasattr(full_model, "get_text_features"):
        return None
    tokenizer = _load_tokenizer(model)
    is_siglip = _is_siglip(config)
    rows = []
    for text in texts:
        tokens = tokenizer(
            text.lower() if is_siglip else text,
            padding="max_length" if is_siglip else False,
            truncation=True,
            max_length=config["text_config"]["max_position_embeddings"],
            return_tensors="pt",
        )
        rows.append(full_model.get_text_features(input_ids=tokens["input_ids"]).pooler_output)
    vectors = nn.functional.normalize(torch.cat(rows))
    # CLIP compares in a projected space. Applying the transposed projection preserves dot products.
    projection = getattr(full_model, "visual_projection", None)
    return (vectors if projection is None else vectors @ projection.weight).numpy()


def _fetch_tower(model: ModelFiles, config: State, takes: str, pooling: list[str]) -> tuple[Any, Any]:
    """Load the pretrained model without the other modality's tower. Return it and its encoder submodule."""
    with silence_transformers():
        model_class = _get_model_class(transformers.AutoConfig.for_model(**_sanitize_config(config)))

    def initialize_tower(self: Any, *args: Any, **options: Any) -> None:
        model_class.__init__(self, *args, **options)
        for kind, tower in TOWER_ATTRIBUTES.items():
            if kind != takes and hasattr(self, tower) and hasattr(self, TOWER_ATTRIBUTES[takes]):
                delattr(self, tower)

    # The library builds on the meta device, and then reads only the weights of existing parameters.
    namespace = {"__init__": initialize_tower, "__module__": model_class.__module__}
    loader = type(model_class.__name__, (model_class,), namespace)
    download_weights(model)
    options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
    full_model, loading_info = _load_pretrained("safetensors weights", loader, model, **options)
    parameters = full_model.state_dict(keep_vars=True)
    encoder = _extract_encoder(full_model, takes, pooling)
    missing_ids = {id(parameters[name]) for name in loading_info["missing_keys"] if name in parameters}
    for name, weight in encoder.state_dict(keep_vars=True).items():
        # A remaining pooler is only a normalization layer, whose initial values are valid.
        if id(weight) in missing_ids and "mask_token" not in name and not name.startswith("pooler."):
            raise FusekitError(f'the weights of "{model.name}" lack {name}. Choose a complete checkpoint.')
    return full_model, encoder


def _extract_encoder(model: Any, takes: str, pooling: list[str]) -> Any:
    is_seq2seq = model.config.is_encoder_decoder
    encoder = model.get_encoder() if is_seq2seq else getattr(model, TOWER_ATTRIBUTES[takes], model)
    if "add_pooling_layer" in inspect.signature(type(encoder).__init__).parameters:
        pooler = getattr(encoder, "pooler", None)
        # ViT's and BERT's dense pooler belongs to a pretraining task, and many checkpoints omit it.
        layers = pooler.modules() if isinstance(pooler, nn.Module) else ()
        if any(isinstance(layer, nn.Linear) for layer in layers) or pooling != [MODEL_POOLING]:
            encoder.pooler = None
    return encoder


def _sanitize_config(config: State) -> State:
    return {
        key: _sanitize_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith((*UNSAFE_KEYS, "_name_or_path"))
    }
