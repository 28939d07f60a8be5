"""Capture through `torch.export`, with dynamic shapes."""
