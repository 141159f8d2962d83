"""Document applications, built on the framework's public API."""
