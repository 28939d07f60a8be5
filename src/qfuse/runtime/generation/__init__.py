"""Generates tokens with a causal language model's graph, and a key-value cache."""

from qfuse.runtime.generation.cache import Cache
from qfuse.runtime.generation.decoder import GENERATION, Decoder
from qfuse.runtime.generation.sampling import generate, likeliest
from qfuse.runtime.generation.signature import cannot_generate
from qfuse.runtime.generation.speculation import Speculator

__all__ = [
    "GENERATION",
    "Cache",
    "Decoder",
    "Speculator",
    "cannot_generate",
    "generate",
    "likeliest",
]
