"""Loads data: sources, tables, document decoding, OCR, deduplication and splits."""
