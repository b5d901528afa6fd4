"""Plans where each kernel's result lives, so that a call allocates nothing but its outputs."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tvmcast.passes.ir import control, cost
from tvmcast.passes.ir.graph import CONTROL, Graph, Node
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Size, at_least, estimate, maximum
from tvmcast.runtime.execution.plan import Block, Guard, Plan, TensorSpec, failure_code


def _spec(node: Node, name: str) -> TensorSpec:
    return TensorSpec(node.attrs.get("name", name), node.shape, node.dtype)


def _largest(sizes: list[Size]) -> Size:
    """The maximum of some sizes, as a balanced tree that stays shallow however many they are."""
    half = len(sizes) // 2
    return maximum(_largest(sizes[:half]), _largest(sizes[half:])) if half else sizes[0]


def _best_slot(free: list[int], slots: list[list[Size]], size: Size) -> int:
    """The smallest free slot that fits, or else the largest. Recently freed ones are in cache."""
    needed = estimate(size)
    rooms = {slot: max(map(estimate, slots[slot])) for slot in reversed(free)}
    return min(rooms, key=lambda slot: (rooms[slot] < needed, abs(rooms[slot] - needed)))


def _overwritten(kernel: Graph) -> Iterator[tuple[int, int]]:
    """Each operand of a scatter or a recurrence, with the result that may take its place."""
    (root,), uses = kernel.results, kernel.use_counts()
    for at, part in enumerate(root.args if root.op == "side_by_side" else [root]):
        base = part.args[0] if part.op in ("scatter", "linear_recurrence") else None
        if base and base.op == "input" and uses[base] == 1 and base.dtype == part.dtype:
            yield kernel.params.index(base), at


class _Planner:
    """Puts a function's calls in order, and gives each value a position in the table."""

    def __init__(self, graph: Graph, kernels: Mapping[str, Graph], first_slot: int) -> None:
        self._graph, self._kernels, self._first_slot = graph, kernels, first_slot
        self._free: list[int] = []
        self.slots: list[list[Size]] = []
        """The sizes that each must hold, without those that are never the largest."""
        self.calls: list[tuple[Node, list[int]]] = []
        self.blocks: list[Block] = []
        self.in_place: list[tuple[Node, Node]] = []

    def _new_position(self, size: Size) -> int:
        free, slots = self._free, self.slots
        if not free:
            free.append(len(slots))
            slots.append([0])
        free.remove(slot := _best_slot(free, slots, size))
        if not any(at_least(held, size) for held in slots[slot]):
            slots[slot] = [*(held for held in slots[slot] if not at_least(size, held)), size]
        return self._first_slot + slot

    def end_block(self, test: int | None = None) -> int:
        """Makes a block of the calls since the last one, which goes on to the next."""
        start, number = self.blocks[-1].stop if self.blocks else 0, len(self.blocks)
        self.blocks.append(Block(start, len(self.calls), test, number + 1))
        return number

    def _aim(self, block: int, target: int) -> None:
        self.blocks[block] = self.blocks[block]._replace(target=target)

    def _branch(self, node: Node, position: Mapping[Node, int], places: Sequence[int]) -> None:
        outer = {inner: position[x] for inner, x in control.captured_by(node).items()}
        before = self.end_block(position[node.args[0]])
        for results in control.bodies_of(node):
            self.add(control.steps(results), outer | dict(zip(results, places)))
            last = self.end_block()
            # The test skips the first body, and the end of that skips the second.
            self._aim(before, last + 1)
            before = last

    def _loop(self, node: Node, position: Mapping[Node, int], places: Sequence[int]) -> None:
        variables, (updates,) = control.variables_of(node), control.bodies_of(node)
        for first, place in zip((variable.args[0] for variable in variables), places):
            self.calls.append((first, [*(position[x] for x in first.args), place]))
        self.end_block()
        test = self.end_block(places[0])

        def lateness(step: Node) -> int:
            """Variables are written last, and by copies after scatters, which may read them."""
            if step.op != "call" or step not in updates:
                return 0
            return 1 + (self._kernels[step.attrs["kernel"]].results[0].op == "copy")

        inside = {inner: position[x] for inner, x in control.captured_by(node).items()}
        inside |= dict(zip((*variables, *updates), [*places, *places]))
        self.add(sorted(control.steps(updates), key=lateness), inside)
        self._aim(self.end_block(), test)
        self._aim(test, len(self.blocks))

    def add(self, steps: Sequence[Node], given: Mapping[Node, int]) -> None:
        """Plans the steps of one level. Its operands and results have the positions `given`."""
        # Two loops may start from one value, so each makes that call for itself.
        firsts = {x.args[0] for node in steps for x in control.variables_of(node)}
        reads = {
            node: [y for x in control.operands(node) for y in (x.args if x in firsts else [x])]
            for node in steps
            if node.op in ("call", *CONTROL) and node not in firsts
        }
        items = {(node.args[0], node.attrs["index"]): node for node in steps if node.op == "item"}
        position, uses = dict(given), Counter(x for each in reads.values() for x in each)
        for node, operands in reads.items():
            # A result that nothing reads still needs a place.
            results = [items.get((node, at), x) for at, x in enumerate(control.results_of(node))]
            for result in (result for result in results if result not in position):
                position[result] = self._new_position(_spec(result, "").nbytes)
            places = [position[result] for result in results]
            if node.op == "call":
                self.calls.append((node, [*(position[x] for x in node.args), *places]))
                for operand, at in _overwritten(self._kernels[node.attrs["kernel"]]):
                    base, result = node.args[operand], results[at]
                    if base.op == "input" and uses[base] == 1 and result in self._graph.results:
                        self.in_place.append((base, result))
            else:
                (self._branch if node.op == "if" else self._loop)(node, position, places)
            uses.subtract(operands)
            for tensor in dict.fromkeys((*operands, *results)):
                if uses[tensor] == 0 and tensor not in given:
                    self._free.append(position[tensor] - self._first_slot)


def plan_memory(graph: Graph, kernels: Mapping[str, Graph], parallel: set[str]) -> Plan:
    """Plans a function that only calls kernels, of which those in `parallel` use threads.

    A kernel takes its operands, its results, and then its size symbols.
    """
    used = {node.attrs["kernel"] for node in graph.nodes() if node.op == "call"}
    kernel_symbols = {name: kernels[name].size_symbols() for name in used}
    symbols = sorted({symbol for name in used for symbol in kernel_symbols[name]})
    flops = {name: cost.flops(kernels[name]) for name in used}
    inputs = [node for node in graph.params if node.op == "input"]
    constants = [node for node in graph.params if node.op == "weight"]
    fixed = [*inputs, *graph.results, *constants]
    planner = _Planner(graph, kernels, len(symbols) + len(fixed))
    planner.add(control.steps(graph.results), {x: len(symbols) + at for at, x in enumerate(fixed)})
    if planner.blocks:
        planner.end_block()
    calls = [node for node, _ in planner.calls]
    names = [node.attrs["kernel"] for node in calls]
    return Plan(
        symbols=tuple(symbols),
        inputs=tuple(_spec(node, "") for node in inputs),
        outputs=tuple(_spec(node, f"output{at}") for at, node in enumerate(graph.results)),
        constants=tuple(_spec(node, "") for node in constants),
        slots=tuple(map(_largest, planner.slots)),
        calls=tuple(
            (name, (*tensors, *map(symbols.index, kernel_symbols[name])))
            for name, (_, tensors) in zip(names, planner.calls)
        ),
        origins=tuple(node.origin for node in calls),
        in_place=tuple((inputs.index(x), graph.results.index(y)) for x, y in planner.in_place),
        parallel=not parallel.isdisjoint(names),
        guards=tuple(
            Guard(failure_code(at, number), Origin(*json.loads(origin)), advice)
            for at, node in enumerate(calls)
            for number, (origin, advice) in enumerate(node.attrs.get("guards", ()), start=1)
        ),
        flops=tuple(flops[name] for name in names),
        results=tuple(len(node.types) for node in calls),
        blocks=tuple(planner.blocks),
    )
