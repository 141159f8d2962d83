"""The plugin system, component interfaces, records, config and storage that all other packages use."""
