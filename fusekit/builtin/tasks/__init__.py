"""Built-in components of the `tasks` registry."""
