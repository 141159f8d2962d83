"""Converts tables to records, and parses their numbers and dates."""
