"""Runs PyTorch's op database on the device against the CPU, and writes docs/ops.md."""

import argparse
import json
import multiprocessing
import os
import queue
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import op_samples
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tvmcast
from tvmcast.compiler.frontends.torch.lowering import decomposition
from tvmcast.compiler.frontends.torch.lowering.table import LOWERINGS

SAMPLES = 5
SECONDS = 300
MODES = ("float32", "gradients", "int64", "bool", "float16", "bfloat16")
FAULTS = ("wrong", "crash")
NATIVE = Path(__file__).with_name("native_ops.txt")
ENTRIES = {op.full_name: op for op in op_db}
# Which of several values for one position wins is not defined.
RACY = ("max_unpool",)
NO_LOWERING = {
    "the size of its result depends on the values": "masked_select nonzero",
    "its rows are ragged, and no kernel for that is written": "_pdist_forward",
    "it changes a tensor's storage, which the device does without a kernel": "resize_",
    "it reads metadata, which needs no kernel": "sym_is_contiguous sym_numel sym_size "
    "sym_storage_offset sym_stride",
    "it reads a value, which the graph or the device does itself": "_local_scalar_dense",
}


def dtype_of(mode):
    return torch.float32 if mode == "gradients" else getattr(torch, mode)


def cases(modes=MODES):
    def is_testable(op, mode):
        if mode != "gradients":
            return dtype_of(mode) in op.supported_dtypes("cpu")
        is_fixed = not op_samples.is_named(op, op_samples.RANDOM + op_samples.UNINITIALISED + RACY)
        return (
            is_fixed
            and op.supports_autograd
            and torch.float32 in op.supported_backward_dtypes("cpu")
        )

    return [(name, mode) for mode in modes for name, op in ENTRIES.items() if is_testable(op, mode)]


def moved(op, sample, device):
    """With its whole storage, on which `as_strided` and its kin depend."""

    def move(value):
        if not isinstance(value, torch.Tensor):
            is_host = isinstance(value, str | torch.device) and str(value) == "cpu"
            return device if is_host else value
        if value.layout is not torch.strided:
            return value.to(device)
        storage = value.untyped_storage().clone().to(device=torch.device(device))
        copy = torch.empty(0, dtype=value.dtype, device=device)
        copy.set_(storage, value.storage_offset(), value.shape, value.stride())
        return copy.requires_grad_(value.requires_grad)

    x, args, kwargs = pytree.tree_map(move, sample, is_leaf=lambda x: isinstance(x, torch.Size))
    # These positions stay on the host for CUDA too.
    return x, sample[1] if op.name == "tensor_split" else args, kwargs


def tensors(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def gradients(op, sample):
    results = [x for x in tensors(op_samples.call(op, sample)) if x.requires_grad]
    operands = [x for x in tensors(sample) if x.requires_grad]
    if not results or not operands:
        return []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(x.shape, generator=generator).to(x) for x in results]
    return torch.autograd.grad(results, operands, weights, allow_unused=True)


def compare(op, run, sample, actual, expected):
    if not op_samples.is_named(op, op_samples.RANDOM + op_samples.UNINITIALISED + RACY):
        op_samples.assert_agree(actual, expected, lambda: run(op, op_samples.widened(sample)))
        return
    for got, want in zip(tensors(actual), tensors(expected), strict=True):
        assert (got.cpu().shape, got.dtype) == (want.shape, want.dtype)
        if op_samples.is_named(op, op_samples.RANDOM) and "dropout" not in op.name:
            op_samples.assert_same_distribution(got, want)


def run_case(name, mode):
    """("native", "fallback", "error", "wrong" or "no sample", and a detail)."""
    op, device = ENTRIES[name], str(tvmcast.device())
    run = gradients if mode == "gradients" else op_samples.call
    known = []
    for sample in op_samples.samples_of(
        op, dtype_of(mode), SAMPLES, requires_grad=run is gradients
    ):
        try:
            known.append((sample, run(op, moved(op, sample, "cpu"))))
        except (RuntimeError, AssertionError, TypeError):
            continue
    if not known:
        return "no sample", "none runs on the CPU"
    tvmcast.metrics(reset=True)
    try:
        results = [run(op, moved(op, sample, device)) for sample, _ in known]
        tvmcast.sync()
    except Exception as error:
        return "error", f"{type(error).__name__}: {' '.join(str(error).split())}"[:150]
    fallbacks = sorted(tvmcast.metrics().fallbacks)
    try:
        for (sample, expected), actual in zip(known, results):
            compare(op, run, sample, actual, expected)
    except (AssertionError, ValueError, RuntimeError) as error:
        return "wrong", " ".join(str(error).split())[:300]
    return ("fallback", " ".join(fallbacks)) if fallbacks else ("native", "")


def serve(pipe):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    while True:
        pipe.send(run_case(*pipe.recv()))


def work(waiting, results):
    """Runs cases in a process of their own, and starts another when one dies."""
    while not waiting.empty():
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,))
        process.start()
        theirs.close()
        try:
            while True:
                case = waiting.get_nowait()
                results[case] = "crash", "the process died, or took too long"
                ours.send(case)
                if not ours.poll(SECONDS):
                    break
                results[case] = ours.recv()
                if results[case][0] in (*FAULTS, "error"):
                    print(*case, *results[case], flush=True)
        except queue.Empty:
            pass
        except (EOFError, ConnectionError):
            print(*case, "crash", flush=True)
        finally:
            process.kill()
            process.join()


def core_overloads_without_lowering():
    """Each core ATen overload that is neither lowered nor decomposed, and the reason, if known."""
    reasons = {name: why for why, names in NO_LOWERING.items() for name in names.split()}
    found = {}
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_covered = op in LOWERINGS or decomposition.candidates(op, is_complex=True)
            if torch.Tag.core in op.tags and not is_covered and not name.endswith(".out"):
                found[str(op)] = reasons.get(packet)
    return dict(sorted(found.items()))


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def page(results):
    kinds = ("native", "fallback", "error", "no sample", *FAULTS)
    counts = Counter((mode, kind) for (_, mode), (kind, _) in results.items())
    totals = [[mode, *(counts[mode, kind] for kind in kinds)] for mode in MODES]
    first = {name: result for (name, mode), result in results.items() if mode == "float32"}

    def listed(mode, kind):
        names = (n for (n, m), (k, _) in sorted(results.items()) if (m, k) == (mode, kind))
        names = (n for n in names if mode == "float32" or first.get(n, ("",))[0] == "native")
        return ", ".join(f"`{name}`" for name in names) or "None."

    errors = [[f"`{n}`", why.partition(". ")[0]] for n, (k, why) in first.items() if k == "error"]
    core = [[f"`{op}`", why] for op, why in core_overloads_without_lowering().items()]
    others = [f"**{mode}:** {listed(mode, 'fallback')}" for mode in MODES[1:]]
    sections = [
        "# Op support",
        f"`make conformance` writes this page. It runs {SAMPLES} samples, spread over each entry "
        f"of the op database of PyTorch {torch.__version__}, on the device against the CPU. Random "
        "ops are compared by shape, dtype and distribution, and gradients are in float32. A float "
        "result must be near the CPU's, in the same dtype or in float64.",
        "A *native* entry matches the CPU with TVM kernels alone. A *fallback* entry matches, but "
        "PyTorch ran some op in it; `tvmcast.compile` has no fallback, and refuses that op.",
        table(["entries", *kinds], totals),
        "## Entries that raise",
        table(["entry", "error"], errors),
        "## Entries that fall back in float32",
        listed("float32", "fallback"),
        "## Entries that fall back only elsewhere",
        *others,
        "## Core ATen overloads with no lowering or decomposition",
        table(["overload", "reason"], core),
    ]
    return "\n\n".join(sections) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--only", nargs="+", default=ENTRIES, metavar="ENTRY")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--json", type=Path, default=Path("build/conformance.json"))
    options = parser.parse_args()

    waiting, results = queue.SimpleQueue(), {}
    for case in cases(options.modes):
        if case[0] in options.only:
            waiting.put(case)
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.workers) as pool:
        os.environ["TVMCAST_CACHE_DIR"] = cache
        for job in [pool.submit(work, waiting, results) for _ in range(options.workers)]:
            job.result()
    results = dict(sorted(results.items()))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps([[*case, *result] for case, result in results.items()]))
    for mode in options.modes:
        print(mode, dict(Counter(kind for (_, m), (kind, _) in results.items() if m == mode)))
    if len(results) == len(cases()):
        (Path(__file__).parents[2] / "docs" / "ops.md").write_text(page(results))
        kinds = {name: kind for (name, mode), (kind, _) in results.items() if mode == "float32"}
        NATIVE.write_text("".join(f"{name}\n" for name in kinds if kinds[name] == "native"))
    sys.exit(any(kind in FAULTS for kind, _ in results.values()))


if __name__ == "__main__":
    main()
