"""Compiles a further graph when none fits a call, with the sizes that have changed symbolic."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping

from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.exporting import DependsOnValues
from tvmcast.compiler.frontends.torch.capture.reads import HasEffects
from tvmcast.compiler.frontends.torch.capture.tracing import NeverLowered, Traced
from tvmcast.runtime.errors import ArgumentError, CaptureError, UnsupportedOpError
from tvmcast.runtime.execution.constraints import Constraints
from tvmcast.runtime.execution.dispatch import Dispatcher, Shapes, T
from tvmcast.runtime.torch_compat.tracing import compile_lock

TRACING_ERRORS = (ArgumentError, CaptureError, UnsupportedOpError)


class JitDispatcher(Dispatcher[T]):
    """The graphs for calls that differ only in their tensors' sizes and values."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Shapes] = []
        """The shapes of the calls that needed a new graph."""

    def find(
        self, shapes: Shapes, make: Callable[[], tuple[T, Constraints]]
    ) -> tuple[T, dict[str, int]]:
        """Returns the first entry that fits, with its sizes. If none does, `make` adds one."""
        try:
            return self.choose(shapes)
        except ArgumentError:
            pass
        with compile_lock:
            with contextlib.suppress(ArgumentError):
                return self.choose(shapes)
            self._entries.append(make())
            self.seen.append(shapes)
        return self.choose(shapes)

    def varying(self, shapes: Shapes, leading: Mapping[str, int], smallest: int) -> PerTensor:
        """Picks the symbolic sizes of a new graph: those that changed, and the leading ones.

        `leading` has each tensor's name, and how many of its axes vary in any case. A size below
        `smallest` stays fixed. Axes in the same place that have always been equal get one symbol.
        """
        dims, names = PerTensor(), dict[Hashable, str]()
        for (name, count), *history in zip(leading.items(), *self.seen, shapes):
            dims[name] = {
                axis: Varying(names.setdefault((axis, sizes), f"{name}.shape[{axis}]"))
                for axis, sizes in enumerate(zip(*history))
                if (len(set(sizes)) > 1 or axis < count) and sizes[-1] >= smallest
            }
        return dims


def first_trace(attempts: Iterable[PerTensor], trace: Callable[[PerTensor], Traced]) -> Traced:
    """Traces with each choice of symbolic sizes in turn, until one holds for its own example.

    It raises the last failure, or at once one that no other choice would cure.
    """
    tried: list[object] = []
    for dims in attempts:
        if (varying := {name: axes for name, axes in dims.items() if axes}) in tried:
            continue
        tried.append(varying)
        try:
            traced = trace(dims)
            traced.functions["main"].interface.constraints.check(traced.example_shapes)
            return traced
        except (DependsOnValues, HasEffects, NeverLowered):
            raise
        except TRACING_ERRORS as error:
            problem = error
    raise problem
