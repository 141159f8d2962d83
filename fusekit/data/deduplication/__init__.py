"""Detects exact and near duplicates, so that they do not leak across splits."""
