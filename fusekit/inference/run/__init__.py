"""The run directory: its manifest, weights, graphs and format migrations."""
