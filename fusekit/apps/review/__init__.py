"""Active learning: suggestions of what to label next, and the review page."""
