"""Built-in components of the `sources` registry."""
