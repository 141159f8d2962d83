"""Fits a model from a config and data, and saves it as a run."""
