"""Writes the parts of a segmented PDF or TIFF as separate files."""
