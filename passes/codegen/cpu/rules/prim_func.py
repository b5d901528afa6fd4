"""A PrimFunc from a user's kernel or pass, on the memory in our table. TVM's passes lower it."""

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis import normalize_prim_func

from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir import prim_funcs
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.runtime.core.symbolic import Symbol, estimate
from tvmcast.runtime.errors import PassError

_FEWEST_SHARED = 1 << 14


def _on_all_threads(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Shares each block's outer loops between the threads, unless the function has a schedule."""
    if "tirx.is_scheduled" in function.attrs or not isinstance(function.body, s_tir.SBlockRealize):
        return function
    steps = s_tir.Schedule(function)
    for block in normalize_prim_func(steps) or ():
        loops = steps.get_loops(block.block_rv)[: len(block.dom_kind().partition("R")[0])]
        # LLVM vectorises the last loop. TVM cannot tell that a loop inside a block is safe.
        if "O" not in block.dom_kind() and (outer := loops[:-1]):
            steps.parallel(steps.fuse(*outer))
    return steps.mod["main"]


@schedules("tir", "cpu")
def schedule(kernel: Kernel) -> None:
    call, sizes = prim_funcs.call_of(kernel.root), Sizes()
    if tirx.ForKind.THREAD_BINDING in prim_funcs.loop_kinds(call.function):
        raise PassError(f"the PrimFunc {kernel.root.attrs['label']} is scheduled for a GPU")
    if estimate(kernel.root.numel) >= _FEWEST_SHARED:
        call = call._replace(function=_on_all_threads(call.function))
    kernel.is_parallel = tirx.ForKind.PARALLEL in prim_funcs.loop_kinds(call.function)
    sizes.symbols = {x: kernel.size(Symbol(x).expr).expr for x in kernel.graph.size_symbols()}
    buffers, body = prim_funcs.bound(call, sizes)
    operands = [prim_funcs.stored(x) for x in call.arguments if isinstance(x, Node)]
    for buffer, x in zip(buffers, [*operands[: len(kernel.root.args)], *kernel.results]):
        address = kernel.addresses[x].convert("uint64").expr
        kernel.emit(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, address)))
    # If it raises, the failure word says which call did.
    word = kernel.failure_word()
    before = word.load(0)
    word.store(0, (before < 0).select(kernel.call_number, before))
    kernel.emit(body)
    word.store(0, before)
