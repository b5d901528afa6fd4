"""Measures the most that this CPU's threads can do: in arithmetic, and in reading memory."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, tirx

from tvmcast.compiler.backends import cpu, llvm, support
from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.builder.loops import Loops
from tvmcast.passes.codegen.cpu import int8_dots, pairs
from tvmcast.runtime.execution import threads

_TASKS, _STEPS, _ROUNDS = 256, 2_000, 15
_WORDS = 1 << 27
"""Far more than a cache holds."""
_PRODUCTS: dict[str, tuple[Callable[..., Value], int]] = {
    "float32": (lambda code, a, b, total: code.fma(a, b, total), 1),
    "bfloat16": (pairs.dot, 2),
    "int8": (int8_dots.dot, 4),
}
"""How each kind of kernel multiplies, and how many products that is in each lane."""


class _Probe(Loops):
    """A function of one address."""

    def __init__(self) -> None:
        self.machine, self.imported = cpu.host().machine, ""
        super().__init__(self.machine.lanes("float32"))
        self._address = tirx.Var("address", "int64")

    def words(self, dtype: str) -> Buffer:
        return self.memory(self.name("words"), Value(self, self._address, "int64"), dtype)

    def best_seconds(self, words: Any) -> float:
        support.install_thread_pool()
        body = self.scopes[0].body()
        if self.imported:
            body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(self.imported), body)
        function = tirx.PrimFunc([self._address], body).with_attr("global_symbol", "probe")
        module, times = llvm.llvm_module([function], cpu.host().tvm_target), []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            threads.run(module["probe"], words.ctypes.data, [0], _TASKS)
            times.append(time.perf_counter() - start)
        return min(times)


def flops_a_second(kind: str = "float32") -> float:
    """A tile of sums that never leaves the registers, on operands from the nearest cache."""
    code, (multiply, count) = _Probe(), _PRODUCTS[kind]
    lanes, rows = code.lanes, 3 if kind == "int8" and code.machine.registers == 16 else 4
    operands = code.words("float32" if kind == "float32" else "int32")
    results = code.words("int32" if kind == "int8" else "float32")
    with code.parallel(_TASKS, _TASKS * _STEPS) as task:
        sums = [Variable(code.constant(0, results.dtype).spread(lanes)) for _ in range(3 * rows)]
        with code.loop(0, _STEPS, _STEPS) as step:
            first = (step & 15) * (4 * lanes)
            columns = [operands.load(first + at * lanes, lanes) for at in range(3)]
            for row in range(rows):
                left = operands.load(first + (3 * lanes + row))
                for right, total in zip(columns, sums[3 * row :]):
                    total.set(multiply(code, left, right, total.get()))
        for at, total in enumerate(sums):
            results.store(code.size(((task + 8) * len(sums) + at) * lanes), total.get())
    words = np.zeros((_TASKS + 8) * len(sums) * lanes, np.int32)
    return 2 * count * len(sums) * lanes * _STEPS * _TASKS / code.best_seconds(words)


def bytes_a_second() -> float:
    """Each thread reads eight streams at once, which is how a core gets the most."""
    code, streams = _Probe(), 8
    words, length = code.words("int32"), _WORDS // _TASKS // streams
    with code.parallel(_TASKS, _WORDS) as task:
        total = Variable(code.constant(0, "int32").spread(code.lanes))
        with code.each(length // code.lanes) as step:
            for at in range(streams):
                position = (task * streams + at) * length + step * code.lanes
                total.set(total.get() ^ words.load(code.size(position), code.lanes))
        words.store(code.size(task * streams * length), total.get())
    return 4 * _WORDS / code.best_seconds(np.ones(_WORDS, np.int32))


@functools.cache
def limit(kind: str, thread_count: int) -> float:
    """A rate for "memory" or a kind of arithmetic. It is measured once for each thread count."""
    return bytes_a_second() if kind == "memory" else flops_a_second(kind)
