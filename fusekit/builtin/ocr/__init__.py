"""Built-in components of the `ocr` registry."""
