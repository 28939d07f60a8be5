"""Fuzzes loading a `.qf` file and running it. The script `run` starts it."""
