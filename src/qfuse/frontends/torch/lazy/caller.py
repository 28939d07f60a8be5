"""Calls the model for the user, in calibration and afterwards."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qfuse.errors import QfuseError, warn
from qfuse.frontends.torch.errors import summary
from qfuse.frontends.torch.lazy.host import Host, Run
from qfuse.frontends.torch.lazy.recorder import Runner
from qfuse.torch_internals import dynamo_error, tree_map


class Caller:
    """Calls a host, and turns what goes wrong into our errors and warnings."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._warned = False

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The arguments with tensors for arrays."""
        return tree_map(self._tensor, (tuple(args), dict(kwargs)))

    def _tensor(self, item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
            item = torch.from_numpy(np.array(item, order="C"))
        expected = self.host.float_type
        is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
        if is_float and item.dtype not in (expected, torch.float32):
            raise QfuseError(
                f"An input is {item.dtype}, but the model was quantized for {expected}. "
                f"Convert it to {expected}."
            )
        return item

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], runner: Runner | None = None
    ) -> Run:
        try:
            run = self.host.call(args, kwargs, runner)
        except QfuseError:
            raise
        except Exception as error:
            if isinstance(error, dynamo_error()) and runner and not self.host.compiles:
                # A path that calibration never took holds a `torch.cond`.
                self.host.compiles = True
                return self.call(args, kwargs, runner)
            raise QfuseError(
                f"The model fails on this input: {summary(error)}. Pass arguments that the float "
                "model accepts."
            ) from error
        if run.changed_arguments and not self._warned:
            self._warned = True
            warn("The model changes its arguments in place. The quantized model does not.")
        return run
