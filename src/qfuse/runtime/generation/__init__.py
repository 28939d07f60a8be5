"""Generates tokens with a causal language model's graph, and a key-value cache."""

from qfuse.runtime.generation.decoder import GENERATION, Cache, Decoder
from qfuse.runtime.generation.sampling import generate, likeliest
from qfuse.runtime.generation.step import cannot_generate

__all__ = ["GENERATION", "Cache", "Decoder", "cannot_generate", "generate", "likeliest"]
