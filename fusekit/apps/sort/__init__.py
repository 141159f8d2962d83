"""File the documents of an inbox into one directory per class."""
