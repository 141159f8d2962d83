"""Load TOML files and overrides into a validated config."""
