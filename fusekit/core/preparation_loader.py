"""Build an encoder's `Preparation` from its config table, without importing the encoder or torch."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.preparation import Preparation
from fusekit.core.options import ConfigKey, PathResolver, create_spec, get_option_schema
from fusekit.core.registry import get_plugin_registry


def load_preparation(encoder: Mapping[str, Any], state: State, folder: Path) -> Preparation | None:
    """Build the preparation of a saved encoder, or return `None` if its `Entry` declares none.

    Args:
        encoder: The encoder's `kind` and options, from the run's config.
        state: The branch's fitted state.
        folder: The run directory, against which relative paths are resolved.
    """
    return build_preparation(encoder, state, lambda _, path: folder / path)


def build_preparation(
    encoder: Mapping[str, Any], state: State, resolve_path: PathResolver, key: ConfigKey = ()
) -> Preparation | None:
    """Build the preparation of the `encoder` table at `key`, resolving its paths with `resolve_path`."""
    registration = get_plugin_registry().get_registration("encoders", encoder["kind"])
    if not registration.entry.preparation:
        return None
    component = pkgutil.resolve_name(registration.entry.preparation)
    fields = get_option_schema(component).model.model_fields
    values = {name: encoder[name] for name in fields if name in encoder}
    preparation = create_spec(registration, component, values, key, resolve_path).build()
    preparation.setup(state)
    return preparation
