"""Export of a run as one self-contained ONNX model."""
