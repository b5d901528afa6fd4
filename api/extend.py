"""Adds ops and backends from outside the package. Importing it loads neither PyTorch nor TVM."""

from collections.abc import Callable

from tvmcast.runtime.core.backends import Backend, Runtime, register_backend

__all__ = ["Backend", "Runtime", "register_backend", "register_decomposition", "register_kernel"]


def register_decomposition(op: object, function: Callable[..., object]) -> None:
    """Compiles `op` as `function`, which takes the op's arguments and calls PyTorch's ops."""
    from tvmcast.compiler.frontends.torch import extensions

    extensions.add_decomposition(op, function)


def register_kernel(op: object, compute: Callable[..., object], target: str | None = None) -> None:
    """Compiles `op` as a kernel of TVM's, for the backend named `target` or for any.

    `compute` takes the op's arguments, with each tensor as a `te.Tensor`. It returns a `te.Tensor`
    for each result, or a PrimFunc whose parameters are the tensors and then the results.
    """
    from tvmcast.compiler.frontends.torch import extensions

    extensions.add_kernel(op, compute, target)
