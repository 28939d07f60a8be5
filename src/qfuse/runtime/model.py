"""A graph as a callable on NumPy arrays."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qfuse.errors import QfuseError
from qfuse.format import from_bytes, to_bytes
from qfuse.ir import Array, Graph, Signature
from qfuse.runtime.arguments import call_leaves, takes_liberties
from qfuse.runtime.executor import Executor
from qfuse.runtime.generation import Decoder, generate
from qfuse.runtime.plan import Timing
from qfuse.runtime.stream import Stream


class Input(NamedTuple):
    """One tensor that a model takes. A dynamic size is a string."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class Model:
    """Call it as the float model was called, with NumPy arrays for tensors.

    A model that keeps state between calls is one stream. `session` gives further ones.
    """

    def __init__(
        self, graph: Graph, *, threads: int | None = None, beside_torch: bool = False
    ) -> None:
        self.graph = graph
        self.executor = Executor(
            graph, threads=threads, beside_torch=beside_torch, release_weights=True
        )
        self.stream = Stream(graph, self.executor.run)
        self._threads = threads
        # It is made at the first call, and sessions share it.
        self.decoder = functools.cache(functools.partial(Decoder, graph, threads))
        names = [parameter.name for parameter in graph.signature.parameters]
        plain = Signature.plain(names, 1).parameters == graph.signature.parameters
        self._plain_count = len(names) if plain and not takes_liberties(graph) else -1

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(
            Input(v.name, v.dtype, tuple(n if isinstance(n, int) else str(n) for n in v.shape))
            for v in self.graph.inputs
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """What was saved with the model, such as its preprocessing and class names."""
        return self.graph.metadata

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.stream.run(self._arrays(args, kwargs))
        return self.graph.signature.unflatten(outputs, classes=False)

    def generate(
        self,
        ids: Any,
        max_new_tokens: int = 128,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        language: str | None = None,
        speculate: bool = True,
    ) -> Iterator[int]:
        """Yields the tokens that follow one prompt, up to and with one that ends the sequence.

        It takes the likeliest each time, unless `temperature`, `top_k` or `top_p` asks to sample.
        A model of speech takes its features for `ids`, and detects the `language` unless given.
        With `speculate`, a step may also try guesses of later tokens, which changes only the time.
        """
        return generate(
            self.decoder(),
            ids,
            max_new_tokens,
            temperature,
            top_k,
            top_p,
            seed,
            language,
            speculate,
        )

    def reset(self) -> None:
        """Goes back to the state that the model had when it was quantized."""
        self.stream.reset()

    def session(self) -> "Model":
        """A model that shares these weights, and starts a stream of its own."""
        session = object.__new__(type(self))
        vars(session).update(vars(self), stream=Stream(self.graph, self.executor.run))
        return session

    def profile(self, *args: Any, **kwargs: Any) -> list[Timing]:
        """Runs once, and gives each step's `name`, `op`, `kernel`, `seconds` and `macs`."""
        return self.executor.profile(self.stream.arguments(self._arrays(args, kwargs)))

    def _arrays(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        plain = len(args) == self._plain_count and not kwargs
        leaves = args if plain else call_leaves(self.graph, args, kwargs)
        try:
            return [np.asarray(leaf) for leaf in leaves]
        except (ValueError, TypeError, RuntimeError) as error:
            raise QfuseError(f"An input is not an array ({error}). Pass NumPy arrays.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (to_bytes([self.graph], {}), self._threads, self.stream.state)


def _restore(data: bytes, threads: int | None, state: list[Array] | None = None) -> Model:
    (graph,), _ = from_bytes(data, custom_operators=True)
    model = Model(graph, threads=threads)
    model.stream.state = state
    return model
