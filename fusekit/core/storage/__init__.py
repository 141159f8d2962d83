"""The content cache, fingerprints, file locks, permissions and atomic writes."""
