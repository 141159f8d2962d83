"""Attribute a prediction to branches, image regions, words and table cells."""
