"""A PrimFunc from a user's kernel or pass, on the memory in our table. TVM's passes lower it."""

from tvm import s_tir, tirx
from tvm.s_tir.dlight.analysis import normalize_prim_func

from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir import prim_funcs
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.runtime.core.symbolic import Symbol, estimate
from tvmcast.runtime.errors import PassError

_FEWEST_SHARED = 1 << 14
_INTEGER = 1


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


def _on_integers(call: prim_funcs.Call, names: list[str]) -> tirx.PrimFunc:
    """The function as one of its tensors' addresses, and then of the size symbols."""
    sizes = Sizes()
    symbols = sizes.parameters(names)
    buffers, body = prim_funcs.bound(call, sizes)
    addresses = [tirx.Var(f"address{at}", "int64") for at in range(len(buffers))]
    declarations = (
        tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, address.astype("uint64")))
        for buffer, address in zip(buffers, addresses)
    )
    function = tirx.PrimFunc([*addresses, *symbols], tirx.SeqStmt([*declarations, body]))
    return function.with_attr("s_tir", True)


@schedules("tir", "cpu")
def schedule(kernel: Kernel) -> None:
    call, names = prim_funcs.call_of(kernel.root), kernel.graph.size_symbols()
    if tirx.ForKind.THREAD_BINDING in prim_funcs.loop_kinds(call.function):
        raise PassError(f"the PrimFunc {kernel.root.attrs['label']} is scheduled for a GPU")
    if estimate(kernel.root.numel) >= _FEWEST_SHARED:
        call = call._replace(function=_on_all_threads(call.function))
    kernel.is_parallel = tirx.ForKind.PARALLEL in prim_funcs.loop_kinds(call.function)
    symbol = f"{kernel.symbol}_body"
    kernel.callee = _on_integers(call, names).with_attr("global_symbol", symbol)
    tensors = (*map(prim_funcs.stored, kernel.root.args), *kernel.results)
    values = [
        *(kernel.addresses[x] for x in tensors),
        *(kernel.size(Symbol(x).expr) for x in names),
    ]
    # TVM's FFI takes each argument, and gives the result, as two words: a type and a value.
    words = kernel.scratch("int64", 2 * len(values) + 2)
    for at, value in enumerate([*values, kernel.size(0)]):
        words.store(2 * at, kernel.size(_INTEGER))
        words.store(2 * at + 1, value)
    given = words.address(0), words.address(0), len(values), words.address(2 * len(values))
    status = kernel.let(tirx.call_extern("int32", f"__tvm_ffi_{symbol}", *given), "int32")
    with kernel.when(~status.equals(0), probability=1e-6):
        kernel.note_failure(kernel.constant(True, "bool"))
        kernel.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))
