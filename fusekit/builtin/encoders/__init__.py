"""Built-in components of the `encoders` registry."""
