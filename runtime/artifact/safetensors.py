"""The safetensors layout of an artifact's weights, used in place: a bundle has only NumPy."""

import json
import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from tvmcast.runtime.core.dtypes import DTYPES, ITEMSIZE

DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview


def chunks(tensors: Mapping[str, Tensor]) -> list[bytes | memoryview]:
    """The file's bytes in order. It allows no gaps, so tensors that keep alignment come first."""
    names = sorted(tensors, key=lambda name: -math.gcd(len(tensors[name].data), _ALIGNMENT))
    header, end = {}, 0
    for name in names:
        dtype, shape, data = tensors[name]
        offsets = [end, end := end + len(data)]
        header[name] = {"dtype": DTYPES[dtype].safetensors, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    return [_LENGTH.pack(len(text)), text, *(tensors[name].data for name in names)]


def parse(file: memoryview) -> dict[str, Tensor]:
    """Views into `file`. Raises ValueError if it is not safetensors."""
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(file)[0]
        header = json.loads(bytes(file[_LENGTH.size : start]))
        tensors = {
            name: Tensor(
                DTYPE_NAMES[e["dtype"]], tuple(e["shape"]), file[start:][slice(*e["data_offsets"])]
            )
            for name, e in header.items()
        }
        if all(len(data) == math.prod(shape) * ITEMSIZE[t] for t, shape, data in tensors.values()):
            return tensors
    except (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError("it is not a valid safetensors file of supported dtypes")
