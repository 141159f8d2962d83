"""Loading of a run's ONNX graphs. This module does not import torch."""

import pkgutil
from copy import deepcopy
from typing import Any

from fusekit.core.config.resolve import BaseConfig
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.contracts import State
from fusekit.core.options import get_option_schema
from fusekit.core.preparation_loader import build_preparation
from fusekit.core.registry import get_plugin_registry
from fusekit.inference.backends.onnx_graph import OnnxGraph
from fusekit.inference.backends.onnx_network import OnnxBranch, OnnxNetwork
from fusekit.inference.backends.onnx_session import describe_missing_runtime
from fusekit.inference.run.directory import GRAPHS_FILE, WEIGHTS_FILE, Run

HEAD_PREFIX = "top."


def get_encoder_prefix(branch_index: int) -> str:
    """Return the prefix of the saved weight keys of the encoder at `branch_index`."""
    return f"encoders.{branch_index}.encoder."


def extract_network_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the part of `config` that determines the graphs, which excludes word vector options."""
    table = deepcopy({name: config.get(name, {}) for name in ("branches", "fusion", "head")})
    entries = [registration.entry for registration in get_plugin_registry().list_registrations("encoders")]
    preparations = {entry.name: entry.preparation for entry in entries}
    for branch in table["branches"].values():
        encoder = branch.get("encoder", {})
        if preparation := preparations.get(encoder.get("kind")):
            for name in get_option_schema(pkgutil.resolve_name(preparation)).nested_registries:
                encoder.pop(name, None)
    return table


class SavedGraphs:
    """The graphs of `run` that are valid for `config`.

    Attributes:
        unsupported_reason: Why ONNX Runtime cannot run the whole network, or `None` if it can.
    """

    def __init__(self, run: Run, config: BaseConfig) -> None:
        self.run, self.config = run, config
        self.content: State = {"branches": {}}
        self.unsupported_reason = describe_missing_runtime()
        if self.unsupported_reason:
            return
        if run.manifest.format == 1:
            self.unsupported_reason = "it was trained by an earlier fusekit"
        elif (content := run.read_graphs())["config"] != extract_network_config(config.to_dict()):
            self.unsupported_reason = "its network's config has changed since training"
        else:
            self.content, self.unsupported_reason = content, content["obstacle"]

    def load_branches(self, states: dict[str, State]) -> dict[str, OnnxBranch]:
        """Load the branches that have a graph, given their fitted `states`."""
        branches, tables = {}, self.config.to_dict()["branches"]
        for name, saved in self.content["branches"].items():
            options, state, key = tables[name]["encoder"], states[name], ("branches", name, "encoder")
            preparation = build_preparation(options, state, self.config.resolve_path, key)
            if preparation is None:
                raise FusekitError(
                    f'the encoder "{options["kind"]}" no longer declares a preparation. Use --engine torch.'
                )
            graph = self._load_graph(saved["graph"], saved["prefix"], state)
            branches[name] = OnnxBranch(
                name, saved["inputs"], options, preparation, graph, saved["prepared_key"]
            )
        return branches

    def load_network(self, states: dict[str, State]) -> OnnxNetwork:
        head_graph = self._load_graph(self.content["top"], HEAD_PREFIX, {})
        return OnnxNetwork(self.load_branches(states), head_graph, len(self.run.labels))

    def _load_graph(self, record: State, prefix: str, state: State) -> OnnxGraph:
        try:
            return OnnxGraph(record, self.run.weights(prefix), state)
        except KeyError as error:
            cause = ValueError(f"it lacks the tensor {error}, which {GRAPHS_FILE} requires")
            raise self.run.make_read_error(WEIGHTS_FILE, cause) from None
