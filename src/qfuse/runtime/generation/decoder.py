"""Runs a step's graph, and the encoder that it may need."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qfuse.errors import QfuseError
from qfuse.ir import Array, Graph, Size, Value
from qfuse.ir.sizes import resolve, symbols_in
from qfuse.ops.cache import BLOCK
from qfuse.runtime.executor import Executor
from qfuse.runtime.generation.signature import CAPACITY, cannot_generate, source_inputs, token_input
from qfuse.runtime.generation.step import derive_step
from qfuse.runtime.inputs import densified
from qfuse.runtime.planning.planner import aligned_bytes, check_size

# The metadata that holds a Hugging Face model's generation settings.
GENERATION = "qfuse.generation"
# A step's logits may differ from a whole pass's by this share of their spread.
_TOLERANCE = 1e-2
# The names that configurations have for the most tokens of a sequence.
_CONTEXTS = ("max_target_positions", "max_position_embeddings", "max_seq_len")

# An encoder's inputs, by name.
Sources: TypeAlias = Mapping[str, Array]


class Next(NamedTuple):
    """A step that is ready to `run`, once its `ids` are written."""

    ids: Array
    run: Callable[[], list[Array]]


class Decoder:
    """A causal language model. Any number of caches, in any threads, may share it.

    `sources` are the inputs of its encoder, if it has one. If it `is_exact`, a token's logits have
    the same bits however many tokens share its step.
    """

    def __init__(
        self, whole: Graph, threads: int | None = None, beside_torch: bool = False
    ) -> None:
        self._whole, self._ids, self.sources = whole, token_input(whole), source_inputs(whole)
        if self.setting("is_encoder_decoder") and not self.sources:
            raise cannot_generate(
                "its decoder reads its source. Quantize it on batches with decoder_input_ids"
            )
        context = next(filter(None, map(self.setting, _CONTEXTS)), None)
        self.context = context if isinstance(context, int) and context > 0 else None
        self.step = step = derive_step(whole, self.context)
        options: Any = {"threads": threads, "release_weights": True, "beside_torch": beside_torch}
        own = step.graph.inputs[len(whole.inputs) :]
        self._executor = Executor(step.graph, in_place=own, **options)
        self._encoder = Executor(step.encoder, **options) if step.encoder else None
        self._switches = Executor(step.switches, **options) if step.switches else None
        ends = self.setting("eos_token_id")
        self._ends = ends if isinstance(ends, list) else [ends]
        self.is_exact = self._check() and step.steady
        # Where the whole pass has not packed a weight itself, the step's is the only copy.
        for value, copy in step.copies:
            if copy.is_released and not value.is_released:
                value.release(functools.partial(getattr, copy, "data"))
        step.copies.clear()

    def setting(self, name: str) -> Any:
        """From the model's generation settings, or else its configuration."""
        sources = [self._whole.metadata.get(key) for key in (GENERATION, "qfuse.config")]
        found = [source.get(name) for source in sources if isinstance(source, dict)]
        return next((item for item in found if item is not None), None)

    def ends_with(self, token: int) -> bool:
        return token in self._ends

    def check_length(self, length: int) -> None:
        if self.context is not None and length > self.context:
            raise QfuseError(
                f"The sequence has reached {length} tokens, but the model's context holds "
                f"{self.context}. Give a shorter prompt, or ask for fewer new tokens."
            )

    def empty_caches(self, batch: int, capacity: int) -> list[Array]:
        sizes = {str(self._ids.shape[0]): batch, str(CAPACITY): capacity}
        shapes = [resolve(cache.shape, sizes) for cache in self.step.caches]
        check_size(4 * sum(map(math.prod, shapes)))
        return [np.ndarray(s, np.float32, aligned_bytes(4 * math.prod(s))) for s in shapes]

    def encode(self, sources: Sources, rows: Array) -> list[Array]:
        """The encoder's results for these rows of its inputs, each of which is computed once."""
        if self._encoder is None:
            return []
        distinct, order = np.unique(rows, return_inverse=True)
        batches = {self._ids.shape[0], self.sources[0].shape[0]}
        results = self._encoder.graph.outputs
        if not all(isinstance(v.shape[0], Size) and v.shape[0] in batches for v in results):
            distinct = rows
        chosen = {name: array[distinct] for name, array in sources.items()}
        length = self._ids.shape[1]
        ids = np.zeros((len(distinct), length if isinstance(length, int) else 2), np.int64)
        encoded = self._encoder.run(self._inputs(ids, chosen))
        return encoded if np.array_equal(distinct, rows) else [array[order] for array in encoded]

    def switches(self, ids: Array, sources: Sources) -> list[Array]:
        return self._switches.run(self._inputs(ids, sources)) if self._switches else []

    def run(
        self, ids: Array, past: int, sources: Sources, kept: list[Array], scored: int = 1
    ) -> Array:
        """The logits of the last `scored` tokens.

        `kept` has the caches of `past` tokens, the encoder's results and the switches.
        """
        places = np.arange(past, ids.shape[1])
        return self._executor.run([*self._inputs(ids, sources), places, places[-scored:], *kept])[0]

    def next_steps(self, lengths: range, sources: Sources, kept: list[Array]) -> dict[int, Next]:
        """For each length of one sequence, the step of its last token."""
        longest = np.zeros((1, lengths.stop), self._ids.dtype)
        sources = {v.name: densified(np.asarray(sources[v.name], v.dtype)) for v in self.sources}
        steps = {}
        for end in lengths:
            ids, place = longest[:, :end], np.array([end - 1])
            arrays = [*self._inputs(ids, sources), place, place, *kept]
            steps[end] = Next(ids, self._executor.prepared(arrays))
        return steps

    def _inputs(self, ids: Array, sources: Sources) -> list[Array]:
        """Those of a whole pass, for sequences without padding."""
        return [
            np.asarray(sources[v.name] if v.name in sources else self._input(v, ids), v.dtype)
            for v in self._whole.inputs
        ]

    def _input(self, param: Value, ids: Array) -> Array:
        if param is self._ids:
            # An id that the model's type cannot hold stays out of range, and does not wrap.
            return ids if ids.dtype == param.dtype else ids.clip(-1, np.iinfo(param.dtype).max)
        if param.name.endswith("attention_mask") and param not in self.sources:
            return np.ones(ids.shape, param.dtype)
        if param.name == "position_ids":
            rows = 1 if param.shape[:1] == (1,) else len(ids)
            return np.tile(np.arange(ids.shape[1], dtype=param.dtype), (rows, 1))
        raise QfuseError(
            f"This model cannot generate, since it needs the input {param.name!r}. Quantize it "
            "on batches that have only input_ids, and attention_mask if they are padded."
        )

    def _check(self) -> bool:
        """Whether steps give a whole pass's bits.

        Whatever else lets tokens meet, or lets one see a later one, shows here and raises.
        """
        batch = self._ids.shape[0] if isinstance(self._ids.shape[0], int) else 1
        length = max(min(12, self.context or 12), 4)
        vocabulary = self.step.graph.outputs[0].shape[-1]
        # The last logits may be padding, for which the table has no row.
        highest = min(vocabulary, 32) if isinstance(vocabulary, int) else 2
        ids = np.random.default_rng(0).integers(0, highest, (batch, length))
        sizes = dict.fromkeys(symbols_in(tuple(v.shape[1:] for v in self.sources)), length)
        sources = {v.name: np.ones((batch, *resolve(v.shape[1:], sizes))) for v in self.sources}
        kept = [*self.empty_caches(batch, BLOCK), *self.encode(sources, np.arange(batch))]
        kept += self.switches(ids, sources)
        whole = self.run(ids, 0, sources, kept, length)
        parts = [
            self.run(ids[:, :end], past, sources, kept, end - past)
            for past, end in itertools.pairwise((0, length // 2, length - 1, length))
        ]
        actual, expected = parts[-1], whole[:, -1:]
        finite = np.isfinite(expected)
        if not np.allclose(actual, expected, 0, _TOLERANCE * expected[finite].std()):
            raise cannot_generate(
                "with a cache it gives other logits than without, so it is not causal, or its "
                "tokens meet outside attention"
            )
        return np.array_equal(np.concatenate(parts, 1), whole)
