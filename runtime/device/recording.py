"""The kernel that nearly every op runs on the device: it adds a node, and computes nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvmcast.runtime.device import fallback, random, scope, storage, trace, transfer
from tvmcast.runtime.device.inference import Recipe, infer, is_liftable
from tvmcast.runtime.device.nodes import Node, Shape, number
from tvmcast.runtime.device.schemas import Schema, check_device, is_ours
from tvmcast.runtime.device.views import Layout, layout_of
from tvmcast.runtime.errors import DeviceError

_MOST_RECIPES = 1 << 15
_recipes: dict[object, Recipe | str] = {}
Operands = list[tuple[torch.Tensor, Layout] | Node]


def _describe(schema: Schema, key: str | int, value: Any, operands: Operands) -> object:
    """What about an argument decides the op's recipe."""
    if isinstance(value, torch.Tensor):
        if not is_ours(value):
            schema.check_host_operand(key, value)
        layout = layout_of(value)
        operands.append((value, layout))
        return layout[0], layout[1], layout[3]
    kind = type(value)
    if kind is list or kind is tuple:
        return tuple([_describe(schema, key, item, operands) for item in value])
    if kind is torch.device:
        check_device(value)
    elif kind is torch.Generator:
        return kind
    return kind, repr(value) if kind is float or kind is complex else value


def _recipe(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], operands: Operands
) -> Recipe | str:
    described: list[object] = [schema, torch.get_default_dtype(), *kwargs]
    arguments: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in arguments:
        if schema.lifts_numbers and type(value) is not torch.Tensor and is_liftable(value):
            operands.append(number(value))
            described.append(type(value))
        else:
            described.append(_describe(schema, key, value, [] if key in schema.outs else operands))
    memo = tuple(described)
    recipe = _recipes.get(memo)
    if recipe is None:
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        recipe = _recipes[memo] = infer(schema, args, kwargs)
    return recipe


def _node_of(operand: tuple[torch.Tensor, Layout] | Node) -> Node:
    if isinstance(operand, Node):
        return operand
    tensor, layout = operand
    if tensor.is_cpu:
        return transfer.host_node(tensor, Shape(tensor.dtype, tuple(tensor.shape)))
    return storage.read(tensor, layout)


def new_tensor(node: Node, layout: Layout) -> torch.Tensor:
    tensor, memory = storage.allocate(layout[0], layout[1], layout[3])
    if memory.nbytes:
        memory.replace(node, layout, trace.local.trace)
    return tensor


def write(target: torch.Tensor, node: Node, may_repeat: bool = False) -> None:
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


def try_recording(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op's result, or as a string the reason why it cannot be recorded."""
    operands: Operands = []
    with trace.lock:
        recipe = _recipe(schema, args, kwargs, operands)
        if isinstance(recipe, str):
            return recipe
        if schema.overwrites:
            operands[0] = storage.undefined(Shape(args[0].dtype, tuple(args[0].shape)))
        if schema.is_random:
            operands.append(number(random.next_seed()))
        node = Node(recipe.signature, list(map(_node_of, operands)), scope.here())
        values: list[Node | None] = [node]
        if recipe.parts is not None:
            values = [Node(part, [node]) if part else None for part in recipe.parts]
        if schema.is_in_place:
            results = [args[0]]
            write(args[0], node, may_repeat=schema.overwrites)
        elif schema.outs:
            results = [schema.argument(name, args, kwargs) for name in schema.outs]
            for target, value in zip(results, values):
                assert value is not None
                if target.shape != value.shape.sizes:
                    target.resize_(value.shape.sizes)
                write(target, value)
        else:
            pairs = zip(values, recipe.layouts)
            results = [new_tensor(v, layout) if v and layout else None for v, layout in pairs]
        trace.local.trace.note_op(node)
    return results[0] if recipe.parts is None else recipe.container(results)


def _with_tensors_for_numbers(schema: Schema, args: Sequence[Any]) -> Sequence[Any]:
    """PyTorch hands a kernel the numbers that it had wrapped, and only some ops take them back."""
    like = next((value for value in args if isinstance(value, torch.Tensor)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(like, value), device="cpu")
        if at in schema.tensor_parameters and isinstance(value, int | float | complex)
        else value
        for at, value in enumerate(args)
    ]


def record(schema: Schema, /, *args: Any, **kwargs: Any) -> Any:
    if not schema.takes_wrapped_numbers:
        for at, value in enumerate(args):
            if at in schema.tensor_parameters and not isinstance(value, torch.Tensor | None):
                args = tuple(_with_tensors_for_numbers(schema, args))
                break
    result = try_recording(schema, args, kwargs)
    return fallback.run(schema, args, kwargs, result) if type(result) is str else result
