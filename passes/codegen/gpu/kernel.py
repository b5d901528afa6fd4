"""One launch of a GPU kernel, under construction. Each thread computes on scalars.

Whatever CUDA and ROCm spell differently is a call to a `tvmcast_` function, which
`compiler/backends/gpu_prelude.cu` and `compiler/backends/gpu_prelude.ll` define.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from tvm import ir, tirx

from tvmcast.passes.codegen.builder.code import (
    Buffer,
    Number,
    Scope,
    Value,
    Variable,
    storage_dtype,
)
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.passes.codegen.gpu.machine import THREADS, Gpu
from tvmcast.passes.ir.graph import Graph, Node, topological
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import (
    Atom,
    Binary,
    Shape,
    Size,
    Symbol,
    at_least,
    ceildiv,
    product,
    terms,
    unflatten,
)
from tvmcast.runtime.execution.gpu.code import ALIGNMENT

_LIBRARY_NAMES = {"fmuladd": "fma", "roundeven": "rint"}
_WRAPPING: dict[object, str] = {Value.__add__: "add", Value.__sub__: "sub", Value.__mul__: "mul"}
_MOST_BLOCKS = _LARGEST_INT32 = 2**31 - 1


def _reach(size: Size) -> float:
    """A bound on the magnitude of `size`, and of each step toward it."""

    def of(atom: Atom) -> float:
        if isinstance(atom, Binary):
            return max(_reach(atom.left), 0 if atom.kind == "floordiv" else _reach(atom.right))
        assert isinstance(atom, Symbol)
        return math.inf if atom.extent is None else max(_reach(atom.extent), 1)

    return sum(abs(scale) * math.prod(map(of, atoms)) for atoms, scale in terms(size))


class Kernel(Evaluator):
    """Builds the TIR of one GPU kernel.

    Its parameters are the address of the run's failure word, the number of this call in the plan,
    the number of this repeat, and then its operands' and result's addresses and its sizes.
    """

    has_fast_library = True

    def __init__(self, graph: Graph, gpu: Gpu) -> None:
        super().__init__(graph, lanes=1)
        self.gpu = gpu
        self.blocks: Size = 0
        self.repeats: Size = 1
        self.copies: list[tuple[int, int]] = []
        """If it only copies: for each copy, which of its tensors are the source and the target."""
        self.blocks_at_once = 0
        """How many a multiprocessor must hold. Untold, nvcc spills a little to fit in one more."""
        self.shared_bytes = 0
        self._shared: list[tuple[tuple[str, int], Buffer]] = []
        self._spare = self._shared.copy()
        self.failure_address, self.call_number, self.repeat = map(
            self.parameter, ("failure", "call", "repeat")
        )
        self._axes = {"blockIdx.x": _MOST_BLOCKS, "threadIdx.x": THREADS}
        self._ids = [tirx.Var(name, "int32") for name in self._axes]
        self._block, self.thread = (Value(self, var, "int32").convert("int64") for var in self._ids)
        self.block, self._all_results = self._block, self.results
        self.take_arguments(self._argument)

    def _argument(self, name: str) -> Value:
        """A size that is negative is minus the address at which the size lies."""
        value = self.parameter(name)
        if not name.startswith("size"):
            return value
        size = Variable(value)
        with self.when(value < 0):
            size.set(self.memory(f"{name}_memory", 0 - value, "int64").load(0))
        return size.get()

    def add_part(self, rule: Callable[["Kernel"], None], root: Node, result: int | None) -> None:
        """Gives `rule` the next blocks, for `root`: the whole kernel, or one `result` of it.

        A launch may have more blocks than its sizes need, and those do nothing.
        """
        if result is not None:
            self.root, self.results, self.nodes = root, [root], topological([root])
            for places in (self.addresses, self.buffers):
                places[root] = places[self._all_results[result]]  # type: ignore[assignment]
        first, self.blocks, self.given, self._spare = self.blocks, 0, {}, self._shared.copy()
        self.block = self._block - self.size(first)
        self.scopes.append(Scope())
        rule(self)
        body = self.scopes.pop().body()
        is_inside = (self.block >= 0) & (self.block < self.size(self.blocks))
        is_whole = result is None and isinstance(self.blocks, int)
        self.emit(body if is_whole else tirx.IfThenElse(is_inside.expr, body, None))
        self.blocks = first + self.blocks

    def position_of(self, tensor: Node) -> int:
        """Which of the kernel's operands and results it is."""
        addresses = list(self.addresses.values())
        return addresses.index(self.addresses[tensor])

    def function(self, name: str) -> tirx.PrimFunc:
        assert self.shared_bytes <= self.gpu.shared_bytes
        body = self.scopes[0].body()
        for var, (tag, extent) in reversed(list(zip(self._ids, self._axes.items()))):
            axis = tirx.IterVar(ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", tirx.IntImm("int32", extent), body)
        attrs = {
            "global_symbol": name,
            "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
            "tirx.kernel_launch_params": list(self._axes),
            "tirx.is_global_func": True,
        }
        if self.blocks_at_once:
            attrs["tirx.launch_bounds_min_blocks_per_sm"] = self.blocks_at_once
        return tirx.PrimFunc(self.parameters, body).with_attr(attrs)

    def call(self, name: str, dtype: str, *operands: Value | ir.Expr) -> Value:
        exprs = (x.expr if isinstance(x, Value) else x for x in operands)
        return self.let(tirx.call_extern(dtype, f"tvmcast_{name}", *exprs), dtype)

    def constant(self, value: Value | Number, dtype: str) -> Value:
        """Makes a constant, from its bits where CUDA C has no literal for it."""
        if isinstance(value, float) and not math.isfinite(value):
            bits = f"int{8 * ITEMSIZE[dtype]}"
            return super().constant(int(np.array(value, dtype).view(bits)), bits).view(dtype)
        if dtype == "int64" and not isinstance(value, Value) and value == -(2**63):
            return ~super().constant(2**63 - 1, dtype)
        return super().constant(value, dtype)

    def library_symbol(self, name: str, dtype: str) -> str:
        return f"tvmcast_{name}_{dtype}"

    def intrinsic(self, name: str, *operands: Value | Number) -> Value:
        values = self.align(*operands)
        dtype = values[0].dtype
        return self.call(f"{_LIBRARY_NAMES.get(name, name)}_{dtype}", dtype, *values)

    def wrapped(
        self, function: Callable[[Value, Value], Value], left: Value, right: Value
    ) -> Value:
        operands = (x.convert("int64") for x in (left, right))
        return self.call(_WRAPPING[function], "int64", *operands).convert(left.dtype)

    def half_to_float(self, bits: Value) -> Value:
        return self.call("half_to_float", "float32", bits)

    def float_to_half(self, value: Value) -> Value:
        return self.call("float_to_half", "uint16", value)

    def _with_odds(self, condition: ir.Expr, probability: float) -> ir.Expr:
        return condition

    def _binary(self, atom: Binary, every_lane: bool) -> Value:
        """Computes a division or an extremum, in 32 bits if it fits, which divides faster."""
        is_small = at_least(atom.left, 0) and at_least(2**31 - 1, atom.left)
        if atom.kind != "floordiv" or not is_small or not isinstance(atom.right, int):
            return super()._binary(atom, every_lane)
        return (self.size(atom.left).convert("uint32") / atom.right).convert("int64")

    def size(self, size: Size, every_lane: bool = False) -> Value:
        """Computes `size`, in 32 bits if it fits, as a GPU's registers have 32."""
        if isinstance(size, int) or _reach(size) > _LARGEST_INT32:
            return super().size(size, every_lane)
        parts = []
        for atoms, scale in terms(size):
            factors = [self._atom(atom, every_lane).convert("uint32") for atom in atoms]
            if scale != 1 or not factors:
                factors.append(self.constant(scale % 2**32, "uint32"))
            parts.append(functools.reduce(Value.__mul__, factors))
        return functools.reduce(Value.__add__, parts).convert("int32").convert("int64")

    def scratch(self, dtype: str, size: int) -> Buffer:
        """A thread's own memory, which stays in registers if each index is a constant."""
        return Buffer(self, self._local("local", dtype, size), dtype)

    def zeros(self, dtype: str, size: int) -> Buffer:
        registers = self.scratch(dtype, size)
        for at in range(size):
            registers.store(at, self.constant(0, dtype))
        return registers

    def shared_memory(self, dtype: str, size: int) -> Buffer:
        """Parts that run side by side have blocks of their own, and so use the same arrays."""
        for at, (kind, buffer) in enumerate(self._spare):
            if kind == (dtype, size):
                del self._spare[at]
                return buffer
        self.shared_bytes += size * np.dtype(dtype).itemsize
        with self.hoisted(0):
            extent = [tirx.IntImm("int64", size)]
            var = tirx.decl_buffer(extent, dtype, self.name("shared"), scope="shared", layout=None)
            self.emit(tirx.AllocBuffer(var))
        self._shared.append(((dtype, size), Buffer(self, var, dtype)))
        return self._shared[-1][1]

    def fetched(self, address: Value, dtype: str) -> list[Value]:
        """The raw values in the 16 bytes at `address`, by one load."""
        registers = self.scratch(storage_dtype(dtype), count := ALIGNMENT // ITEMSIZE[dtype])
        self.call("fetch", "int32", registers.address(0), address)
        return [registers.load(at) for at in range(count)]

    def barrier(self) -> None:
        self.call("barrier", "int32")

    def commit_copies(self) -> None:
        """Closes a group of the copies that run in the background."""
        if self.gpu.copies_in_background:
            self.call("commit", "int32")

    def wait_for_copies(self, but_latest: bool = False) -> None:
        """Waits for this thread's closed groups, and then for the other threads."""
        if self.gpu.copies_in_background:
            self.call("wait_but_latest" if but_latest else "wait", "int32")
        self.barrier()

    def from_lane(self, value: Value, lane: Value) -> Value:
        """The float `value` of another lane of this wavefront."""
        if value.dtype == "float64":
            halves = (
                (value.view("uint64") >> at).convert("uint32").view("float32") for at in (0, 32)
            )
            low, high = (self.from_lane(x, lane).view("uint32").convert("uint64") for x in halves)
            return (low | high << 32).view("float64")
        return self.call("shuffle", "float32", value, lane.convert("int32"))

    def block_in(self, tasks: Shape) -> Shape:
        """Launches a block for each index of `tasks`, and returns this one's."""
        self.blocks = product(tasks)
        return unflatten(self.index(self.block, self.blocks), tasks)

    @contextlib.contextmanager
    def thread_in(self, shape: Shape) -> Iterator[Shape]:
        """Launches a thread for each index of `shape`."""
        total = product(shape)
        self.blocks = ceildiv(total, THREADS)
        position = self.block * THREADS + self.thread
        with self.when(position < self.size(total)):
            yield unflatten(self.index(position, total), shape)

    @contextlib.contextmanager
    def parallel(self, extent: Size, work: Size) -> Iterator[Size]:
        with self.thread_in((extent,)) as (index,):
            yield index

    def is_inside(self, position: Value, extent: Size) -> Value:
        """Whether `position`, which is at most a few tiles too far, is below `extent`."""
        dtype = "int32" if 2 * _reach(extent) < _LARGEST_INT32 else "int64"
        return position.convert(dtype) < self.size(extent).convert(dtype)

    def clamped(self, position: Value, extent: Size) -> Size:
        """An index that repeats the last one beyond the end, so that loads need no branch."""
        return self.index(position.at_most(self.size(extent - 1)), extent)
