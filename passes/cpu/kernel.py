"""A CPU kernel under construction."""

from tvmcast.passes.cpu.machine import Machine
from tvmcast.passes.graph import Graph
from tvmcast.passes.tir.code import Value
from tvmcast.passes.tir.evaluator import Evaluator


class Kernel(Evaluator):
    """Its parameters are the address of the run's table, the number of this call in the plan, and
    then the positions in the table of its operands, its result and its size symbols."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        heavy = (n.dtype for n in graph.nodes() if n.op in ("gemm", "attention", "recurrent"))
        super().__init__(graph, machine.lanes(next(heavy, "float32")))
        self.machine = machine
        address, self._call = self.parameter("table"), self.parameter("call")
        self._table = self.memory("words", address, "int64")
        self.take_arguments(lambda name: self._table.load(self.parameter(f"{name}_at")))

    def fail_unless(self, condition: Value, error: str, message: str) -> None:
        """Identical kernels are shared, so the word before the table says which call failed."""
        self._table.store(-1, self._call)
        self.require(condition, error, message)
