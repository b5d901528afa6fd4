"""Every schedule rule, at sizes that do not divide its tiles, for each vector width."""

import dataclasses
import re

import pytest
import torch
from checks import assert_same, check, in_sweep
from schedule_cases import CASES, build
from torch import nn, randn
from torch.nn import functional as F
from tvm.target import Target, codegen

import tvmcast
from tvmcast.compiler.backends import cpu, targets
from tvmcast.runtime.execution import arrays, cpu_features


@pytest.mark.parametrize("target", ["llvm:x86-64-v4", "llvm:x86-64-v3", in_sweep("llvm:x86-64-v2")])
@pytest.mark.parametrize("case", CASES)
def test_matches_eager(case, target, monkeypatch):
    """A CPU that lacks a target's instructions runs its tiles with those that it has."""
    runnable = targets.resolve(target).on_host()
    monkeypatch.setattr(cpu, "_named", lambda _: runnable)
    check(*build(case))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        "deep linear",
        "grouped panels",
        "streamed rows",
        "matrix-vector",
        "conv2d",
        "depthwise",
        "gru",
    ],
)
def test_16_bit_weights_are_widened_exactly(case, dtype):
    model, x = build(case)
    check(model.to(dtype).float(), x, precision=dtype)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("llvm:aarch64", r"fmla\s+v\d+\.4s"), ("llvm:x86-64-v4", "zmm"), ("llvm:x86-64-v3", "ymm")],
)
def test_tiles_use_the_targets_vectors(target, instruction):
    model, x = build("linear")
    assembly = tvmcast.compile(model.eval(), (x,), target=target).source("asm")
    assert len(re.findall(instruction, assembly)) > 20


@pytest.mark.parametrize("target", ["llvm:x86-64-v4", "llvm:x86-64-v3"])
def test_a_shallow_tile_stays_a_loop(target):
    model, x = nn.Conv2d(3, 32, 3, 2).eval(), randn(1, 3, 65, 65)
    assembly = tvmcast.compile(model, (x,), target=target).source("asm")
    assert 0 < assembly.count("vfmadd") < 150


def test_llvm_does_not_unroll_a_long_loop():
    compiled = tvmcast.compile(torch.sqrt, (randn(3, 1024),), target="llvm:x86-64-v3")
    assert compiled.source("asm").count("vsqrtps") == 1


@pytest.mark.parametrize("case", ["deep linear", "grouped panels", "conv2d"])
def test_the_number_of_cores_changes_no_bit(case, monkeypatch):
    host, (model, x), results = cpu.host(), build(case), []
    for cores in (1, 3, 96):
        target = dataclasses.replace(host, machine=dataclasses.replace(host.machine, cores=cores))
        monkeypatch.setattr(cpu, "_named", lambda _, target=target: target)
        results.append(check(model, x)(x))
    assert all(torch.equal(results[0], result) for result in results)


PAIRED = {
    "linear": (lambda: nn.Linear(3002, 70), (37, 3002)),
    "matrix-vector": (lambda: nn.Linear(518, 101), (1, 518)),
    "strided operands": (lambda: lambda a, b: a.mT @ b.mT, (3, 46, 19), (3, 37, 46)),
    "grouped convolution": (lambda: nn.Conv2d(12, 18, 3, 2, 1, groups=3), (2, 12, 11, 9)),
}


@pytest.mark.parametrize("case", PAIRED)
def test_bfloat16_goes_in_pairs_where_the_cpu_has_dot_products(case, monkeypatch):
    """With the instruction itself if this CPU has it, and else with two multiply-adds."""
    host = cpu.host()
    dot = host.machine.bfloat16_dot or "emulated"
    paired = dataclasses.replace(host, machine=dataclasses.replace(host.machine, bfloat16_dot=dot))
    monkeypatch.setattr(cpu, "_named", lambda _: paired)
    make, *shapes = PAIRED[case]
    model, inputs = make(), tuple(randn(shape).bfloat16() for shape in shapes)
    model = model.bfloat16().eval() if isinstance(model, nn.Module) else model
    compiled = tvmcast.compile(model, inputs)
    assert 'dtype="int32"' in compiled.source("fused")
    assert_same(compiled(*inputs), model(*inputs).detach())


def test_bfloat16_is_multiplied_as_such_by_default_where_the_cpu_has_dot_products(monkeypatch):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Linear(6, 30)).eval()
    x, host = randn(2, 4, 10, 10), cpu.host()
    dot = host.machine.bfloat16_dot or "emulated"
    paired = dataclasses.replace(host, machine=dataclasses.replace(host.machine, bfloat16_dot=dot))
    monkeypatch.setattr(cpu, "_named", lambda _: paired)
    compiled = tvmcast.compile(model, (x,), precision="bfloat16")
    assert 'dtype="int32"' in compiled.source("fused")
    for layer in model:
        layer.weight.data = layer.weight.bfloat16().float()
    expected = model[2](model[1](model[0](x.bfloat16().float())).bfloat16().float())
    # A sum that differs in its last bit may round to the other neighbour.
    assert (compiled(x) - expected).abs().median() < 1e-6 < (compiled(x) - model(x)).abs().median()


def test_code_uses_no_feature_that_a_loader_cannot_check():
    def resolved(name, triple="x86_64-linux-gnu"):
        return cpu.CpuTarget.resolve(Target({"kind": "llvm", "mtriple": triple, "mcpu": name}))

    newest = resolved("diamondrapids")
    features = set(map(str, codegen.llvm_get_cpu_features(newest.tvm_target)))
    assert "avx512fp16" in features and features.isdisjoint({"egpr", "avx10.2", "avxvnniint8"})
    assert {"cx16", "avx512fp16", "avxvnni"} <= set(newest.required_features())
    assert {"rdm", "sve2"} <= set(resolved("neoverse-v3", "aarch64-linux-gnu").required_features())
    assert not cpu_features.lacking(cpu.host().required_features())


@pytest.mark.parametrize(("name", "pays"), [("znver4", True), ("sapphirerapids", False)])
def test_x86_dot_products_are_used_where_they_pay(name, pays):
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": name})
    model, x = nn.Linear(64, 100).eval(), randn(40, 64)
    compiled = tvmcast.compile(model, (x,), target=target, precision="bfloat16")
    assert ("vdpbf16ps" in compiled.source("asm")) == pays


@pytest.mark.parametrize(("size", "reach"), [(9, 4), (23, 6)])
def test_winograd_adds_little_to_the_error_of_16_bit_weights(size, reach):
    model, x = nn.Conv2d(48, 48, 3, padding=1, bias=False).eval(), randn(1, 48, size, size)
    compiled = tvmcast.compile(model, (x,), precision="float16")
    assert f"R.Tensor(({reach}, 1, " in compiled.source("optimized")
    exact, rounded = (
        F.conv2d(x, w, padding=1) for w in (model.weight, model.weight.half().float())
    )
    assert (compiled(x) - exact).norm() <= 2.5 * (rounded - exact).norm()


def test_winograd_takes_any_image_size():
    model, free = nn.Conv2d(33, 34, 3, padding=1).eval(), torch.export.Dim.DYNAMIC
    shapes = ({0: free, 2: free, 3: free},)
    compiled = check(model, randn(2, 33, 9, 10), dynamic_shapes=shapes)
    assert "from_tiles" in compiled.source("fused")
    for x in (randn(1, 33, 2, 3), randn(3, 33, 12, 7)):
        assert_same(compiled(x), model(x).detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.int16, torch.uint8])
def test_a_last_lane_that_is_narrowed_writes_nothing_beyond_the_result(dtype, monkeypatch):
    def model(x):
        return x.permute(2, 0, 1).to(dtype).contiguous()

    x = torch.rand(7, 7, 4) * 99
    x = x if dtype.is_floating_point else x.long()
    compiled, memory = tvmcast.compile(model, (x,)), torch.full((256,), 101, dtype=dtype)
    monkeypatch.setattr(arrays, "empty", lambda shape, *_: memory[:196].view(shape))
    assert torch.equal(compiled(x), model(x)) and memory[196:].eq(101).all()
    assert memory[:196].ne(101).all()
