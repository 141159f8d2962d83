"""Page stream segmentation: where each document of a multi-page file starts."""
