"""Custom autograd functions that give two MobileNet layers the same gradients in less time and memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class StridedDepthwiseConv2d(nn.Conv2d):
    """A strided depthwise convolution that avoids oneDNN's input gradient, which takes a third of a step."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (inputs.is_cpu and inputs.requires_grad) or torch.compiler.is_compiling():
            return super().forward(inputs)
        return _DepthwiseConvFunction.apply(inputs, self.weight.to(inputs.dtype), self)


class _DepthwiseConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, layer: nn.Conv2d) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.layer = layer
        return functional.conv2d(inputs, weight, None, layer.stride, layer.padding, 1, layer.groups)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (inputs, weight), layer = context.saved_tensors, context.layer
        gradient = gradient.to(inputs.dtype)
        # The input gradient is a plain convolution of the zero-upsampled gradient with the flipped kernel.
        upsampled = torch.zeros_like(inputs)
        upsampled[:, :, :: layer.stride[0], :: layer.stride[1]] = gradient
        input_gradient = functional.conv2d(
            upsampled, weight.flip(2, 3), None, 1, layer.padding, 1, layer.groups
        )
        geometry = layer.stride, layer.padding, (1, 1), False, (0, 0), layer.groups
        _, weight_gradient, _ = torch.ops.aten.convolution_backward(
            gradient, inputs, weight, None, *geometry, (False, True, False)
        )
        return input_gradient, weight_gradient, None


class MemoryEfficientReLU6(nn.ReLU6):
    """An in-place ReLU6 that saves no copy of its input, which would take a third of a step's memory."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.requires_grad or torch.compiler.is_compiling():
            return super().forward(inputs)
        return _ReLU6Function.apply(inputs)


class _ReLU6Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.mark_dirty(inputs.clamp_(0, 6))
        context.save_for_backward(inputs)
        return inputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # The output identifies the clamped elements as well as the input does.
        return torch.ops.aten.hardtanh_backward(gradient, context.saved_tensors[0], 0, 6)


def install_custom_gradients(network: nn.Module) -> None:
    """Replace the class of each eligible layer in `network`. Weights and their names are unchanged."""
    for layer in network.modules():
        if type(layer) is nn.ReLU6 and layer.inplace:
            layer.__class__ = MemoryEfficientReLU6
        elif (
            type(layer) is nn.Conv2d
            and layer.groups == layer.in_channels == layer.out_channels
            and layer.stride == (2, 2)
            and layer.bias is None
            and (layer.dilation, layer.padding_mode) == ((1, 1), "zeros")
            and tuple((size - 1) / 2 for size in layer.kernel_size) == layer.padding
        ):
            layer.__class__ = StridedDepthwiseConv2d
