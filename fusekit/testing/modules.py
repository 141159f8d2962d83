"""Checks common to encoders, adapters and fusions: shapes, gradients, row independence and reloading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusekit.core.interfaces.networks import Fused
from fusekit.testing.under_test import ComponentUnderTest


@dataclass
class ModuleChecker:
    """Run the common checks on a torch module and its samples.

    Attributes:
        subject: The component under test.
        build_for_training: Builds the module as training does.
        build_for_loading: Builds the module as loading a run does, before the weights are restored.
        forward: Runs a module on the samples with the given indices.
        sample_count: The number of samples.
        class_count: The range of the targets that auxiliary losses receive.
        noise_scale: The standard deviation of the noise that is added to the parameters, so that zero
            initialization cannot hide a defect.
    """

    subject: ComponentUnderTest
    build_for_training: Callable[[], Any]
    build_for_loading: Callable[[], Any]
    forward: Callable[[Any, Sequence[int]], Any]
    sample_count: int
    class_count: int = 2
    noise_scale: float = 0.1

    def run_checks(self) -> Any:
        """Run all checks, and return the module with the gradients of one training step."""
        with torch.random.fork_rng(devices=[]):
            module = self._check_initialization()
            self._check_training_step(module)
            with torch.no_grad():
                self._check_reload(module, self._check_prediction(module.eval()))
        return module

    def run_forward(self, module: Any, indices: Sequence[int], operation: str) -> Fused:
        """Run `module` on the samples at `indices`, and check the output's shape, dtype and finiteness."""
        assert_true = self.subject.assert_true
        with self.subject.report_errors(operation):
            result = self.forward(module, indices)
        fused = result if isinstance(result, Fused) else Fused(result)
        output = fused.output
        assert_true(
            isinstance(output, Tensor), f"`forward` must return a tensor, not {type(output).__name__}."
        )
        shape, expected = list(output.shape), [len(indices), module.width]
        assert_true(shape == expected, f"{operation} returned shape {shape}, not {expected}.")
        assert_true(output.dtype == torch.float32, f"{operation} returned {output.dtype}, not torch.float32.")
        assert_true(output.isfinite().all(), f"{operation} returned values that are not finite.")
        return fused

    def _check_initialization(self) -> Any:
        def build_seeded_module() -> Any:
            torch.manual_seed(0)
            with self.subject.report_errors("construction"):
                return self.build_for_training()

        assert_true = self.subject.assert_true
        module, duplicate = build_seeded_module(), build_seeded_module()
        width = getattr(module, "width", None)
        assert_true(isinstance(width, int) and width > 0, "set `self.width` to the output's width.")
        self.subject.check_version(module)
        is_equal = all(map(torch.equal, module.state_dict().values(), duplicate.state_dict().values()))
        assert_true(is_equal, "the same seed gave different weights. Draw them from torch's generator.")
        return module

    def _check_training_step(self, module: Any) -> None:
        assert_true = self.subject.assert_true
        trainable = {name: value for name, value in module.named_parameters() if value.requires_grad}
        with torch.no_grad():
            for parameter in trainable.values():
                parameter += self.noise_scale * torch.randn_like(parameter)
        self.run_forward(module.train(), [0], "training on a batch of one")
        fused = self.run_forward(module, range(self.sample_count), "a training step")
        loss = (fused.output * torch.randn_like(fused.output)).sum()
        for name, term in fused.losses.items():
            with self.subject.report_errors(f'the loss "{name}"'):
                value = term(torch.arange(self.sample_count) % self.class_count) if callable(term) else term
            is_scalar = isinstance(value, Tensor) and value.ndim == 0 and value.isfinite()
            assert_true(is_scalar, f'the loss "{name}" must be a finite scalar tensor, not {value!r}.')
            loss = loss + value
        if loss.requires_grad:
            with self.subject.report_errors("the backward pass"):
                loss.backward()
        gradients = {name: value.grad for name, value in trainable.items() if value.grad is not None}
        for name, gradient in gradients.items():
            assert_true(gradient.to_dense().isfinite().all(), f"the gradient of `{name}` is not finite.")
        assert_true(gradients or not trainable, "no gradient reaches its parameters.")

    def _check_prediction(self, module: Any) -> Tensor:
        indices = range(self.sample_count)
        output, repeated = (self.run_forward(module, indices, "prediction").output for _ in range(2))
        message = "two predictions of the same batch differ. Draw random numbers only while `self.training`."
        self.subject.assert_true(torch.equal(output, repeated), message)
        unbatched = torch.cat(
            [self.run_forward(module, [index], "a batch of one").output for index in indices]
        )
        message = "a sample's output depends on the rest of its batch. Check padding and batch statistics."
        self.subject.assert_true(is_close(unbatched, output), message)
        return output

    def _check_reload(self, module: Any, expected: Tensor) -> None:
        weights = self.subject.round_trip_value(dict(module.state_dict()), "state_dict")
        torch.manual_seed(1)
        with self.subject.report_errors("restoring it from its options, state and weights"):
            restored = self.build_for_loading()
            restored.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        actual = self.run_forward(restored.eval(), range(self.sample_count), "prediction after a restore")
        message = "it predicts differently once saved and loaded. Keep tensors as parameters or buffers."
        self.subject.assert_true(is_close(actual.output, expected), message)


def check_gradient(subject: ComponentUnderTest, tensor: Tensor, name: str) -> None:
    """Check that the training step gave the input `tensor` a finite, non-zero gradient."""
    gradient = torch.zeros(1) if tensor.grad is None else tensor.grad
    subject.assert_true(gradient.isfinite().all(), f"the gradient of {name} is not finite.")
    subject.assert_true(gradient.any(), f"no gradient reaches {name}, so its encoder cannot be trained.")


def is_close(actual: Tensor, expected: Tensor) -> bool:
    # The summation order of a kernel depends on the batch size.
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
