"""The kernel that nearly every op runs on the device: it adds a node, and computes nothing.

A model runs this for each op of each call, so the usual case is kept to few Python calls.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tvmcast.runtime.device import checks, fallback, random, scope, storage, trace, transfer
from tvmcast.runtime.device.inference import InferredOp, is_liftable
from tvmcast.runtime.device.inference_cache import infer_cached
from tvmcast.runtime.device.nodes import Node, Shape, number
from tvmcast.runtime.device.schemas import Schema, check_device, is_on_device
from tvmcast.runtime.device.scope import Place
from tvmcast.runtime.device.views import layout_of
from tvmcast.runtime.errors import DeviceError

_MOST_INFERRED_OPS = 1 << 15
_inferred_ops: dict[object, InferredOp | str] = {}


def _describe(schema: Schema, key: str | int, value: Any, operands: list[Any]) -> object:
    """The properties of an argument that inference depends on. Tensors join `operands`."""
    if isinstance(value, Tensor):
        if not is_on_device(value):
            schema.check_host_operand(key, value)
        operands.append(value)
        return value.shape, value.stride(), value.dtype
    kind = type(value)
    if kind is list or kind is tuple:
        return tuple([_describe(schema, key, item, operands) for item in value])
    if kind is torch.device:
        check_device(value)
    elif kind is torch.Generator:
        return kind
    return kind, repr(value) if kind is float or kind is complex else value


def _examine(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[InferredOp | str, list[Any]]:
    """Infers the op, and lists its operands: nodes, and the tensors and numbers without one."""
    described: list[object] = [schema, torch.get_default_dtype()]
    operands: list[Any] = []
    arguments: Any = enumerate(args)
    if kwargs:
        arguments = (*arguments, *kwargs.items())
        described += kwargs
    for key, value in arguments:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if not value.is_cpu and not schema.outs:
                try:
                    memory = getattr(value.untyped_storage(), "_tvmcast", None)
                except NotImplementedError:
                    return "it has an operand that is not dense", []
                sizes, strides, dtype = value.shape, value.stride(), value.dtype
                if memory is not None and (kind is Tensor or memory.is_weight):
                    node = memory.views.get((sizes, strides, value.storage_offset(), dtype))
                    operands.append(value if node is None or value.is_neg() else node)
                    described.append((sizes, strides, dtype))
                    continue
        elif schema.lifts_numbers and is_liftable(value):
            operands.append(value)
            described.append(kind)
            continue
        elif value is None or kind is int or kind is bool:
            described.append((kind, value))
            continue
        elif kind is list and value and type(value[0]) is int:
            described.append(tuple(value))
            continue
        elif kind is float and (value > 0 or value < 0):
            described.append((kind, value))
            continue
        described.append(_describe(schema, key, value, [] if key in schema.outs else operands))
    memo = tuple(described)
    inferred = _inferred_ops.get(memo)
    if inferred is None:
        if len(_inferred_ops) >= _MOST_INFERRED_OPS:
            _inferred_ops.clear()
        inferred = _inferred_ops[memo] = infer_cached(schema, args, kwargs)
    return inferred, operands


def _node_of(value: Tensor | float, takes_floats: bool = False) -> Node:
    if not isinstance(value, Tensor):
        # One graph then serves a learning rate of 1, and later of 0.5.
        is_exact = takes_floats and type(value) is int and float(value) == value
        return number(float(value) if is_exact else value)
    if value.is_cpu:
        return transfer.host_node(value, Shape(value.dtype, tuple(value.shape)))
    return storage.read(value)


def write(target: Tensor, node: Node, may_repeat: bool = False) -> None:
    layout = sizes, strides, _, dtype = layout_of(target)
    repeats = (
        0 in strides and 0 not in sizes and any(n > 1 and not s for n, s in zip(sizes, strides))
    )
    if repeats and not may_repeat:
        raise DeviceError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
    if node.shape != (dtype, sizes):
        node = storage.converted(node, Shape(dtype, tuple(sizes)))
    storage.storage_of(target).write(layout, node, trace.local.trace)


def _deliver(
    schema: Schema, inferred: InferredOp, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Makes the results of an op that has several, or writes them to its `out` arguments."""
    values: list[Node | None] = [node]
    if inferred.parts is not None:
        values = [Node(part, (node,)) if part else None for part in inferred.parts]
    if schema.outs:
        results = [schema.argument(name, args, kwargs) for name in schema.outs]
        for target, value in zip(results[0] if schema.fills_list else results, values):
            assert value is not None
            if target.shape != value.shape.sizes:
                target.resize_(value.shape.sizes)
            write(target, value)
        if schema.fills_list:
            return None
    else:
        pairs, current = zip(values, inferred.factories), trace.local.trace
        results = [factory.create(v, current) if v and factory else None for v, factory in pairs]
    return results[0] if inferred.parts is None else inferred.container(results)


def try_recording(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], part_of: Place | None = None
) -> Any:
    """The op's result, or as a string the reason why it cannot be recorded.

    With `part_of`, it belongs to the op that was recorded there, and is not counted again."""
    if schema.step_size and not kwargs and storage.is_weight(args[0]):
        # PyTorch leaves out an argument that has its default, as a learning rate of 1 does.
        kwargs = {schema.step_size: 1}
    with trace.lock:
        inferred, operands = _examine(schema, args, kwargs)
        if type(inferred) is not InferredOp:
            return inferred
        if schema.overwrites:
            operands[0] = storage.undefined(Shape(args[0].dtype, tuple(args[0].shape)))
        if schema.is_random:
            operands.append(number(random.next_seed()))
        for at, operand in enumerate(operands):
            if type(operand) is not Node:
                operands[at] = _node_of(operand, inferred.takes_floats)
        signature = inferred.signature
        signature = signature.guarded if trace.local.guards_overflow else signature
        node, current = Node(signature, operands, part_of or scope.here()), trace.local.trace
        if schema.is_in_place:
            result = args[0]
            memory = storage.storage_of(result)
            if inferred.replaces and inferred.replaces.nbytes == memory.nbytes:
                memory.replace(node, inferred.replaces.layout, current)
            else:
                write(result, node, schema.overwrites)
        elif inferred.parts is None and not schema.outs:
            result = inferred.factories[0].create(node, current)  # type: ignore[union-attr]
        else:
            result = _deliver(schema, inferred, node, args, kwargs)
        if inferred.checks_values and not checks.will_pass(node):
            current.run(f"{schema.name} had to check its operands")
        elif part_of is None:
            current.note_op(node)
    return result


def _with_tensors_for_numbers(schema: Schema, args: Sequence[Any]) -> Sequence[Any]:
    """Wraps numbers as tensors again. PyTorch unwraps them, though few ops accept them bare."""
    like = next((value for value in args if isinstance(value, torch.Tensor)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value), device="cpu")
        if at in schema.tensor_parameters and isinstance(value, int | float | complex)
        else value
        for at, value in enumerate(args)
    ]


def record(schema: Schema, /, *args: Any, **kwargs: Any) -> Any:
    if schema.is_random and (generator := random.given_generator(args, kwargs)):
        return random.drawing_from(generator, schema.op, args, kwargs)
    for at in schema.unwrapped_positions:
        if at < len(args) and not isinstance(args[at], Tensor) and args[at] is not None:
            args = tuple(_with_tensors_for_numbers(schema, args))
            break
    result = try_recording(schema, args, kwargs)
    return fallback.run(schema, args, kwargs, result) if type(result) is str else result


def record_each(schema: Schema, calls: Sequence[tuple[Any, Any]]) -> list[Any]:
    """Records one op on many (args, kwargs), as a single op of the trace."""
    results, place = list[Any](), scope.here()
    for args, kwargs in calls:
        result = try_recording(schema, args, kwargs, place if results else None)
        results.append(
            fallback.run(schema, args, kwargs, result) if type(result) is str else result
        )
    return results


def update_each(schema: Schema, calls: Sequence[Sequence[Any]]) -> None:
    """As `record_each`, for an op whose results replace the tensors of its first argument."""
    place = scope.here()
    with trace.lock:
        for args in calls:
            inferred, operands = _examine(schema, args, {})
            if isinstance(inferred, str):
                raise DeviceError(f"{schema.name} cannot run on the device: {inferred}")
            nodes = [x if type(x) is Node else _node_of(x) for x in operands]
            node = Node(inferred.signature, nodes, place)
            for target, part in zip(args[0], inferred.parts or ()):
                assert part is not None
                write(target, Node(part, (node,)))
        trace.local.trace.note_op(node)
