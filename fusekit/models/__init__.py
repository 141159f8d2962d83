"""The torch modules of a model: `FusionModel`, its heads, token handling and device selection."""

# Pages per forward pass at inference. They are defined here because the ONNX backend cannot import torch.
CPU_BATCH_SIZE = 4  # A small batch fits in the per-core cache.
GPU_BATCH_SIZE = 64
