"""Solvers, which fit the weights of a model to extracted features."""
