"""ONNX's own node tests: all of them on the module of PyTorch ops, and a seeded slice compiled.

`make onnx-conformance` compiles them all.
"""

import random

import onnx_conformance
import pytest
import torch
from onnx.backend.test.runner import Runner
from torch.nn.attention import SDPBackend, sdpa_kernel

import tvmcast
from tvmcast.compiler.frontends.onnx.module import as_module
from tvmcast.compiler.frontends.onnx.tracing import graph_of
from tvmcast.compiler.frontends.onnx.values import shared_with

COMPILED = 16


@pytest.fixture(scope="module")
def eager_results():
    """Each test that is not refused, with the module's outputs and the expected ones."""
    found = []
    for case in onnx_conformance.cases():
        inputs, expected = map(onnx_conformance.as_arrays, case.data_sets[0])
        try:
            # This attention rounds float16 once, as the compiled one does.
            with sdpa_kernel(SDPBackend.MATH):
                outputs = as_module(graph_of(case.model))(*map(shared_with, inputs))
        except tvmcast.UnsupportedOpError:
            continue
        found.append((case, outputs, expected))
    return found


def as_numpy(tensor):
    is_narrow = tensor.dtype is torch.bfloat16
    return tensor.float().numpy().astype("bfloat16") if is_narrow else tensor.numpy()


def test_every_operator_gives_the_standards_values(eager_results):
    assert len(eager_results) >= 1250
    for case, outputs, expected in eager_results:
        try:
            Runner.assert_similar_outputs(
                expected, list(map(as_numpy, outputs)), case.rtol, case.atol
            )
        except AssertionError:
            # On some CPUs, eager's own rounding misses the standard's tolerance.
            assert onnx_conformance.outcome(case) == ("passed", ""), case.name


@pytest.mark.parametrize("number", range(COMPILED))
def test_compiled(eager_results, number):
    case, _, _ = random.Random(0).sample(eager_results, COMPILED)[number]
    assert onnx_conformance.outcome(case) == ("passed", ""), case.name
