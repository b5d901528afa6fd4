"""A model's kernels as a tree of its modules, in which repeated blocks appear once."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from tvmcast.reports.kernels import KernelCall


@dataclass(eq=False)
class Block:
    """A module, or with no `parts` one kernel. It stands for all of its repeats."""

    name: str
    calls: list[KernelCall]
    parts: list["Block"] = field(default_factory=list)
    repeats: int = 1
    """How many there are in each of the block around it."""

    def kernels(self) -> Iterator["Block"]:
        for part in self.parts:
            yield from part.kernels()
        if not self.parts:
            yield self


def _path(call: KernelCall) -> list[str]:
    return call.origin.module.split(".") if call.origin.module else []


def _as_ranges(names: Sequence[str]) -> str:
    numbers = sorted(map(int, names))
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), _offset))
    parts = [f"{run[0]}\N{EN DASH}{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ",".join(
        parts if len(parts) <= 4 else [*parts[:2], "\N{HORIZONTAL ELLIPSIS}", parts[-1]]
    )


def _offset(pair: tuple[int, int]) -> int:
    return pair[1] - pair[0]


def _likeness(calls: list[KernelCall], depth: int) -> Hashable:
    """Blocks are alike if their products are. The first may also make what they all read."""
    heavy = [call for call in calls if call.flops != 0] or calls
    return frozenset(Counter((*_path(x)[depth:], x.origin.op, x.flops) for x in heavy).items())


def _own_kernels(calls: list[KernelCall]) -> Iterator[Block]:
    seen, alike = Counter[Hashable](), defaultdict[Hashable, list[KernelCall]](list)
    for call in calls:
        role = call.origin.op, call.origin.line, call.name.partition("_")[0]
        seen[call.origin.module, role] += 1
        alike[role, seen[call.origin.module, role]].append(call)
    return (Block("", each) for each in alike.values())


def tree(calls: list[KernelCall], name: str = "", repeats: int = 1, depth: int = 0) -> Block:
    """A module that holds only one thing is merged with that."""
    children, alike = (
        defaultdict[str, list[KernelCall]](list),
        defaultdict[Hashable, list[str]](list),
    )
    for call in calls:
        children["".join(_path(call)[depth : depth + 1])].append(call)
    parts = list(_own_kernels(children.pop("", [])))
    for child, own in children.items():
        is_numbered = child.isascii() and child.isdigit()
        alike[_likeness(own, depth + 1) if is_numbered else child].append(child)
    for names in alike.values():
        own = [call for child in names for call in children[child]]
        parts.append(tree(own, _as_ranges(names) if names[1:] else names[0], len(names), depth + 1))
    if len(parts) == 1 and depth:
        (only,) = parts
        return Block(f"{name}.{only.name}".strip("."), calls, only.parts, repeats * only.repeats)
    order = {call: at for at, call in enumerate(calls)}
    return Block(name, calls, sorted(parts, key=lambda part: order[part.calls[0]]), repeats)
