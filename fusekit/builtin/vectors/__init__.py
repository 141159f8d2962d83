"""Built-in components of the `vectors` registry."""
