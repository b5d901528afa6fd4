"""The codes that calibration chose, kept on disk until a build packs them."""

import ctypes
import functools
import os
import tempfile
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from tvmcast.passes.ir.graph import Graph
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import estimate
from tvmcast.runtime.execution.program import Constant
from tvmcast.runtime.execution.weights import Identity, Weight, new_serial


def _checksum(weight: Weight, nbytes: int) -> str:
    values = weight.source(0, nbytes) if callable(weight.source) else weight.source
    return f"{zlib.crc32((ctypes.c_char * nbytes).from_address(values.address)):x}"


class RoundedWeights:
    """They are found by `Layer.key`, so they serve any graph, and never a weight that changed."""

    def __init__(self, parts: Mapping[str, bytes] | None = None) -> None:
        self._file, self._serial = tempfile.TemporaryFile(buffering=0), new_serial()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._spans: dict[str, tuple[int, int]] = {}
        self._checksums: dict[Identity, str] = {}
        for name, values in (parts or {}).items():
            self.add(name, np.frombuffer(values, np.uint8))

    def add(self, name: str, values: np.ndarray) -> None:
        """`name` is that of a weight from `codes.as_weights`."""
        self._spans[name] = self._file.seek(0, os.SEEK_END), values.nbytes
        values.tofile(self._file)

    def keys(self) -> list[str]:
        return sorted({name.partition("_")[0] for name in self._spans})

    def checksums(self, graph: Graph, weights: Sequence[Weight]) -> list[str]:
        for node, weight in zip((x for x in graph.params if x.op == "weight"), weights):
            if weight.identity not in self._checksums:
                nbytes = estimate(node.numel) * ITEMSIZE[node.dtype]
                self._checksums[weight.identity] = _checksum(weight, nbytes) if nbytes else ""
        return [self._checksums[weight.identity] for weight in weights]

    def _read(self, first: int, start: int, stop: int) -> Constant:
        values = np.memmap(self._file, np.uint8, "r", first + start, stop - start)
        return Constant(values.ctypes.data, values)

    def weight(self, name: str) -> Weight:
        first, _ = self._spans[name]
        return Weight((self._serial, first), functools.partial(self._read, first))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        parts = {k: self._read(at, 0, n).owner.tobytes() for k, (at, n) in self._spans.items()}  # type: ignore[attr-defined]
        return RoundedWeights, (parts,)
