"""The network interface that prediction uses, and its torch and ONNX Runtime implementations."""
