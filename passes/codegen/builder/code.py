"""A small builder of TIR statements with explicit vectors.

Values are built from raw TIR nodes and no simplifier runs on them later, because TVM's folds
`x * 0` and `x - x` without regard to NaN.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tvmcast.runtime.core.dtypes import DTYPES, ITEMSIZE

Number = bool | int | float
_UNBOUNDED = 2**60
_MOST_LANES = 16
_FIRST = tvm_ffi.Array([tirx.IntImm("int64", 0)])


def type_name(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


@functools.cache
def _local_type(dtype: str, size: int) -> ir.Type:
    return tirx.decl_buffer([tirx.IntImm("int64", size)], dtype, scope="local", layout=None).ty


@functools.lru_cache(maxsize=1 << 12)
def _integer(dtype: str, value: int) -> ir.Expr:
    return tirx.IntImm(dtype, value)


def storage_dtype(dtype: str) -> str:
    return DTYPES[dtype].storage or dtype


def _operator(node: type, reflected: bool = False) -> Callable[[Value, Value | Number], Value]:
    def method(self: Value, other: Value | Number) -> Value:
        operands = (other, self) if reflected else (self, other)
        if self.dtype == "int64" and (short := self.code.shortcut(node, *operands)):
            return short
        left, right = self.code.align(*operands)
        dtype = "bool" if node in (tirx.EQ, tirx.LT, tirx.LE) else left.dtype
        logical = {tirx.BitwiseAnd: tirx.And, tirx.BitwiseOr: tirx.Or}
        build = logical.get(node, node) if left.dtype == "bool" else node
        return self.code.let(build(left.expr, right.expr), dtype, left.lanes)

    return method


@dataclass(eq=False)
class Value:
    """A scalar or a vector in a register. A scalar is broadcast when it meets a vector."""

    code: Code
    expr: ir.Expr
    dtype: str
    lanes: int = 1
    number: int | None = None
    """The integer that it is, if that is known."""

    __add__, __radd__ = _operator(tirx.Add), _operator(tirx.Add, reflected=True)
    __sub__, __rsub__ = _operator(tirx.Sub), _operator(tirx.Sub, reflected=True)
    __mul__, __rmul__ = _operator(tirx.Mul), _operator(tirx.Mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(tirx.Div), _operator(tirx.Div, reflected=True)
    __mod__ = _operator(tirx.Mod)
    __lt__, __gt__ = _operator(tirx.LT), _operator(tirx.LT, reflected=True)
    __le__, __ge__ = _operator(tirx.LE), _operator(tirx.LE, reflected=True)
    __and__, __or__ = _operator(tirx.BitwiseAnd), _operator(tirx.BitwiseOr)
    __xor__ = _operator(tirx.BitwiseXor)
    __lshift__, __rshift__ = _operator(tirx.LShift), _operator(tirx.RShift)
    equals = _operator(tirx.EQ)

    def wrapping(self, operator: Callable[[Value, Value], Value], other: Value | Number) -> Value:
        """Arithmetic in which integers wrap. In TIR even unsigned overflow is undefined."""
        left, right = self.code.align(self, other)
        return operator(left, right) if self.is_float else self.code.wrapped(operator, left, right)

    def __invert__(self) -> Value:
        node = tirx.Not if self.dtype == "bool" else tirx.BitwiseNot
        return self.code.let(node(self.expr), self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def convert(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        return self.code.let(tirx.Cast(type_name(dtype, self.lanes), self.expr), dtype, self.lanes)

    def view(self, dtype: str) -> Value:
        """The same bits as another type of the same width."""
        if dtype == self.dtype:
            return self
        # C takes the operand's address for this, which a literal does not have.
        is_literal = isinstance(self.expr, tirx.IntImm | tirx.FloatImm)
        source = self.code.let(self.expr, self.dtype) if is_literal else self
        expr = tirx.reinterpret(type_name(dtype, self.lanes), source.expr)
        return self.code.let(expr, dtype, self.lanes)

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        return Value(self.code, tirx.Broadcast(self.expr, lanes), self.dtype, lanes)

    def select(self, chosen: Value | Number, otherwise: Value | Number) -> Value:
        yes, no = self.code.align(chosen, otherwise)
        lanes = max(self.lanes, yes.lanes)
        operands = (value.spread(lanes).expr for value in (self, yes, no))
        return self.code.let(tirx.Select(*operands), yes.dtype, lanes)

    def at_most(self, limit: Value | Number) -> Value:
        """The lesser value, or this one if it is NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Value | Number) -> Value:
        return (self < limit).select(limit, self)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        call = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", self.expr)
        return self.code.let(call, "bool")


class Buffer:
    """Memory that is addressed by element, holding the raw storage type."""

    def __init__(self, code: Code, var: ir.Var, dtype: str) -> None:
        self.code, self.var, self.dtype = code, var, dtype

    def positions(self, position: Value | int, lanes: int) -> ir.Expr:
        start = self.code.constant(position, "int64")
        if start.lanes == lanes:
            return start.expr
        return tirx.Ramp(start.expr, _integer("int64", 1), lanes)

    def load(self, position: Value | int, lanes: int = 1, mask: Value | None = None) -> Value:
        """Reads `lanes` neighbours, or a vector of positions. Masked lanes are zero."""
        positions = self.positions(position, lanes)
        if mask is None:
            return self.code.let(tirx.BufferLoad(self.var, [positions]), self.dtype, lanes)
        load = tirx.op.masked_load(type_name(self.dtype, lanes), self.var, positions, mask.expr)
        return mask.select(self.code.let(load, self.dtype, lanes), 0)

    def store(self, position: Value | int, value: Value, mask: Value | None = None) -> None:
        positions = self.positions(position, value.lanes)
        if mask is None:
            self.code.emit(tirx.BufferStore(self.var, value.expr, [positions]))
        else:
            mask = self.code.store_mask(mask, value.dtype)
            store = tirx.op.masked_store(self.var, value.expr, positions, mask.expr)
            self.code.emit(tirx.Evaluate(store))

    def vectors(self, lanes: int) -> Callable[[Value], Value]:
        return functools.partial(self.load, lanes=lanes)

    def address(self, position: Value | int) -> ir.Expr:
        return tirx.address_of(tirx.BufferLoad(self.var, [self.positions(position, 1)]))

    def prefetch(self, position: Value) -> None:
        """Asks for a line in the second-level cache. It need not lie inside the buffer."""
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", self.address(position), 0, 2, 1)
        self.code.emit(tirx.Evaluate(call))


class Variable:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.lanes
        self._is_bool = initial.dtype == "bool"
        self._slot = initial.code.scratch(storage_dtype(initial.dtype), initial.lanes)
        self._all = tvm_ffi.Array([self._slot.positions(0, initial.lanes)])
        load = tirx.BufferLoad(self._slot.var, self._all)
        self.live = Value(initial.code, load, self._slot.dtype, initial.lanes)
        """What it holds where this is used. It costs no statement, unlike the copy from `get`."""
        self.set(initial)

    def get(self) -> Value:
        value = self._slot.code.let(self.live.expr, self.live.dtype, self._lanes)
        return value > 0 if self._is_bool else value

    def set(self, value: Value) -> None:
        value = value.convert(self._slot.dtype).spread(self._lanes)
        self._slot.code.emit(tirx.BufferStore(self._slot.var, value.expr, self._all))


@dataclass
class Scope:
    statements: list[tirx.Stmt] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)
    """What has been computed here, and can be used again by the scopes inside."""
    has_tile: bool = False
    """Whether a register tile accumulates here."""
    may_be_copied: bool = False
    """Whether it pays to unroll or unswitch the loop whose body this is."""

    def body(self) -> tirx.Stmt:
        if len(self.statements) > 1:
            return tirx.SeqStmt(self.statements)
        return self.statements[0] if self.statements else tirx.Evaluate(0)


class Code:
    """The body of one function, under construction."""

    has_fast_library = False
    """Whether to call a library for the rarer float32 functions, which a CPU does lane by lane."""
    leaves_math_to_tvm = False

    def __init__(self) -> None:
        self.scopes = [Scope()]
        self.names = 0
        """How many have been given out."""

    def name(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names - 1}"

    def emit(self, statement: tirx.Stmt) -> None:
        self.scopes[-1].statements.append(statement)

    def shortcut(self, node: type, left: Value | Number, right: Value | Number) -> Value | None:
        """The result of an operator on int64, if it can be had without a statement."""
        return None

    def let(self, expr: ir.Expr, dtype: str, lanes: int = 1) -> Value:
        """Computes `expr` here, once."""
        if len(self.scopes) == 1 and (dtype, lanes) == ("int64", 1):
            var = tirx.Var(self.name("v"), dtype)
            self.emit(tirx.Bind(var, expr))
            return Value(self, var, dtype)
        if dtype == "bool":
            # TVM allocates a bit for each lane of a bool, and then stores a byte.
            byte = self.let(tirx.Cast(type_name("uint8", lanes), expr), "uint8", lanes)
            return Value(self, tirx.NE(*(x.expr for x in self.align(byte, 0))), dtype, lanes)
        # TVM's code generator analyses every Bind, slowly, and fails on vectors of bools. It leaves
        # a one-element buffer alone, and LLVM turns that into a register.
        slot = self._local("v", type_name(dtype, lanes), 1)
        self.emit(tirx.BufferStore(slot, expr, _FIRST))
        return Value(self, tirx.BufferLoad(slot, _FIRST), dtype, lanes)

    def _local(self, prefix: str, dtype: str, size: int) -> ir.Var:
        var = tirx.Var(self.name(prefix), _local_type(dtype, size))
        self.emit(tirx.AllocBuffer(var))
        return var

    def constant(self, value: Value | Number, dtype: str) -> Value:
        if isinstance(value, Value):
            return value
        if "float" in dtype:
            return Value(self, tirx.FloatImm(dtype, float(value)), dtype)
        return Value(self, _integer(dtype, int(value)), dtype, number=int(value))

    def align(self, *operands: Value | Number) -> list[Value]:
        """The operands as values with one type and width."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(value.lanes for value in values)
        return [self.constant(x, values[0].dtype).spread(lanes) for x in operands]

    def intrinsic(self, name: str, *operands: Value | Number) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        values = self.align(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        exprs = (value.expr for value in values)
        call = tirx.call_llvm_pure_intrin(type_name(dtype, lanes), f"llvm.{name}", *exprs)
        return self.let(call, dtype, lanes)

    def store_mask(self, mask: Value, dtype: str) -> Value:
        """The mask as a store of `dtype` should be given it."""
        return mask

    def library_symbol(self, name: str, dtype: str) -> str:
        return name + ("f" if dtype == "float32" else "")

    def wrapped(
        self, function: Callable[[Value, Value], Value], left: Value, right: Value
    ) -> Value:
        # LLVM narrows this back to one instruction.
        return function(left.convert("int128"), right.convert("int128")).convert(left.dtype)

    def half_to_float(self, bits: Value) -> Value:
        return bits.view("float16").convert("float32")

    def float_to_half(self, value: Value) -> Value:
        return value.convert("float16").view("uint16")

    def rounded(self, value: Value) -> Value:
        """The same float, as an operand that cannot become part of a fused multiply-add."""
        return value

    def fma(self, left: Value | Number, right: Value | Number, addend: Value | Number) -> Value:
        a, b, c = self.align(left, right, addend)
        return self.intrinsic("fmuladd", a, b, c) if a.is_float else a * b + c

    def ramp(self, start: Value, lanes: int) -> Value:
        return self.let(
            tirx.Ramp(start.expr, tirx.IntImm(start.dtype, 1), lanes), start.dtype, lanes
        )

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        expr = tirx.Shuffle([each.expr for each in vectors], [_integer("int32", n) for n in picks])
        return self.let(expr, vectors[0].dtype, len(picks))

    def interleave(self, even: Value, odd: Value) -> list[Value]:
        """Two vectors that take their lanes from `even` and `odd` by turns."""
        picks = [lane // 2 + even.lanes * (lane % 2) for lane in range(2 * even.lanes)]
        return [self.shuffle([even, odd], picks[at : at + even.lanes]) for at in (0, even.lanes)]

    def transpose(self, rows: list[Value]) -> list[Value]:
        """Transposes a square of vectors, by interleaving its halves log2(n) times."""
        half = len(rows) // 2
        for _ in range(half.bit_length()):
            rows = [row for pair in zip(rows, rows[half:]) for row in self.interleave(*pair)]
        return rows

    def scratch(self, dtype: str, size: int) -> Buffer:
        """Memory on the running thread's stack."""
        if size <= _MOST_LANES:
            return Buffer(self, self._local("local", dtype, size), dtype)
        # TVM aligns an array of scalars to 16 bytes, where wide vectors straddle cache lines.
        lines = self._local("lines", "int64x8", -(-size * ITEMSIZE[dtype] // 64))
        return self._view(
            self.name("local"), tirx.address_of(tirx.BufferLoad(lines, _FIRST)), dtype
        )

    def memory(self, name: str, address: Value, dtype: str) -> Buffer:
        """The memory at `address`, which need only be aligned to one element."""
        return self._view(name, address.convert("uint64").expr, dtype)

    def _view(self, name: str, address: ir.Expr, dtype: str) -> Buffer:
        element = ir.PrimType(storage_dtype(dtype))
        pointer = tirx.Var(f"{name}_data", ir.PointerType(element, "global"))
        self.emit(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, address)))
        return self.elements(name, pointer, dtype)

    def elements(self, name: str, pointer: ir.Expr, dtype: str) -> Buffer:
        stored, shape = storage_dtype(dtype), [tirx.IntImm("int64", _UNBOUNDED)]
        var = tirx.decl_buffer(shape, stored, name, data_alignment=ITEMSIZE[dtype], layout=None)
        self.emit(tirx.DeclBuffer(var, data=pointer))
        return Buffer(self, var, stored)

    def require(self, condition: Value, error: str, message: str) -> None:
        # The Python constructor passes its first two arguments in the wrong order.
        self.emit(tirx.AssertStmt(condition.expr, ir.StringImm(error), [ir.StringImm(message)]))

    def recall(self, key: Hashable) -> Any:
        return next((s.known[key] for s in reversed(self.scopes) if key in s.known), None)

    @contextlib.contextmanager
    def nested(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        self.scopes.append(Scope())
        yield
        body = self.scopes.pop().body()
        self.emit(wrap(body))

    def side_by_side(self, count: int) -> Iterator[int]:
        """Interleaves the statements of `count` bodies, none of which reads what another writes.

        A core overlaps too little of one long chain of arithmetic with the next, and LLVM leaves
        them in the order given.
        """
        bodies = []
        for number in range(count):
            self.scopes.append(Scope())
            yield number
            bodies.append(self.scopes.pop().statements)
        for statements in itertools.zip_longest(*bodies):
            self.scopes[-1].statements += [each for each in statements if each is not None]

    @contextlib.contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Emits into an enclosing scope, ahead of the statement that is being built there."""
        inner = self.scopes[depth + 1 :]
        del self.scopes[depth + 1 :]
        yield
        self.scopes.extend(inner)

    def _with_odds(self, condition: ir.Expr, probability: float) -> ir.Expr:
        """Tells LLVM how likely `condition` is.

        TVM marks every branch as taken a million times to one. LLVM then takes the deepest loop for
        the hottest, and spills a matmul's accumulators to serve its epilogue.
        """
        operands = tirx.Cast("int32", condition), _integer("int32", 1)
        odds = tirx.FloatImm("float64", probability)
        call = tirx.call_llvm_pure_intrin("int32", "llvm.expect.with.probability", *operands, odds)
        return tirx.NE(call, _integer("int32", 0))

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, trips: int = 4) -> Iterator[Value]:
        """Counts from `start` up to `stop`, which is expected to take about `trips` steps."""
        counter = self._local("i", "int64", 1)
        self.emit(tirx.BufferStore(counter, self.constant(start, "int64").expr, _FIRST))
        step = Value(self, tirx.BufferLoad(counter, _FIRST), "int64")
        running = tirx.LT(step.expr, self.constant(stop, "int64").expr)
        condition = self._with_odds(running, 1 - 1 / (min(trips, 1024) + 1))
        with self.nested(lambda body: tirx.While(condition, body)):
            yield step
            self.emit(tirx.BufferStore(counter, (step + 1).expr, _FIRST))

    @contextlib.contextmanager
    def parallel_slots(self, count: Value) -> Iterator[Value]:
        var = tirx.Var(self.name("i"), "int64")
        bounds = tirx.IntImm("int64", 0), count.expr
        with self.nested(lambda body: tirx.For(var, *bounds, tirx.ForKind.PARALLEL, body)):
            yield Value(self, var, "int64")

    def when(
        self, condition: Value, probability: float = 0.5
    ) -> contextlib.AbstractContextManager[None]:
        test = self._with_odds(condition.expr, probability)
        return self.nested(lambda body: tirx.IfThenElse(test, body, None))

    def while_set(self, flag: Buffer) -> contextlib.AbstractContextManager[None]:
        """Repeats while the first element of `flag` is not zero."""
        current = tirx.BufferLoad(flag.var, _FIRST)
        condition = tirx.NE(current, tirx.IntImm(flag.dtype, 0))
        return self.nested(lambda body: tirx.While(condition, body))
