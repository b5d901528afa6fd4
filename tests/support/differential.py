"""Runs random programs through each entrance, against eager. `make differential` runs many.

A call must give eager's results, and leave its arguments as eager does, or raise a TvmcastError.
"""

import argparse
import collections
import ctypes
import faulthandler
import importlib
import pickle
import random
import re
import tempfile
import traceback
import warnings
from pathlib import Path

import programs
import torch
import tvm
from programs import Program

import tvmcast
from tvmcast.runtime.core.symbolic import evaluate

EXTENTS = (1, 2, 3, 8, 16, 17, 35)
SECONDS = 300
"""A program that takes longer counts as a hang."""


def compiled(model, example, dims):
    shapes = (dims, dims) if dims else None
    return tvmcast.compile(model, example, dynamic_shapes=shapes)


def loaded(model, example, dims):
    with tempfile.TemporaryDirectory() as folder:
        compiled(model, example, dims).save(path := Path(folder, "model.tvmcast"))
        return tvmcast.load(path)


def under_stock_tvm(model, example, dims):
    """Runs a compiled model's `main` as `to_tvm` gives it, on the same memory."""
    fast = compiled(model, example, dims)
    module, weights = fast.to_tvm()
    main = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    plan, ours = fast._instance.program.functions["main"].plan, fast._instance.run

    def run(name, sizes, addresses):
        if name != "main":
            return ours(name, sizes, addresses)
        shapes = ([evaluate(n, sizes) for n in spec.shape] for spec in plan.inputs)
        inputs = [tvm.runtime.empty(shape, x.dtype) for shape, x in zip(shapes, plan.inputs)]
        for tensor, spec, address in zip(inputs, plan.inputs, addresses):
            ctypes.memmove(tensor.data_ptr(), address, evaluate(spec.nbytes, sizes))
        results = main(*inputs, *weights[len(weights) - len(plan.constants) :])
        for tensor, spec, address in zip(results, plan.outputs, addresses[len(inputs) :]):
            ctypes.memmove(address, tensor.data_ptr(), evaluate(spec.nbytes, sizes))

    fast._instance.run = run
    return fast


def through_dynamo(model, example, dims):
    torch._dynamo.reset()
    return torch.compile(model, backend="tvmcast", dynamic=bool(dims) or None)


ENTRANCES = {
    "compile": compiled,
    "load": loaded,
    "pickle": lambda *given: pickle.loads(pickle.dumps(compiled(*given))),
    "to_tvm": under_stock_tvm,
    "torch.compile": through_dynamo,
    "device": lambda model, *_: model.to(tvmcast.device()),
}
SHARES = (3.5, 2, 0.5, 0.5, 1.5, 2)


class Mismatch(AssertionError):
    pass


def outcome(model, call, **options):
    """The results, and what is left in the arguments' memory."""
    arguments, memories = call.arguments(**options)
    return [x.cpu() for x in (*model(*arguments), *memories)]


class Oracle:
    """Eager, and noisy runs in float64, which show how far rounding can move a value."""

    def __init__(self, steps):
        self.noises = [torch.Generator().manual_seed(seed) for seed in range(3)]
        self.models = [Program(steps), *(Program(steps, noise).double() for noise in self.noises)]

    def expected(self, call):
        others = [
            outcome(model, call, dtype=torch.float64, noise=noise)
            for model, noise in zip(self.models[1:], self.noises)
        ]
        return zip(outcome(self.models[0], call), zip(*others))


def compare(actual, expected, others):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}")

    def kind(x):
        return x.isnan() + 2 * x.isposinf() + 3 * x.isneginf()

    is_settled = torch.stack([kind(x) == kind(expected) for x in others]).all(0)
    doubt = torch.stack([(x - expected).abs() for x in others]).amax(0)
    is_far = (actual - expected).abs() > 1e-4 * (1 + expected.abs()) + 20 * doubt
    if (wrong := is_settled & ((kind(actual) != kind(expected)) | is_far)).any():
        raise Mismatch(
            f"{int(wrong.sum())} values, such as {actual[wrong][0]} for {expected[wrong][0]}"
        )


def draw(seed):
    chance = random.Random(seed)
    (entrance,) = chance.choices(list(ENTRANCES), SHARES)
    while True:
        steps, shape = programs.draw_steps(chance), tuple(chance.choices(EXTENTS, k=3))
        layouts = (
            ("dense", "dense")
            if chance.random() < 0.7
            else tuple(chance.choices(sorted(programs.LAYOUTS), k=2))
        )
        example = programs.Call(shape, layouts, False, None, seed)
        try:
            outcome(Program(steps), example)
            break
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
    axes = chance.sample(range(3), chance.choice([0, 1, 1, 2]))

    def resized(size, axis):
        return chance.choice([0, 1, 1, 2, 5, 19]) if axis in axes else size

    shapes = [shape, *(tuple(map(resized, shape, range(3))) for _ in range(3 if axes else 1))]
    return (
        entrance,
        steps,
        example,
        axes,
        [programs.draw_call(chance, each, layouts) for each in shapes],
    )


def refusal(error):
    """The kind of a refusal, without its names and numbers."""
    cause = getattr(error, "inner_exception", error)
    if not isinstance(cause, tvmcast.TvmcastError):
        raise error
    return "refused: " + re.sub(r"\d+|\(.*|'\w+'", "", " ".join(str(cause).split()))[:110]


@torch.no_grad()
def run(seed):
    """What came of each call. A wrong value raises Mismatch."""
    entrance, steps, example, axes, calls = draw(seed)
    dims, oracle = dict.fromkeys(axes, torch.export.Dim.AUTO), Oracle(steps)
    try:
        model = ENTRANCES[entrance](Program(steps), example.arguments()[0], dims)
    except tvmcast.TvmcastError as error:
        return [refusal(error)]
    device, results = "tvm" if entrance == "device" else "cpu", []
    has_state = any(step.name in programs.STATE for step in steps)
    for call in calls:
        try:
            expected = list(oracle.expected(call))
        except (RuntimeError, IndexError, ZeroDivisionError):
            expected = None
        try:
            actual = outcome(model, call, device=device)
        except Exception as error:
            results.append("raised, as eager does" if expected is None else refusal(error))
        else:
            results.append("gave a result where eager raises" if expected is None else "same")
            for ours, (theirs, others) in zip(actual, expected or ()):
                compare(ours, theirs, others)
        # After an error the two have taken different steps.
        if has_state and results[-1] != "same":
            break
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int, help="START STOP [STEP], as for range")
    sorts = ("programs", "changes", "generation", "device")
    parser.add_argument(
        "--sort", choices=sorts, default=sorts[0], help="others have their own file"
    )
    options = parser.parse_args()
    name = __name__ if options.sort == sorts[0] else f"differential_{options.sort}"
    cases = importlib.import_module(name)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    faulthandler.enable()
    counts, first = collections.Counter(), {}
    for seed in range(*options.seeds):
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            results = cases.run(seed)
        except Exception as error:
            results = ["FAILED"]
            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{seed}: {type(error).__name__}: {error!s:.300} ({frame.name})", flush=True)
            print(f"    {cases.draw(seed)!s:.2000}", flush=True)
        counts.update(results)
        first = dict.fromkeys(results, seed) | first
    for result, count in counts.most_common():
        print(f"{count:6} {result} (first in {first[result]})")
    raise SystemExit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
