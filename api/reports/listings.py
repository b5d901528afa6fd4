"""Finds the loop in a kernel's TIR or machine code that does its work, and makes TIR readable."""

import re
import textwrap
from collections.abc import Iterator

_MOST_LINES = 48
_ACCUMULATES = re.compile(
    r"fmuladd\(.*, local\d|dot_|dot4|mma|mfma|fma_float"
    r"|vfmadd231|pmadd|vpdp|dpbf|fmla|[su]dot|fmacc"
)
_LOOP, _VECTOR = re.compile(r"\s*(while|for) "), re.compile(r"%[xyz]mm|\bv\d+\.\d")
_SHORTER = (
    (r"(?m)^ *(\w+ = T\.(alloc_local|decl_buffer)\(.*|#.*|T\.attr\(.*|.*\"keep_rolled\".*)\n", ""),
    (r"T\.(?:u?int\d+|float\d+)\(([-+.\de]+)\)", r"\1"),
    (r"\b([vi]\d+)\[0\]", r"\1"),
    (
        r'T\.call_llvm_pure_intrin\("int32", "llvm.expect[^"]*", T.Cast\("int32", (.*)\), 1, .*',
        r"\1:",
    ),
    (r'T\.call_\w+\("\w+", "(?:llvm\.|tvmcast_)?([\w.]+)"(?:, )?', r"\1("),
    (r"T\.Ramp\(([^()]*), 1, (\d+)\)", r"\1 :+\2"),
    (r": T\.let\[.*?\] =", " ="),
    (r"\bT\.", ""),
)


def readable(script: str) -> str:
    """Without declarations, and without the types of literals."""
    for pattern, replacement in _SHORTER:
        script = re.sub(pattern, replacement, script)
    return script.strip()


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def _loops(lines: list[str]) -> Iterator[range]:
    """Blocks under a `while` or a `for`, and the code from a label to a jump back to it."""
    labels: dict[str, int] = {}
    for at, line in enumerate(lines):
        if _LOOP.match(line):
            ends = (n for n in range(at + 1, len(lines)) if _depth(lines[n]) <= _depth(line))
            yield range(at, next(ends, len(lines)))
        elif label := re.match(r"([.$\w]+):", line):
            labels[label[1]] = at
        elif (start := labels.get(line.split()[-1].rstrip(";"))) is not None:
            yield range(start, at + 1)


def inner_loop(code: str) -> str:
    """The innermost loop on vectors that is densest in sums of products, or else the longest."""
    lines = [x for x in code.splitlines() if x.strip() and not re.match(r"\s+\.\w|\.Ltmp", x)]
    loops = list(_loops(lines))
    loops = [x for x in loops if any(_VECTOR.search(lines[at]) for at in x)] or loops
    inner = [x for x in loops if not any(y != x and y[0] in x and y[-1] in x for y in loops)]

    def merit(loop: range) -> tuple[float, int]:
        return sum(bool(_ACCUMULATES.search(lines[at])) for at in loop) / (len(loop) + 8), len(loop)

    loop = max(inner, key=merit, default=range(len(lines)))
    shown = textwrap.dedent("\n".join(lines[loop.start : loop.stop][:_MOST_LINES]))
    rest = f", of which the first {_MOST_LINES} are shown" * (len(loop) > _MOST_LINES)
    return f"# lines {loop.start + 1} to {loop.stop} of {len(lines)}{rest}\n{shown}"
