"""The most that this machine can do, and the least time in which it could run a model."""

from collections.abc import Callable

import timing
import torch
from models import Case
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from tvm import tirx

import tvmcast
from tvmcast.compiler.backends import cpu, llvm, support
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.builder.loops import Loops
from tvmcast.runtime.execution import threads

_CHAINS, _STEPS, _TASKS = 12, 200_000, 256
# Weights up to this size may stay in the last cache from one call to the next.
_CACHED_BYTES = 64 << 20


def _best_seconds(run: Callable[[], object]) -> float:
    return min(timing.seconds(run) for _ in range(12))


def peak_flops() -> float:
    """Independent chains of multiply-adds that never leave the registers."""
    support.install_thread_pool()
    target, address = cpu.host(), tirx.Var("address", "int64")
    lanes = target.machine.lanes("float32")
    code, values = Loops(lanes), torch.rand(_TASKS, _CHAINS, lanes)
    memory = code.memory("values", Value(code, address, "int64"), "float32")
    with code.parallel(_TASKS, _TASKS * _STEPS) as task:
        places = [code.size((task * _CHAINS + at) * lanes) for at in range(_CHAINS)]
        chains = [Variable(memory.load(place, lanes)) for place in places]
        with code.each(_STEPS):
            for chain in chains:
                chain.set(code.fma(chain.get(), 0.75, 0.5))
        for place, chain in zip(places, chains):
            memory.store(place, chain.get())
    function = tirx.PrimFunc([address], code.scopes[0].body()).with_attr("global_symbol", "peak")
    module = llvm.llvm_module([function], target.tvm_target)
    seconds = _best_seconds(lambda: threads.run(module["peak"], values.data_ptr(), [0], _TASKS))
    return 2 * values.numel() * _STEPS / seconds


def peak_bytes_per_second() -> float:
    values = torch.ones(1 << 14, 1 << 14)
    layer = torch.nn.Linear(*values.shape).eval()
    ours = tvmcast.compile(layer, (values[:1],))
    readers = values.sum, lambda: values @ values[0], lambda: ours(values[:1])
    return values.nbytes / min(map(_best_seconds, readers))


def work(case: Case) -> dict[str, int]:
    """The FLOPs of the model's matmuls and convolutions, and the bytes that must be streamed."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counted = {attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=counted) as counter:
        case.runner(case.model)()
    layers = (m for m in case.model.modules() if not isinstance(m, torch.nn.Embedding))
    nbytes = sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))
    return {"flops": counter.get_total_flops(), "streamed_bytes": nbytes * (nbytes > _CACHED_BYTES)}
