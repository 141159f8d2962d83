"""Built-in components of the `fusions` registry."""
