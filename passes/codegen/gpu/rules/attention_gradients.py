"""Attention's backward pass on a matrix unit, which computes each tile of scores again.

Each gradient is a launch, so that no two blocks add to one value. With `weights` for the softmax,
and `slopes = weights * (gradient * values - dots) * scale`:

    to the queries:  a block holds queries, and adds  slopes * keys
    to the keys:     a block holds keys, and adds     slopes * queries     over the heads that
    to the values:   a block holds keys, and adds     weights * gradient   share those keys
"""

import functools

from tvmcast.passes.codegen.builder.code import Buffer, Value
from tvmcast.passes.codegen.builder.elementwise import apply
from tvmcast.passes.codegen.gpu.attention_block import LINES, AttentionBlock
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.subwarp_attention import masked
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import Size

_QUERY, _KEY, _VALUE = range(3)


class _Backward(AttentionBlock):
    def __init__(self, kernel: Kernel, result: int) -> None:
        self.node, self.result = kernel.root, result
        (query, key, value), gradient = self.node.args[:3], self.node.args[-3]
        count = 1 if result == _VALUE else 2
        sides = [query, gradient][:count], [key, value][:count]
        own, self.scored = sides if result == _QUERY else sides[::-1]
        self.weighted, self.group = (key, query, gradient)[result], query.shape[2] // key.shape[2]
        super().__init__(kernel, self.node.args[result].shape, self.scored)
        self.own = list(map(self.held, own))

    def _weigh(self, products: list[list[Buffer]], head: Size, first: Value) -> None:
        """Turns the first products, which are the scores, into weights or slopes."""
        kernel, node, wave = self.kernel, self.node, self.wave
        queries, (totals, dots) = node.args[0].shape[1], node.args[-2:]
        first = first + wave.column.convert("int64")
        for (row, column, square, at), *others in zip(*map(wave.cells, products)):
            pair = self.first_row + row, first + column
            query, key = pair if self.result == _QUERY else pair[::-1]
            line = self.batch, head, kernel.clamped(query, queries)
            score = masked(kernel, node, square.load(at), self.batch, head, query, key)
            weight = apply("exp", score - kernel.value(totals, line))
            for _, _, other, _ in others:
                weight = weight * (other.load(at) - kernel.value(dots, line)) * node.attrs["scale"]
            square.store(at, (query < kernel.size(queries)).select(weight, 0.0))

    def _add_head(self, head: Size, other_head: Size) -> None:
        kernel, is_causal = self.kernel, self.node.attrs["causal"]
        scored = [self.tiles(x, other_head, True) for x in self.scored]
        weighted = self.tiles(self.weighted, other_head, False)
        start, stop = kernel.size(0), kernel.size(self.weighted.shape[1])
        if is_causal and self.result == _QUERY:
            stop = stop.at_most(self.top + self.rows)
        elif is_causal:
            start = self.top
        with kernel.loop(start / LINES, (stop + (LINES - 1)) / LINES) as step:
            for tiles in (*scored, weighted):
                self.fetch(tiles, step * LINES)
            self.land({tile: at for tiles in (*scored, weighted) for tile, at in tiles.items()})
            products = list(map(self.scores, self.own, scored))
            self._weigh(products, head, step * LINES)
            self.add_weighted(products[0], weighted)
            kernel.barrier()

    def emit(self) -> None:
        if self.result == _QUERY:
            self._add_head(self.head, self.head // self.group)
        else:
            with self.kernel.each(self.group) as member:
                self._add_head(head := self.head * self.group + member, head)
        for index, value in self.results():
            self.kernel.store(index, value, self.result)


def _gradient(result: int, kernel: Kernel) -> None:
    _Backward(kernel, result).emit()


for _result in (_QUERY, _KEY, _VALUE):
    schedules("attention_gradients", "gpu")(functools.partial(_gradient, _result))
