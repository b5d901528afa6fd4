"""The instructions that multiply four bytes by four, held as int32, and add all to an int32."""

from collections.abc import Callable

from tvm import tirx

from tvmcast.passes.codegen.builder.code import Value, type_name
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.codes import GROUP, QUAD
from tvmcast.runtime.core.symbolic import estimate

_PMADD = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
# As text, which LLVM upgrades where an intrinsic's types have changed between its releases.
_WRAPPER = """
{declarations}
define {words} @dot_quads({words} %total, {words} %left, {words} %right) {{
  %a = bitcast {words} %left to {bytes}
  %b = bitcast {words} %right to {bytes}
  {body}
  ret {words} %result
}}
"""
_FORMS = {
    "pmadd": (
        """declare {halves} @llvm.x86.{pmadd[0]}({bytes}, {bytes})
        declare {words} @llvm.x86.{pmadd[1]}({halves}, {halves})""",
        """%pairs = call {halves} @llvm.x86.{pmadd[0]}({bytes} %a, {bytes} %b)
        %quads = call {words} @llvm.x86.{pmadd[1]}({halves} %pairs, {halves} splat (i16 1))
        %result = add {words} %total, %quads""",
    ),
    "vnni": (
        "declare {words} @llvm.x86.avx512.vpdpbusd.{bits}({words}, {words}, {words})",
        "%result = call {words} @llvm.x86.avx512.vpdpbusd.{bits}"
        "({words} %total, {words} %left, {words} %right)",
    ),
    "neon": (
        "declare {words} @llvm.aarch64.neon.sdot.v4i32.v16i8({words}, {bytes}, {bytes})",
        "%result = call {words} @llvm.aarch64.neon.sdot.v4i32.v16i8"
        "({words} %total, {bytes} %a, {bytes} %b)",
    ),
}


def _recast(x: Value, dtype: str, lanes: int) -> Value:
    return x.code.let(tirx.reinterpret(type_name(dtype, lanes), x.expr), dtype, lanes)


def join(codes: list[Value]) -> Value:
    """Packs four bytes into an int32. If they were neighbours, LLVM makes it one load."""
    first, *others = (code.convert("uint32") << 8 * at for at, code in enumerate(codes))
    for other in others:
        first |= other
    return first.view("int32")


def dot(kernel: Kernel, left: Value, right: Value, total: Value) -> Value:
    """Adds the dot product of each lane's four bytes to `total`.

    `right` holds signed codes, and `left` whichever kind the machine takes.
    """
    lanes, form = total.lanes, _FORMS.get(kernel.machine.byte_dot or "")
    if form is None:
        for shift in range(0, 32, 8):
            a, b = ((x.view("uint32") << shift).view("int32") >> 24 for x in (left, right))
            total = total + (a if kernel.machine.takes_signed_bytes else a & 0xFF) * b
        return total
    names = {
        "words": f"<{lanes} x i32>",
        "halves": f"<{2 * lanes} x i16>",
        "bytes": f"<{4 * lanes} x i8>",
        "bits": 32 * lanes,
        "pmadd": _PMADD[lanes],
    }
    declarations, body = (text.format(**names) for text in form)
    kernel.imported = _WRAPPER.format(declarations=declarations, body=body, **names)
    operands = (x.spread(lanes).expr for x in (total, left, right))
    call = tirx.call_pure_extern(type_name("int32", lanes), "dot_quads", *operands)
    return kernel.let(call, "int32", lanes)


def dot_shorts(kernel: Kernel, left: Value, right: Value, total: Value) -> Value:
    """As `dot`, for two int16 in each lane. With VNNI, LLVM makes one instruction of it."""
    lanes = total.lanes
    if kernel.machine.byte_dot not in ("pmadd", "vnni"):
        a, b = ((x.view("uint32") << 16).view("int32") >> 16 for x in (left, right))
        return total + a * b + (left >> 16) * (right >> 16)
    shorts = (_recast(x.spread(lanes), "int16", 2 * lanes).expr for x in (left, right))
    name = f"llvm.x86.{_PMADD[lanes][1]}"
    return total + kernel.let(
        tirx.call_llvm_pure_intrin(type_name("int32", lanes), name, *shorts), "int32", lanes
    )


def _widener(kernel: Kernel, steps: Node, position: Value) -> Callable[[Value], Value]:
    """Makes 8-bit codes of the low nibbles of words, by the steps and offsets at `position`."""
    lanes = kernel.lanes
    both = _recast(kernel.buffers[steps].load(position, lanes), "uint8", 2 * lanes)
    step, offset = (
        kernel.shuffle([both, both], [2 * (at // QUAD) + part for at in range(QUAD * lanes)])
        for part in (0, 1)
    )
    # No byte's product carries into the next, so one 16-bit multiplication does two.
    factor = _recast(step, "uint16", 2 * lanes) & 0xFF

    def widen(words: Value) -> Value:
        scaled = _recast(words & 0x0F0F0F0F, "uint16", 2 * lanes) * factor
        codes = _recast(scaled, "uint8", QUAD * lanes).wrapping(Value.__sub__, offset)
        return _recast(codes, "int32", lanes)

    return widen


def from_nibbles(kernel: Kernel, panels: Node, steps: Node, position: Value) -> Value:
    """The vector of 8-bit codes that would lie at `position` if the panels held those."""
    width = estimate(panels.shape[3])
    row, column = position >> width.bit_length() - 1, position & width - 1
    words = kernel.buffers[panels].load((row >> 1) * width + column, kernel.lanes)
    group = row >> (GROUP // QUAD).bit_length() - 1
    widen = _widener(kernel, steps, group * width + column)
    return widen(words >> ((row & 1) * 4).convert("int32"))


def in_group(kernel: Kernel, panels: Node, steps: Node, group: Value, column: int) -> list[Value]:
    """As `from_nibbles`, for every row of one group."""
    width, count = estimate(panels.shape[3]), GROUP // QUAD // 2
    widen, first = _widener(kernel, steps, group * width + column), group * (count * width) + column
    words = (kernel.buffers[panels].load(first + at * width, kernel.lanes) for at in range(count))
    return [widen(half) for word in words for half in (word, word >> 4)]
