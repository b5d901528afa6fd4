"""Finds again the weights that a compiled model was prepared from, without keeping them alive."""

import ctypes
import weakref
import zlib
from collections.abc import Callable, Sequence

import torch

from tvmcast.compiler.build import dense_on_host, prepared, weight_of
from tvmcast.compiler.frontends.torch import widened
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.program import Function
from tvmcast.runtime.execution.weights import new_serial

_LARGEST_COPIED = 64 << 10
"""In bytes. A constant that a trace made has no other owner."""


def _reader(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    if tensor.nbytes <= _LARGEST_COPIED and not widened.is_widened(tensor):
        return tensor.detach().clone().detach
    # The trace may hold an alias of the model's tensor, which dies before its storage does.
    storage, dtype, device = weakref.ref(tensor.untyped_storage()), tensor.dtype, tensor.device
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def read() -> torch.Tensor | None:
        if (alive := storage()) is None:
            return None
        return torch.empty(0, dtype=dtype, device=device).set_(alive, *layout)

    return read


def _checksums(function: Function) -> list[int]:
    sizes = (evaluate(spec.nbytes, {}) for spec in function.plan.constants)
    pairs = zip(function.constants, sizes)
    return [zlib.crc32((ctypes.c_ubyte * n).from_address(x.address)) for x, n in pairs if n]


class Originals:
    def __init__(self, weights: Sequence[torch.Tensor] | None) -> None:
        """None stands for weights that are gone."""
        self._readers = None if weights is None else list(map(_reader, weights))

    def verified(self, stages: Stages, function: Function) -> list[torch.Tensor]:
        """The weights, if preparing them again gives the function's constants."""
        weights = [dense_on_host(x) for read in self._readers or () if (x := read()) is not None]
        if self._readers is not None and len(weights) == len(self._readers):
            serial = new_serial()
            given = [weight_of(x, (serial, at)) for at, x in enumerate(weights)]
            with Progress() as progress:
                if _checksums(prepared(stages, given, progress)[0]) == _checksums(function):
                    return weights
        raise ArgumentError(
            "the plain form needs the PyTorch model's weights, which have changed or are gone. "
            "Keep the model as it is, or compile it again"
        )
