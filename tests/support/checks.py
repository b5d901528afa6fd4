"""What the tests share: comparing with eager, and running a script in a fresh process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import tvmcast

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
HAS_GPU = os.path.exists("/dev/nvidiactl")
needs_emulator = pytest.mark.skipif(HAS_GPU, reason="the emulator cannot load beside a real driver")
SWEEP = "TVMCAST_SWEEP" in os.environ
slow = pytest.mark.skipif(not SWEEP, reason="`make sweep` runs it")
TOLERANCES = {
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float32: 2e-5,
    torch.float64: 1e-11,
}


def in_sweep(*values):
    """A case of a parametrised test that only `make sweep` runs."""
    return pytest.param(*values, marks=slow)


def assert_same(actual, expected, slack=1):
    """Equal in structure, shapes and dtypes, and in values as far as each dtype allows."""
    (ours, our_spec), (theirs, their_spec) = map(pytree.tree_flatten, (actual, expected))
    assert our_spec == their_spec
    for got, want in zip(ours, theirs):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        tolerance = TOLERANCES.get(want.dtype, 0) * slack
        finite = want.detach()[want.isfinite()].double().abs()
        scale = float(finite.mean()) if finite.numel() else 0.0
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True
        )


def check(model, *args, **options):
    """Compiles `model`, compares one call with eager, and returns the compiled model."""
    if isinstance(model, torch.nn.Module):
        model.eval()

    def fresh():
        return pytree.tree_map_only(torch.Tensor, torch.clone, args)

    compiled = tvmcast.compile(model, fresh(), **options)
    with torch.no_grad():
        assert_same(compiled(*fresh()), model(*fresh()))
    return compiled


def kernels(compiled):
    return [name for name, _ in compiled.explain().kernels]


def run_script(source, timeout=180):
    """What the script printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def on_host(value):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), value)


def graphs_needed():
    """How many graphs were not in memory since the metrics were reset, whatever the disk holds."""
    return len(tvmcast.metrics().compile_reasons)
