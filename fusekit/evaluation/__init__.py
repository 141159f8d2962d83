"""Held-out metrics, significance tests, comparisons of runs, explanations and reports."""
