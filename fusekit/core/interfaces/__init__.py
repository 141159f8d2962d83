"""Base classes that components implement."""
