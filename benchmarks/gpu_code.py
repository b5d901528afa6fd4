"""Reads the machine code of the heavy kernels: instructions, loads, registers and spills."""

import argparse
import itertools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from subprocess import check_output
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

import tvmcast
from tvmcast.compiler.backends import gpu

TARGETS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx942", "rocm:gfx950", "rocm:gfx1100", "rocm:gfx1201")
TIERS = ("float16", "int8", "int4")
_PIP = str(Path(__file__).parent.parent / "build/cuobjdump/nvidia/cu13/bin/cuobjdump")
CUOBJDUMP = gpu.Tool((_PIP, "cuobjdump", "$CUDA_HOME/bin/cuobjdump"), "run `make build/cuobjdump`")
OBJDUMP = gpu.Tool(("llvm-objdump-22", "/opt/rocm/llvm/bin/llvm-objdump"), "install llvm-22")
MATRIX = re.compile(r"HMMA|v_mfma|v_wmma")
FMA, DOT = re.compile(r"FFMA|v_\w*fma"), re.compile(r"IDP|v_dot4")
LOAD, WIDE = re.compile(r"LDG|(global|flat|buffer)_load"), re.compile(r"\.128|dwordx4|_b128")


def attention(*operands: torch.Tensor) -> torch.Tensor:
    """On [batch, length, heads, features], as a model has them."""
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands)).transpose(1, 2)


CASES: dict[str, tuple[Callable[..., torch.Tensor], tuple[int, ...], int]] = {
    "a @ b": (torch.matmul, (4096, 4096), 2),
    "linear": (F.linear, (4096, 4096), 2),
    "attention, 64": (attention, (4, 2048, 16, 64), 3),
    "attention, 128": (attention, (4, 2048, 16, 128), 3),
}


class Instruction(NamedTuple):
    address: int
    text: str
    jumps_to: int | None


class Figures(NamedTuple):
    per_matrix_instruction: float
    registers: int
    spilled_bytes: int


def _nvidia(file: str) -> tuple[list[Instruction], int, int]:
    tool = Path(CUOBJDUMP.find() or "cuobjdump")
    # It runs nvdisasm, which lies beside it.
    listing = check_output(
        [tool, "-sass", "-res-usage", file], env={"PATH": str(tool.parent)}, text=True
    )
    code = [
        Instruction(int(at, 16), text, int(text.split()[-1], 16) if "BRA" in text else None)
        for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", listing)
    ]
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", listing)
    return code, int(registers), int(stack)


def _amd(file: str) -> tuple[list[Instruction], int, int]:
    tool = OBJDUMP.find() or "llvm-objdump"
    code = []
    for text, at in re.findall(r"\t(.*?) *// (\w+):", check_output([tool, "-d", file], text=True)):
        # A branch counts words from the next instruction, in 16 bits.
        words = (int(text.split()[-1]) ^ 0x8000) - 0x8000 if "branch" in text else None
        code.append(Instruction(start := int(at, 16), text, words and start + 4 + 4 * words))
    notes = check_output([tool.replace("objdump", "readelf"), "--notes", file], text=True)
    fields = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)\n", notes)}
    spills = 4 * (fields["vgpr_spill_count"] + fields["sgpr_spill_count"])
    return code, fields["vgpr_count"], max(spills, fields["private_segment_fixed_size"])


def _matching(pattern: re.Pattern[str], code: list[Instruction]) -> list[Instruction]:
    return [each for each in code if pattern.search(each.text)]


def _main_loop(code: list[Instruction]) -> list[Instruction]:
    """All that lies between the ends of any backward jump around a matrix instruction."""
    products = [each.address for each in code if MATRIX.search(each.text)]
    loops = [
        (x.jumps_to, x.address) for x in code if x.jumps_to is not None and x.jumps_to <= x.address
    ]
    start = stop = next(at for at in products if any(a <= at <= b for a, b in loops))
    # A compiler may lay a loop out as several pieces that jump to each other.
    for _ in loops:
        for first, last in loops:
            if first <= stop and last >= start:
                start, stop = min(start, first), max(stop, last)
    return [each for each in code if start <= each.address <= stop]


def _machine_code(compiled: Any, target: str) -> tuple[list[Instruction], int, int]:
    """Of a model that is one kernel: its instructions, registers and spilled bytes."""
    with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
        image = compiled._instance.program.functions["main"].code.image
        Path(file.name).write_bytes(image.partition(b"// Built by")[0])
        return (_nvidia if target.startswith("cuda") else _amd)(file.name)


def figures(case: str, target: str) -> Figures:
    function, shape, count = CASES[case]
    operands = tuple(torch.empty(shape, dtype=torch.bfloat16) for _ in range(count))
    compiled = tvmcast.compile(lambda *xs: function(*xs), operands, target=target)
    code, registers, spilled = _machine_code(compiled, target)
    loop = _main_loop(code)
    return Figures(len(loop) / len(_matching(MATRIX, loop)), registers, spilled)


class Stream(NamedTuple):
    per_weight: float
    """The instructions of the loop that reads the weights."""
    load_bytes: set[int]
    registers: int
    spilled_bytes: int


def one_row(precision: str, target: str, depth: int) -> Stream:
    """A norm and a projection, as a token takes them."""
    layers = torch.nn.RMSNorm(depth), torch.nn.Linear(depth, 1024, bias=False)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, depth)
    compiled = tvmcast.compile(model, (x,), target=target, precision=precision)
    code, registers, spilled = _machine_code(compiled, target)
    pattern, each = (FMA, 1) if "float" in precision else (DOT, 4)
    loops = (
        [y for y in code if x.jumps_to <= y.address <= x.address]
        for x in code
        if x.jumps_to is not None and x.jumps_to <= x.address
    )
    # A compiler may unroll it further, or wholly.
    loop = max(loops, key=lambda loop: len(_matching(pattern, loop)) / len(loop))
    products = sum(len(pattern.findall(x.text)) * (1 + ("v_pk_" in x.text)) for x in loop)
    # In 4 bits, each four columns have a fifth dot product, which sums the row's own codes.
    weights = products * each * (0.8 if precision == "int4" else 1)
    widths = {16 if WIDE.search(x.text) else 4 for x in _matching(LOAD, loop)}
    return Stream(len(loop) / weights, widths, registers, spilled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS)
    targets = parser.parse_args().targets
    print("One row: instructions for each weight, bytes in each load of them, registers, spills")
    for target, precision, depth in itertools.product(targets, TIERS, (4096, 14336)):
        ratio, widths, registers, spilled = one_row(precision, target, depth)
        case, loads = f"{precision}, {depth}", ",".join(map(str, widths))
        print(f"{target:14}{case:16}{ratio:6.2f}{loads:>6}{registers:6}{spilled:6}", flush=True)
    print(
        "In bfloat16: the main loop's instructions for each matrix instruction, registers, spills"
    )
    for target in targets:
        for case in CASES:
            ratio, registers, spilled = figures(case, target)
            print(f"{target:14}{case:16}{ratio:6.1f}{registers:6}{spilled:6}", flush=True)


if __name__ == "__main__":
    main()
