"""Built-in components of the `adapters` registry."""
