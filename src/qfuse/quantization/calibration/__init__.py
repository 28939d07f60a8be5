"""Watches a float graph run, and gathers statistics of its values."""
