"""Finds which simpler ops PyTorch would do an op with."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.capture.recipes import Unrepeatable, call_key, metadata_key
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.runtime.device import complex_formulas, own_ops, recurrent_layer
from tvmcast.runtime.torch_compat import (
    DispatchKey,
    OperatorBase,
    OpOverload,
    declaration,
    is_dispatched,
    pytree,
)
from tvmcast.runtime.torch_compat.tracing import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    core_aten_decompositions,
    decomposition_table,
    detect_fake_mode,
    enable_python_dispatcher,
)

Step = tuple[OpOverload, tuple[Any, Any], Any]
"""An op, its (args, kwargs), and its result."""

REGISTERED: dict[OpOverload, Callable[..., object]] = {}
"""Users' own, which outrank our lowerings."""
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace != "prim" and not op.name().startswith("aten::sym_"):
            self.steps.append((op, (args, kwargs or {}), result))
        return result


def is_composite(op: OpOverload) -> bool:
    if _COMPOSITE in op.py_kernels:
        return True
    return is_dispatched(op) and op.has_kernel_for_dispatch_key(_COMPOSITE)


@functools.cache
def _core_table() -> Mapping[OperatorBase, Callable[..., object]]:
    return core_aten_decompositions().materialize()


def candidates(op: OpOverload, is_complex: bool = False) -> list[Callable[..., object]]:
    if op in REGISTERED:
        return [REGISTERED[op]]
    is_complex = is_complex or op is torch.ops.aten.stft.default
    if is_complex and (formula := complex_formulas.formula_for(op)):
        return [formula]
    if op is own_ops.recurrent_backward:
        return [recurrent_layer.gradients]
    found = [op.decompose] if is_composite(op) else []
    found += [table[op] for table in (_core_table(), decomposition_table) if op in table]
    return list(dict.fromkeys(found))


def record(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], is_complex: bool = False
) -> tuple[list[Step], Any]:
    """Runs a decomposition of `op` on fake tensors, and returns its steps and its result."""
    mode = detect_fake_mode(pytree.tree_leaves((args, kwargs))) or FakeTensorMode()
    fixed = len(mode.shape_env.replacements) if mode.shape_env else 0
    reason = ""
    # A library's own op may hold an autograd.Function, which cannot be functionalised.
    plain = candidates(op) if op.namespace not in ("aten", "prims") else []
    for function in (*map(torch.func.functionalize, candidates(op, is_complex)), *plain):
        recorder = _Recorder()
        try:
            with torch.no_grad(), mode, enable_python_dispatcher(), recorder:
                result = function(*args, **kwargs)
        except Exception as error:
            reason = f"PyTorch's decomposition of it fails here ({type(error).__name__})"
            if op in REGISTERED:
                reason = f"the decomposition that is registered for it failed: {error}"
            continue
        if result is NotImplemented or any(
            step[0] is op and len(recorder.steps) == 1 for step in recorder.steps
        ):
            continue
        if any(declaration(step[0]).is_mutable for step in recorder.steps):
            reason = "it writes to an operand"
            continue
        if mode.shape_env and len(mode.shape_env.replacements) > fixed:
            raise Unsupported("it needs a fixed size where dynamic_shapes has a symbolic one")
        return recorder.steps, result
    raise Unsupported(reason)


class Recordings:
    """Records each distinct decomposition once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Any, list[Step], Any]] = {}

    def of(self, op: OpOverload, operands: Any, is_complex: bool) -> tuple[Any, list[Step], Any]:
        """The (args, kwargs) that were recorded in place of these, the steps, and the result."""
        args, kwargs = operands
        try:
            key = op, is_complex, call_key((args, *kwargs.items()), [], metadata_key)
        except Unrepeatable:
            return operands, *record(op, args, kwargs, is_complex)
        if key not in self._known:
            self._known[key] = operands, *record(op, args, kwargs, is_complex)
        return self._known[key]


def real_value(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a tensor that a decomposition made from Python numbers."""
    value = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    if value is None:
        raise Unsupported("PyTorch's decomposition of it reads a tensor that is not an operand")
    return value
