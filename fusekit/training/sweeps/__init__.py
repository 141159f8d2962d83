"""Sweeps: expand a config into trials, train them and compare them."""
