"""Whether this CPU has the instructions that an artifact's code may use."""

import re
from collections.abc import Iterable
from pathlib import Path

_SAME_IN_LINUX = """ssse3 sse4a popcnt bmi2 movbe tbm xop fma4 gfni f16c fma avx avx2 avxvnni
    avx512f avx512bw avx512cd avx512dq avx512vl avx512vbmi avx512vbmi2 avx512vnni avx512ifma
    avx512bitalg avx512vpopcntdq avx512bf16 avx512fp16 cx16 adx sve sve2 bf16 i8mm sha3 flagm mops
    cssc sme sme2 v zba zbb zbc zbs zbkb zcb zfa zfh zfhmin zicond zvbb zvfh zvfhmin zfbfmin
    zvfbfmin zvfbfwma"""
LINUX_NAMES = {
    **{name: name for name in _SAME_IN_LINUX.split()},
    "sse3": "pni",
    "sse4.1": "sse41",
    "sse4.2": "sse42",
    "lzcnt": "abm",
    "bmi": "bmi1",
    "sahf": "lahflm",
    "prfchw": "3dnowprefetch",
    "fullfp16": "asimdhp",
    "dotprod": "asimddp",
    "lse": "atomics",
    "lse2": "uscat",
    "rdm": "asimdrdm",
    "fp16fml": "asimdfhm",
    "rcpc": "lrcpc",
    "rcpc-immo": "ilrcpc",
    "rcpc3": "lrcpc3",
    "complxnum": "fcma",
    "jsconv": "jscvt",
    "fptoint": "frint",
    "sve2p1": "sve2p1",
    "sve-bitperm": "svebitperm",
}
"""By LLVM's names, the features that it may use without being asked, and that Linux reports."""
UNREPORTED = frozenset(
    """avx10.1 avx10.2 avxifma avxneconvert avxvnniint8 avxvnniint16 ccmp cf egpr ndd nf ppx
    push2pop2 zu movrs raoint prefetchi""".split()  # noqa: SIM905
)
"""Those that it may use and Linux does not report, so that code is built without them."""


def _flags() -> set[str]:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        return set()
    # RISC-V has a letter for each of its oldest extensions, and then their names.
    if found := re.search(r"^isa\s*:\s*rv\d+([a-z]*)(\S*)", text, re.MULTILINE):
        return {*found[1], *found[2].split("_")}
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    return set(found[1].replace("_", "").split()) if found else set()


def lacking(features: Iterable[str]) -> list[str]:
    flags = _flags()
    return [name for name in features if LINUX_NAMES.get(name, name) not in flags]
