"""Computes any value of a fused kernel at an index. The schedule rules supply the loops."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable, storage_dtype
from tvmcast.passes.codegen.builder.loops import Loops
from tvmcast.passes.ir import ops, prim_funcs
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.indexing import broadcast_index, is_tangled, operand_index, reshape_index
from tvmcast.runtime.core.dtypes import FLOATS, HALVES, integer_range, widened
from tvmcast.runtime.core.symbolic import Expr, Shape, Size, Symbol, flatten
from tvmcast.runtime.execution.plan import failure_code

# Rough cycles for one vector access, by which a rule compares loop orders.
_SCATTERED_COST, _DIVISION_COST = 16, 64
_LONGEST_STEP = 4


class Evaluator(Loops):
    failure_address: Value
    call_number: Value
    """Identical kernels are shared, so each is told which call of the plan it is."""

    def __init__(self, graph: Graph, lanes: int) -> None:
        super().__init__(lanes)
        self.graph, self.nodes = graph, graph.nodes()
        (self.root,) = graph.results
        self.results = prim_funcs.results_of(self.root)
        """Where the root has several, it stands for the first."""
        self.access_cost = self.gathers = 0
        self.given: dict[Node, Value] = {}
        """The anchor's values at the position that is being computed."""
        self.parameters: list[tirx.Var] = []
        self.addresses: dict[Node, Value] = {}
        self.buffers: dict[Node, Buffer] = {}

    def parameter(self, name: str) -> Value:
        self.parameters.append(tirx.Var(name, "int64"))
        return Value(self, self.parameters[-1], "int64")

    def take_arguments(self, argument: Callable[[str], Value]) -> None:
        """Binds the addresses of the operands and the results, and then the size symbols."""
        names = {node: f"out{at or ''}" for at, node in enumerate(self.results)}
        for node in (*self.graph.params, *self.results):
            name = names.get(node) or node.attrs["name"]
            self.addresses[node] = argument(name)
            self.buffers[node] = self.memory(f"{name}_memory", self.addresses[node], node.dtype)
        for at, name in enumerate(self.graph.size_symbols()):
            self.define(Symbol(name), argument(f"size{at}"))

    def find(self, *names: str) -> Node | None:
        return next((node for node in self.nodes if node.op in names), None)

    def literal(self, value: ops.Scalar, dtype: str) -> Value:
        if isinstance(value, Expr):
            return elementwise.cast(self.size(value), dtype)
        if dtype in FLOATS:
            with np.errstate(over="ignore"):
                rounded = float(value) if dtype == "float64" else float(np.float32(value))
            constant = self.constant(rounded, widened(dtype))
            return elementwise.cast(constant, dtype) if dtype in HALVES else constant
        low, high = integer_range(dtype)
        wrapped = bool(value) if dtype == "bool" else (int(value) - low) % (high - low + 1) + low
        return self.constant(wrapped, dtype)

    def identity(self, combine: str, dtype: str) -> Value:
        return self.constant(ops.identity(combine, dtype), dtype)

    def _scattered(self, position: Size) -> Value:
        self.gathers += 1
        self.access_cost += _SCATTERED_COST + _DIVISION_COST * self.divides_in_lanes(position)
        return self.size(position, every_lane=True)

    def _short_step(self, position: Size) -> int | None:
        """The step between lanes, if to read all that they span is quicker than to gather."""
        steps = range(2, _LONGEST_STEP + 1) if self.mask is None and self.lanes > 1 else ()
        return next((step for step in steps if self.is_contiguous(position, step)), None)

    def load(self, node: Node, index: Shape) -> Value:
        """Reads a tensor that is in memory: an operand, or the result so far."""
        buffer, position = self.buffers[node], flatten(index, node.shape)
        self.access_cost += 1
        if self.is_uniform(position):
            raw = buffer.load(self.size(position))
        elif self.is_contiguous(position):
            raw = buffer.load(self.size(position), self.lanes, self.mask)
        elif self.mask is None and self.is_contiguous(position, step=-1):
            backwards = buffer.load(self.size(position - (self.lanes - 1)), self.lanes)
            raw = self.shuffle([backwards], range(self.lanes)[::-1])
        elif step := self._short_step(position):
            self.gathers, self.access_cost = self.gathers + 1, self.access_cost + _SCATTERED_COST
            span = buffer.load(self.size(position), step * (self.lanes - 1) + 1)
            raw = self.shuffle([span], range(0, span.lanes, step))
        else:
            positions = self._scattered(position)
            safe = positions if self.mask is None else self.mask.select(positions, 0)
            raw = buffer.load(safe, self.lanes)
        return elementwise.from_storage(raw, node.dtype)

    def store(self, index: Shape, value: Value, result: int = 0) -> None:
        node = self.results[result]
        buffer, position = self.buffers[node], flatten(index, node.shape)
        raw = elementwise.to_storage(value, node.dtype)
        self.access_cost += 1
        if self.is_uniform(position):
            buffer.store(self.size(position), raw if raw.lanes == 1 else self.shuffle([raw], [0]))
        elif self.is_contiguous(position):
            buffer.store(self.size(position), raw.spread(self.lanes), self.mask)
        elif self.mask is None:
            buffer.store(self._scattered(position), raw.spread(self.lanes))
        else:
            positions, values = (self.scratch(t, self.lanes) for t in ("int64", raw.dtype))
            positions.store(0, self.mask.select(self._scattered(position), -1))
            values.store(0, raw.spread(self.lanes))
            with self.loop(0, self.lanes) as lane, self.when(positions.load(lane) >= 0):
                buffer.store(positions.load(lane), values.load(lane))

    def write(self, index: Shape, shape: Shape) -> None:
        """Computes and stores the result at `index` of `shape`, which is any reshape of its own."""
        index = reshape_index(index, shape, self.root.shape)
        self.store(index, self.value(self.root, index))

    def write_each(self, index: Shape) -> None:
        """Stores each operand of the root as one of its results."""
        for result, value in enumerate([self.value(x, index) for x in self.root.args]):
            self.store(index, value, result)

    def finish(self, anchor: Node, index: Shape, value: Value) -> None:
        """Takes the anchor's value at `index` through the epilogue, and stores the result."""
        self.given[anchor] = value
        self.write(index, anchor.shape)

    def value(self, node: Node, index: Shape) -> Value:
        if node in self.given:
            return self.given[node]
        index = broadcast_index(index, node)
        value: Value | None = self.recall((node, index))
        if value is None:
            value = self.scopes[-1].known[node, index] = self._compute(node, index)
        return value

    def mask_value(self, mask: Node, index: Shape, dtype: str) -> Value:
        value = self.value(mask, index)
        return value.select(self.constant(0, dtype), -math.inf) if mask.dtype == "bool" else value

    def under_masks(self, attention: Node, index: Shape, score: Value) -> Value:
        """An attention score at (batch, head, key, query), after the op's masks."""
        for values, replaces in ops.masks_of(attention):
            mask = self.mask_value(values, index, score.dtype)
            score = mask.equals(0.0).select(score, mask) if replaces else score + mask
        return score

    def normaliser(self, attention: Node, total: Value) -> Value:
        """What a query's weighted values are multiplied by, given the sum of its weights."""
        is_zero = total.equals(0.0)
        if not attention.attrs["zero_rows"]:
            keys = attention.args[1].shape[1] if attention.args[1:] else attention.attrs["keys"]
            is_zero = is_zero & self.size(keys).equals(0)
        return is_zero.select(0.0, 1.0 / total)

    def computed_index(
        self, axes: tuple[int, ...], tensors: tuple[Node, ...], x: Node, at: Shape
    ) -> Shape:
        """Where in `x` a gather reads, or a scatter writes, for its own index `at`."""
        remaining = iter(tensors)
        return tuple(
            self.index(self.value(next(remaining), at), extent) if axis == -1 else at[axis]
            for axis, extent in zip(axes, x.shape)
        )

    def _untangled(self, position: Size, extent: Size) -> Size:
        if not is_tangled(position):
            return position
        return self.index(self.size(position, every_lane=True), extent)

    def _compute(self, node: Node, index: Shape) -> Value:
        if node.op in ops.VIEWS:
            inner = map(self._untangled, operand_index(node, index), node.args[0].shape)
            return self.value(node.args[0], tuple(inner))
        match node.op:
            case "input":
                return self.load(node, index)
            case "full":
                return self.literal(node.attrs["value"], node.dtype)
            case "iota":
                position = index[node.attrs["axis"]]
                self.access_cost += _DIVISION_COST * self.divides_in_lanes(position)
                return self.size(position, every_lane=True)
            case "gather":
                x = node.args[0]
                return self.value(
                    x, self.computed_index(node.attrs["axes"], node.args[1:], x, index)
                )
            case "pad":
                fill = self.literal(node.attrs["value"], node.dtype)
                return self._overlay(fill, [(node.args[0], node.attrs["before"])], index)
            case "concat":
                axis, parts = node.attrs["axis"], []
                offset: Size = 0
                for part in node.args:
                    parts.append((part, ops.replaced([0] * node.rank, axis, offset)))
                    offset = offset + part.shape[axis]
                return self._overlay(self.literal(0, node.dtype), parts, index)
        operands = [self.value(arg, index) for arg in node.args]
        if node.op == "cast":
            narrowed = elementwise.cast(operands[0], node.dtype, node.attrs.get("saturate_below"))
            if "guard" in node.attrs:
                self._guard(node.attrs["guard"], operands[0], narrowed)
            return narrowed
        if node.op == "bitcast":
            raw = elementwise.to_storage(operands[0], node.args[0].dtype)
            return elementwise.from_storage(raw.view(storage_dtype(node.dtype)), node.dtype)
        if node.op in ("add", "sub") and node.dtype in FLOATS:
            operands = [self.rounded(x) for x in operands]
        return elementwise.apply(node.op, *operands)

    def failure_word(self) -> Buffer:
        return self.memory(self.name("failure"), self.failure_address, "int64")

    def note_failure(self, condition: Value, guard: int = 0) -> None:
        """Where `condition` holds, leaves this call and guard in the run's failure word.

        The first failure stays. The run goes on, because a thread of the team cannot raise.
        """
        with self.when(condition, probability=1e-6):
            word = self.failure_word()
            with self.when(word.load(0) < 0):
                word.store(0, self.call_number + failure_code(0, guard))

    def _guard(self, number: int, wide: Value, narrowed: Value) -> None:
        is_finite = [elementwise.apply("abs", x) < math.inf for x in (wide, narrowed)]
        overflows = is_finite[0] & ~is_finite[1]
        if self.mask is not None:
            overflows = overflows & self.mask
        self.note_failure(overflows.any(), number)

    def _overlay(self, fill: Value, parts: list[tuple[Node, Shape]], index: Shape) -> Value:
        """The value of whichever part, placed at its offsets, covers `index`."""
        is_uniform = all(map(self.is_uniform, index))
        result = Variable(fill.spread(1 if is_uniform else self.lanes))
        for part, offsets in parts:
            inner = tuple(position - offset for position, offset in zip(index, offsets))
            tests = [self.is_below(-1, p) for p, offset in zip(inner, offsets) if offset != 0]
            tests += [self.is_below(p, extent) for p, extent in zip(inner, part.shape)]
            needed = [test for test in tests if test is not None]
            inside = functools.reduce(Value.__and__, needed, self.constant(True, "bool"))
            self.access_cost += _DIVISION_COST * (
                inside.lanes > 1 and any(map(self.divides_in_lanes, inner))
            )
            with self.masked(inside):
                # With a real lane inside, whatever is the same in all lanes is in range.
                reached = inside if inside.lanes == 1 or self.mask is None else self.mask.any()
                with self.when(reached):
                    value = self.value(part, inner)
                    result.set(inside.select(value, result.get()) if inside.lanes > 1 else value)
        return result.get()
