"""The command line's tensors: .npy, .npz and .safetensors files."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import deserialize

from tvmcast.runtime.artifact import safetensors
from tvmcast.runtime.core import atomic
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array

SUFFIXES = (".npy", ".npz", ".safetensors")
_LONGEST_CAUSE = 200


def require_known(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise ArgumentError(f"{path}: expected a name that ends in {', '.join(SUFFIXES)}")
    return path.suffix.lower()


def _stored(name: str, dtype: str, shape: list[int], data: bytes) -> Array:
    if dtype not in safetensors.DTYPE_NAMES:
        raise ValueError(f"the tensor {name!r} has the dtype {dtype}, which is not supported")
    dtype = safetensors.DTYPE_NAMES[dtype]
    return Array(np.frombuffer(bytearray(data), arrays.numpy_dtype(dtype)).reshape(shape), dtype)


def require_whole(archive: zipfile.ZipFile) -> None:
    """Checks each member's checksum, which NumPy may not reach and PyTorch ignores."""
    if (name := archive.testzip()) is not None:
        raise ValueError(f"its member {name!r} is damaged")


def _numpy_arrays(content: bytes, name: str) -> Array | dict[str, Array]:
    found = np.load(file := io.BytesIO(content), allow_pickle=False)
    if isinstance(found, np.ndarray):
        if file.tell() != len(content):
            raise ValueError("it is longer than its header says")
        return arrays.as_array(found, name)
    require_whole(found.zip)
    return {key: arrays.as_array(found[key], key) for key in found}


def _read(path: Path) -> Array | dict[str, Array]:
    suffix, content = require_known(path), path.read_bytes()
    try:
        if suffix == ".safetensors":
            return {name: _stored(name, **entry) for name, entry in deserialize(content)}
        return _numpy_arrays(content, path.name)
    # Damage surfaces as almost any error, from zipfile, zlib or Python's own parser.
    except Exception as error:
        cause = str(error).partition("\n")[0][:_LONGEST_CAUSE] or "it is cut short"
        reason = "it is not an array of numbers" if "pickle" in cause else cause
        raise ArgumentError(f"cannot read {path}: {reason}") from None


def name_and_path(argument: str) -> tuple[str, Path]:
    """Splits an argument of the form FILE or NAME=FILE."""
    name, _, path = ("", "", argument) if Path(argument).exists() else argument.partition("=")
    return (name, Path(path)) if path else ("", Path(argument))


def read(arguments: Sequence[str]) -> tuple[list[Array], dict[str, Array]]:
    """The unnamed tensors and the named ones, from arguments of the form FILE or NAME=FILE."""
    unnamed, named = [], {}
    for argument in arguments:
        name, path = name_and_path(argument)
        found = _read(path)
        if isinstance(found, dict) and name:
            raise ArgumentError(f"{path} names its own tensors; leave out '{name}='")
        for key, array in found.items() if isinstance(found, dict) else [(name, found)]:
            if key in named:
                raise ArgumentError(f"the input '{key}' is given twice")
            # What `numpy.savez` calls an array that was given no name.
            if not key or key.removeprefix("arr_").isdigit():
                unnamed.append(array)
            else:
                named[key] = array
    return unnamed, named


def write(path: Path, tensors: Mapping[str, Array]) -> None:
    suffix = require_known(path)
    if suffix == ".npy" and len(tensors) != 1:
        raise ArgumentError(f"{path} cannot hold {len(tensors)} outputs; use .npz or .safetensors")
    with atomic.replacing(path) as partial, partial.open("wb") as file:
        if suffix == ".npy":
            np.save(file, arrays.to_numpy(*tensors.values()))
        elif suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, arrays.to_numpy(array))
        else:
            stored = {
                name: safetensors.Tensor(dtype, values.shape, memoryview(values.tobytes()))
                for name, (values, dtype) in tensors.items()
            }
            file.writelines(safetensors.chunks(stored))
