"""Expand a `[sweep]` table and `--vary` into trials."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from fusekit.core.config.layers import ConfigLayers, Overrides, parse_override, parse_value
from fusekit.core.config.resolve import add_error_origin, build_layers
from fusekit.core.config.schema import ConfigSection
from fusekit.core.errors import ConfigError
from fusekit.core.options import OptionError, validate_model
from fusekit.evaluation.variants import FOLD_KEY, SEED_KEY, flatten_table, format_settings

MAX_TRIALS = 2000

Vary = Mapping[str, Iterable[Any]] | Iterable[str]
"""`{"head.hidden": [0, 512]}`, or `["head.hidden=0,512"]` as on the command line."""


class SweepSection(ConfigSection):
    seeds: PositiveInt | None = None
    """The number of seeds per variant, counting up from `train.seed`."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """The number of cross-validation folds, over the pooled data."""
    baseline: str | None = None
    """The variant that the others are tested against. Defaults to the first."""
    vary: dict[str, Any] = {}  # noqa: RUF012
    """Lists of values by config key. Their Cartesian product is the grid."""
    variants: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    """Named config overrides, which are crossed with the grid of `vary`."""


@dataclass(frozen=True)
class SweepTrial:
    """One run of a sweep. `layers` is its variant's config, and `overrides` its seed and fold."""

    directory_name: str
    variant: str
    layers: ConfigLayers
    overrides: dict[str, int]


def parse_vary(text: str) -> tuple[str, list[Any]]:
    """Parse `a.b=1,[2,3]` into a key and values, ignoring commas inside brackets, braces or quotes."""
    key, equals, value_text = (part.strip() for part in text.partition("="))
    if not equals or not all(key.split(".")):
        raise ConfigError(f'--vary: "{text}" is not KEY=V1,V2. Write it like fusion.kind=concat,gated.')
    values, fragments = [], []
    for fragment in value_text.split(","):
        fragments.append(fragment)
        if not (candidate := ",".join(fragments).strip()):
            raise ConfigError(f'--vary: "{text}" has an empty value. Leave no space after a comma.')
        if (value := parse_value(candidate)) != candidate or candidate[0] not in "[{\"'":
            values.append(value)
            fragments = []
    if fragments:
        raise ConfigError(f"--vary: {key}: {candidate} is not a TOML value. Check its brackets and quotes.")
    return key, values


def expand_trials(
    layers: ConfigLayers,
    vary: Vary,
    overrides: Overrides,
    settings: Mapping[str, Any],
    *,
    name: str,
    has_data: bool,
) -> tuple[list[SweepTrial], str | None]:
    """Return the trials and the baseline name, if any. `settings` override keys of the `[sweep]` table."""
    layers = layers.copy()
    table, origin = layers.pop_table("sweep")
    cli_settings = {key: value for key, value in settings.items() if value is not None}
    layers.origins |= {("sweep", key): None for key in cli_settings}
    fixed_values = dict(overrides if isinstance(overrides, Mapping) else map(parse_override, overrides))
    cli_grid = _parse_grid(vary, fixed_values)
    try:
        section: SweepSection = validate_model(SweepSection, table | cli_settings, ("sweep",))
        file_grid = flatten_table(section.vary)
        grid = {key: values for key, values in file_grid.items() if key not in fixed_values} | cli_grid
        _check_grid(grid)
    except OptionError as error:
        raise add_error_origin(error, layers) from None
    # Arguments override the file, so the two settings conflict only if they have the same origin.
    if SEED_KEY in grid and section.seeds and (SEED_KEY in cli_grid) == ("seeds" in cli_settings):
        raise ConfigError(f"both the number of seeds and the values of {SEED_KEY} are given. Drop one.")
    listed_seeds = grid.pop(SEED_KEY, None)
    seeds = [] if "seeds" in cli_settings or not listed_seeds else listed_seeds
    seed_count = len(seeds) or section.seeds or 1
    variant_count = (len(section.variants) or 1) * math.prod(map(len, grid.values()))
    trial_count = variant_count * seed_count * (section.folds or 1)
    if trial_count > MAX_TRIALS:
        raise ConfigError(f"{trial_count:,} trials are over the limit of {MAX_TRIALS:,}. Vary fewer values.")
    if not (grid or section.variants or section.seeds or section.folds or seeds):
        raise ConfigError("nothing to sweep. Pass --vary, --seeds or --folds, or add a [sweep] table.")

    base = build_layers(layers, fixed_values, has_data=has_data)
    variants = []
    for (title, changes), values in product((section.variants or {"": {}}).items(), product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        variant = base.copy()
        variant.apply_overrides(flatten_table(changes), origin)
        variant.apply_overrides({key: value for key, value in point.items() if key not in cli_grid}, origin)
        variant.apply_overrides(fixed_values | {key: point[key] for key in point if key in cli_grid})
        variants.append((", ".join(filter(None, [title, format_settings(point)])) or name, variant))
    folds = [{"data.folds": section.folds, FOLD_KEY: index} for index in range(section.folds or 0)] or [{}]
    # Seed-major order gives every variant a result even if the sweep is interrupted.
    trials = []
    for seed_index, fold, (index, (title, variant)) in product(
        range(seed_count), folds, enumerate(variants, 1)
    ):
        seed = seeds[seed_index] if seeds else _get_first_seed(variant) + seed_index
        fold_suffix = f"-fold{fold[FOLD_KEY]}" if fold else ""
        directory_name = f"{index:02}-{_slugify_name(title)}-seed{seed}{fold_suffix}"
        trial_overrides: dict[str, Any] = {SEED_KEY: seed, **fold}
        trials.append(SweepTrial(directory_name, title, variant, trial_overrides))
    return trials, section.baseline


def _parse_grid(vary: Vary, fixed_values: Mapping[str, Any]) -> dict[str, Any]:
    grid: dict[str, Any] = {}
    vary = [vary] if isinstance(vary, str) else vary
    for key, values in vary.items() if isinstance(vary, Mapping) else map(parse_vary, vary):
        if key in grid or key in fixed_values:
            raise ConfigError(f"--vary: {key} is given twice. Put all of its values in one --vary.")
        grid[key] = list(values) if isinstance(values, tuple | range) else values
    return grid


def _check_grid(grid: Mapping[str, Any]) -> None:
    for key, values in grid.items():
        config_key = ("sweep", "vary", *key.split("."))
        if not isinstance(values, list) or not values:
            raise OptionError(config_key, f"write a list of the values to try, not {values!r}.")
        if key in (FOLD_KEY, "data.folds"):
            raise OptionError(config_key, "folds are not variants. Pass --folds, or set sweep.folds.")
        if key == SEED_KEY and not all(
            type(seed) is int and seed >= 0 and values.count(seed) == 1 for seed in values
        ):
            raise OptionError(config_key, "write different whole numbers, from 0 up.")


def _get_first_seed(layers: ConfigLayers) -> int:
    train = layers.values.get("train")
    seed = train.get("seed", 0) if isinstance(train, dict) else 0
    if type(seed) is not int:
        raise add_error_origin(OptionError(("train", "seed"), f"write a whole number, not {seed!r}."), layers)
    return seed


def _slugify_name(name: str) -> str:
    """Reduce `name` to letters, digits and hyphens, which prevents path traversal."""
    short_keys = re.sub(r"[\w.]+\.(?=\w+=)", "", name.lower())  # fusion.kind=late -> kind=late
    return "-".join(re.findall(r"[a-z0-9]+", short_keys))[:60].strip("-") or "x"
