"""HTML reports and text tables."""
