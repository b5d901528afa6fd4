"""A CPU kernel under construction."""

import contextlib
import math
import operator
from collections.abc import Iterator

from tvm import ir, tirx

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Number, Value
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node, topological
from tvmcast.passes.ir.indexing import broadcast_index, is_tangled, operand_index
from tvmcast.passes.transforms.attention import FOR_TRAINING
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Shape, Size, estimate, flatten, substitute, symbols, terms

CHAINS = 4
"""How many independent chains of arithmetic it takes to keep a core busy."""
_IN_TILES = ("gemm", "integer_gemm", "attention", *FOR_TRAINING, "recurrent")
_FOLDED = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: operator.floordiv,
    tirx.RShift: operator.rshift,
}
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_VALUES = 8, 256
# TIR has no way to forbid unrolling. LLVM copies no loop that holds this, and emits nothing for it.
_KEEP_ROLLED = """
declare void @llvm.sideeffect()
define i32 @keep_rolled() {
  call void @llvm.sideeffect() noduplicate
  ret i32 0
}
"""
_ROLLED = tirx.Evaluate(tirx.call_extern("int32", "keep_rolled"))


class Kernel(Evaluator):
    """Builds the TIR of one CPU kernel.

    Its parameters are the address of the run's table, the number of this call in the plan, and then
    the positions in the table of its operands, its results and its size symbols.
    """

    def __init__(self, graph: Graph, machine: Machine, runs_once: bool = False) -> None:
        heavy = (n.dtype for n in graph.nodes() if n.op in _IN_TILES)
        self.sum_dtype = next(heavy, "float32")
        super().__init__(graph, machine.lanes(self.sum_dtype))
        self.machine, self.runs_once = machine, runs_once
        self.imported = ""
        """LLVM IR that defines what the kernel calls."""
        self.symbol = ""
        self.callee: tirx.PrimFunc | None = None
        """A function that it calls, which TVM's passes have yet to lower."""
        self._chunk_bits: Value | None = None
        self._declare_parameters()

    def _declare_parameters(self) -> None:
        address, self.call_number = self.parameter("table"), self.parameter("call")
        self.failure_address = address - ITEMSIZE["int64"]
        table = self.memory("words", address, "int64")
        self._chunk_bits = table.load(-2)
        self.take_arguments(lambda name: table.load(self.parameter(f"{name}_at")))

    def chunk_bits(self) -> Value:
        return self._chunk_bits or super().chunk_bits()

    def function(self) -> tirx.PrimFunc:
        imported, body = ir.StringImm(_KEEP_ROLLED + self.imported), self.scopes[0].body()
        return tirx.PrimFunc(
            self.parameters, tirx.AttrStmt(0, "pragma_import_llvm", imported, body)
        )

    def shortcut(self, node: type, left: Value | Number, right: Value | Number) -> Value | None:
        """Folds constants, and leaves an offset or a factor in the expressions that use it.

        Each value that has a statement costs TVM and LLVM a stack slot and a debug record.
        """
        left, right = self.constant(left, "int64"), self.constant(right, "int64")
        if node in (tirx.Add, tirx.Mul) and left.number is not None:
            left, right = right, left
        if node not in _FOLDED or right.number is None:
            return None
        if right.number == (node in (tirx.Mul, tirx.Div)):
            return left
        if left.number is not None and 0 <= left.number < 1 << 31 and 0 < right.number < 1 << 31:
            return self.constant(_FOLDED[node](left.number, right.number), "int64")
        if node is tirx.Div or left.lanes > 1:
            return None
        return Value(self, node(left.expr, right.expr), "int64")

    def size(self, size: Size, every_lane: bool = False) -> Value:
        """Computes `size`, reusing any value in scope that differs from it by a constant."""
        offset = dict(terms(size)).get((), 0)
        key = size - offset, every_lane
        value: Value | None = self.recall(key)
        if value is None:
            in_tile = self.scopes[-1].has_tile and not every_lane
            value = self._in_tile(key[0]) if in_tile else super().size(*key)
            self.scopes[-1].known[key] = value
        return value + offset

    def opaque(self, value: Value) -> Value:
        """The same integer, but one whose origin LLVM cannot see."""
        return value ^ self.call_number >> 62

    def _in_tile(self, size: Size) -> Value:
        """Computes a position in a tile's loop as a step from an opaque start.

        LLVM's strength reduction would try every grouping of the start's terms.
        """
        outside = len(self.scopes) - 2
        fixed = {leaf for leaf in symbols(size) if self._indices[leaf].depth <= outside}
        start = substitute(size, lambda leaf: leaf.expr if leaf in fixed else 0)
        if not fixed or len(terms(start)) < 2 or fixed & symbols(size - start):
            return super().size(size)
        with self.hoisted(outside):
            first = self.opaque(self.size(start))
        return first + super().size(size - start)

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, trips: int = 4) -> Iterator[Value]:
        """A loop that LLVM may copy only if it is short, or its body says that this pays.

        Unrolling the others doubles the time of a build, and gains nothing.
        """
        first, last = (self.constant(end, "int64").number for end in (start, stop))
        steps, before = math.inf if first is None or last is None else last - first, self.names
        with super().loop(start, stop, trips) as step:
            yield step
            is_short = steps <= _MOST_UNROLLED_STEPS
            is_short &= steps * (self.names - before) <= _MOST_UNROLLED_VALUES
            if self.runs_once or not (is_short or self.scopes[-1].may_be_copied):
                self.emit(_ROLLED)

    @contextlib.contextmanager
    def rolled(self, extent: Size) -> Iterator[Size]:
        """A loop that is never unrolled whole, because LLVM cannot see its length."""
        if extent == 1:
            yield 0
            return
        with self.loop(0, self.opaque(self.size(extent)), estimate(extent)) as step:
            yield self.index(step, extent)

    def rounded(self, value: Value) -> Value:
        # Which products LLVM would fuse depends on the loops around them, and so on the batch.
        is_literal = isinstance(value.expr, tirx.FloatImm)
        return value if is_literal else self.intrinsic("arithmetic.fence", value)

    def store_mask(self, mask: Value, dtype: str) -> Value:
        # AVX-512 can narrow integers as it stores them. If LLVM knows that only one lane is on, it
        # stores that lane at its old width, over what follows.
        may_narrow = self.machine.vector_bytes == 64 and "float" not in dtype and dtype != "int64"
        return mask & (self.call_number >= 0) if may_narrow else mask

    def _outside(self, anchor: Node | None) -> list[Node]:
        return topological([self.root], stop=[anchor] if anchor else [])

    def beside(self, anchor: Node) -> list[Node]:
        """The result, and the tensors as large as it that the epilogue reads."""
        inputs = (node for node in self._outside(anchor) if node.op == "input")
        return [self.root, *(node for node in inputs if node.numel == anchor.numel)]

    def exceeds_cache(self, node: Node) -> bool:
        return estimate(node.numel) * ITEMSIZE[node.dtype] >= self.machine.level2_bytes

    def prefetch(self, node: Node, index: Shape) -> None:
        """Prefetches an element of the result or of an operand, or of a view of either.

        `index` may lie beyond it.
        """
        while node not in self.buffers and node.op in ops.VIEWS and not any(map(is_tangled, index)):
            node, index = node.args[0], operand_index(node, broadcast_index(index, node))
        if node in self.buffers:
            self.buffers[node].prefetch(self.size(flatten(index, node.shape)))

    def chains(self, anchor: Node | None = None) -> int:
        """How many vectors should go through the ops around `anchor` side by side."""
        is_long = any(node.op in elementwise.POLYNOMIALS for node in self._outside(anchor))
        return CHAINS if is_long and not self.runs_once else 1
