"""The linear head whose weights the ridge solver computes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusekit.core.config.resolve import Config
from fusekit.core.interfaces.tasks import Task


def has_closed_form(config: Config, task: Task) -> bool:
    """Return whether `config` leaves the solver on `auto` and describes a linear least-squares model."""
    train = config.settings.train
    is_auto = train.optimizer == "auto" and train.l2 is None and train.cross_validation > 0
    is_linear = config.fusion.kind == "concat" and not config.settings.head.hidden
    if not (is_auto and is_linear and task.least_squares):
        return False
    specs = (branch.adapter for branch in config.get_active_branches().values() if branch.adapter)
    return not any(list(spec.build(in_width=1, out_width=None).parameters()) for spec in specs)


class RidgeHead(nn.Module):
    """One linear layer per branch subset, so that no output depends on the weights of an absent branch.

    Attributes:
        patterns: [subsets, branches] binary membership matrix. The first subset contains every branch.
        weight: [subsets, width + 1, outputs]. The last row of each subset is the bias.
        columns: Indices into the concatenated encodings that zero-shot classification reads.
        names: [columns + 1, outputs] zero-shot weights from the class names. The last row is the bias.
    """

    def __init__(self, branches: Sequence[str], width: int, outputs: int) -> None:
        super().__init__()
        self.branches = list(branches)
        self.patterns = nn.Buffer(torch.ones(1, len(branches)))
        self.weight = nn.Parameter(torch.zeros(1, width + 1, outputs))
        self.columns = nn.Buffer(torch.zeros(1, dtype=torch.int64))
        self.names = nn.Buffer(torch.zeros(2, outputs))
        self.register_load_state_dict_pre_hook(RidgeHead._resize_tensors)

    def _resize_tensors(self, state_dict: Mapping[str, Tensor], prefix: str, *_: object) -> None:
        """Match each tensor's first dimension to `state_dict`: training determines it, not the config."""
        for name in ("patterns", "weight", "columns", "names"):
            if (saved := state_dict.get(prefix + name)) is not None:
                tensor = getattr(self, name)
                tensor.data = tensor.new_zeros(len(saved), *tensor.shape[1:])

    def select_branch_subsets(self, present: Tensor) -> Tensor:
        """Map [batch, branches] masks to the [batch] indices of the smallest subsets that contain them."""
        uncovered_counts = present.float() @ (1 - self.patterns).T
        return (uncovered_counts * (len(self.branches) + 1) + self.patterns.sum(1)).argmin(1)

    def compute_zero_shot_scores(self, encodings: Tensor) -> Tensor:
        """Map [batch, columns] `encodings` to [batch, outputs]. An all-zero row scores 0."""
        has_input = encodings.abs().sum(1, keepdim=True).sign()
        return functional.normalize(encodings, dim=1) @ self.names[:-1] + has_input * self.names[-1]

    def forward(
        self, fused: Tensor, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]
    ) -> Tensor:
        """Map [batch, width] `fused` to [batch, outputs], adding the zero-shot scores of `encodings`."""
        masks = torch.stack([present[name] for name in self.branches], dim=1)
        subset_outputs = fused @ self.weight[:, :-1] + self.weight[:, -1:]  # [subsets, batch, outputs]
        subset_indices = torch.arange(self.patterns.shape[0], device=fused.device)
        is_selected = subset_indices[:, None] == self.select_branch_subsets(masks)
        concatenated = torch.cat([encodings[name] * present[name][:, None] for name in self.branches], dim=1)
        zero_shot_scores = self.compute_zero_shot_scores(concatenated[:, self.columns])
        return (subset_outputs * is_selected[..., None]).sum(0) + zero_shot_scores
