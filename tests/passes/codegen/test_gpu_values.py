"""The GPU schedules give PyTorch's values: on the emulator, and on an NVIDIA GPU if there is one.

ROCm's kernels are the same TIR that its code generator gets, printed as C for the emulator.
"""

import dataclasses
import functools
import itertools
import os

import emulator
import models
import pytest
import schedule_cases
import torch
import transformers
from checks import (
    HAS_GPU,
    SUPPORT,
    SWEEP,
    assert_same,
    check,
    kernels,
    needs_emulator,
    run_script,
    slow,
)
from emulator import pytorch
from gpu_cases import bert, edges, resnet
from models import relative_error
from torch import nn, randn
from torch.export import Dim

import tvmcast
from tvmcast.compiler.backends import rocm, targets
from tvmcast.passes.codegen.gpu import tiling
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import WMMA_3, WMMA_4
from tvmcast.passes.codegen.gpu.staging import Stager
from tvmcast.runtime.execution.gpu import driver

SCHEDULES = ["cuda:sm_80", "rocm:gfx942", "rocm:gfx1100", "rocm:gfx1201"]
LARGEST_ERROR = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 3e-2}


@pytest.mark.parametrize("case", sorted(set(schedule_cases.CASES) - {"deep linear"}))
def test_each_rule(case, schedule_for):
    check(*schedule_cases.build(case), target=schedule_for("cuda:sm_80"))


def test_special_values_and_integers(schedule_for):
    x = torch.tensor([0.0, -0.0, 2.5, -3.5, 1e-40, 7e4, float("inf"), float("-inf"), float("nan")])
    n = torch.tensor([0, 1, -1, 50, -50, 2**40, -(2**63), 2**63 - 1, 3])
    check(edges, x, n, target=schedule_for("cuda:sm_80"))


def error_of(build, target, precision):
    model, args = build()
    actual = tvmcast.compile(model, args, target=target, precision=precision)(*args)
    return relative_error(actual, model(*args))


def some(*choices):
    """Every combination in a sweep, and otherwise each choice once."""
    cycles = zip(*map(itertools.cycle, choices))
    return list(
        itertools.product(*choices) if SWEEP else itertools.islice(cycles, max(map(len, choices)))
    )


@pytest.mark.parametrize(
    ("build", "name", "precision"), some([bert, resnet], SCHEDULES, [*LARGEST_ERROR])
)
def test_whole_models(build, name, precision, schedule_for):
    assert error_of(build, schedule_for(name), precision) <= LARGEST_ERROR[precision]


def layer():
    return nn.Sequential(nn.Linear(70, 300), nn.LayerNorm(300)).eval(), (randn(9, 70),)


def products(a, b, q, k, v):
    """Operands in each of the layouts, and attention with a mask, causal, and for one token."""
    attend = nn.functional.scaled_dot_product_attention
    odd = attend(q[..., :20], k[..., :20], v[..., :9], a[:70, :70] > -1)
    return a @ b, b.T @ a.T, attend(q, k, v, is_causal=True), attend(q[:, :, :1], k, v), odd


def assert_products_right(target, dtype, count=5):
    args = [randn(shape).to(dtype) for shape in [(136, 104), (104, 136), *[(1, 1, 70, 72)] * 3]]
    compiled = tvmcast.compile(lambda *xs: products(*xs)[:count], tuple(args), target=target)
    with emulator.counting("bank_conflicts", "uncoalesced_loads") as counted:
        results = compiled(*args)
    for ours, theirs in zip(results, products(*(x.float() for x in args))):
        assert relative_error(ours.float(), theirs) <= LARGEST_ERROR[str(dtype)[6:]] / 6
    return counted


@needs_emulator
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*zip(SCHEDULES, [torch.bfloat16, torch.float16] * 2), ("cuda:sm_80", torch.float32)],
    ids=str,
)
def test_large_tiles_have_no_bank_conflicts(name, dtype, schedule_for, monkeypatch):
    monkeypatch.setattr(tiling, "_ENOUGH_BLOCKS", 1)
    monkeypatch.setenv("EMULATOR_COUNTS", "1")
    assert assert_products_right(schedule_for(name), dtype)["bank_conflicts"] == 0


@needs_emulator
def test_the_emulator_counts_what_a_poor_layout_costs(schedule_for, monkeypatch):
    target = schedule_for("cuda:sm_80")
    monkeypatch.setenv("EMULATOR_COUNTS", "1")
    assert not any(assert_products_right(target, torch.float16, 1).values())
    stock = Stager.__init__
    monkeypatch.setattr(Stager, "offset", lambda self, row, at: row * self.pitch + at * 16)
    monkeypatch.setattr(Stager, "__init__", lambda *given: stock(*given[:-1], False))
    assert all(assert_products_right(target, torch.float16, 1).values())


def test_tf32_follows_pytorchs_setting(schedule_for, monkeypatch, request):
    def function(a, b, image, taps):
        return a @ b, b.T @ a.T, a[:, :99] @ b[:99, :70], nn.functional.conv2d(image, taps)

    def errors():
        actual = tvmcast.compile(function, args, target=target)(*args)
        return [relative_error(*pair) > 1e-5 for pair in zip(actual, function(*args))], actual

    args = randn(136, 104), randn(104, 136), randn(1, 8, 9, 9), randn(8, 8, 3, 3)
    target = schedule_for("cuda:sm_80")
    assert not any(errors()[0])
    settings = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, settings, "fp32_precision", settings.fp32_precision)
    )
    settings.fp32_precision = "tf32"
    monkeypatch.setenv("EMULATOR_COUNTS", "1")
    with emulator.counting("bank_conflicts") as counted:
        are_rounded, actual = errors()
    assert all(are_rounded) and relative_error(actual, function(*args)) < 5e-4
    assert not counted["bank_conflicts"]


FAULTS = {
    "dropped barriers": (Kernel, "barrier", lambda self: None),
    "a dropped wait": (Kernel, "wait_for_copies", lambda self, **_: self.barrier()),
    "an open group of copies": (Kernel, "commit_copies", lambda self: None),
    "dropped shuffles": (Kernel, "from_lane", lambda self, value, lane: value),
}


@needs_emulator
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        *((fault, "cuda:sm_80") for fault in FAULTS),
        ("dropped barriers", "rocm:gfx942"),
        ("the other wavefront", "rocm:gfx942"),
        ("swapped lanes", "rocm:gfx1100"),
    ],
)
def test_a_planted_fault_is_caught(fault, name, schedule_for, monkeypatch):
    target = schedule_for(name)
    if fault == "the other wavefront":
        monkeypatch.setenv("EMULATOR_WAVEFRONT", "32")
    elif fault == "swapped lanes":
        unit = WMMA_3._replace(sums=WMMA_4.sums, part_step=WMMA_4.part_step)
        gpu = dataclasses.replace(targets.resolve(name).gpu, matrix_unit=unit)
        monkeypatch.setitem(rocm.RocmTarget.architectures, "gfx1100", gpu)
    else:
        monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError):
        assert_products_right(target, torch.float16, 3 if "shuffles" in fault else 1)


def spread_out(x, n):
    table, rows = x.new_zeros(7, 3), x[:900].view(300, 3)
    return (
        *(x.sum(), x.view(2, -1).amax(1), n.sum(), x[:3000].cumsum(0), n[:700].cumsum(0)),
        *(x[:1000].round().sort(stable=True), x[:2000].view(2, -1).topk(5), x[:1].sort()),
        *(table.index_add(0, n[:300], rows), table.scatter_add(0, n[:900].view(300, 3), rows)),
        table.index_put((n[:99], n[99:198] % 3), x[:99], accumulate=True),
    )


def test_long_sums_scans_sorts_and_scatters(schedule_for):
    x, n, target = randn(70_002) + 1, torch.randint(7, (70_002,)), schedule_for("cuda:sm_80")
    compiled = check(spread_out, x, n, target=target)
    assert torch.equal(compiled(x, n)[-3], spread_out(x, n)[-3])

    def of_any_length(x, n):
        return x.sum(), x.cumsum(0), x.sort(), x.new_zeros(7).index_add(0, n, x)

    dims = ({0: Dim("length")},) * 2
    compiled = check(of_any_length, x[:99], n[:99], target=target, dynamic_shapes=dims)
    for length in (2, 257, 4100):
        assert_same(compiled(x[:length], n[:length]), of_any_length(x[:length], n[:length]))


def test_thin_and_deep_products(schedule_for, monkeypatch):
    target, args = schedule_for("cuda:sm_80"), (randn(9, 4200), randn(4200, 20))
    assert len(kernels(check(torch.matmul, *args, target=target))) == 2
    monkeypatch.setattr(tiling, "_MOST_PARTS", 1)
    assert len(kernels(check(torch.matmul, *args, target=target))) == 1


def pretrained_minilm():
    case = models.CASES["minilm-16"]()
    return case.model, case.args


def resnet_18():
    config = transformers.ResNetConfig(
        layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4
    )
    return transformers.ResNetModel(config).eval(), (randn(1, 3, 96, 96),)


@slow
@pytest.mark.parametrize("name", SCHEDULES[:2])
@pytest.mark.parametrize("build", [pretrained_minilm, resnet_18])
def test_full_size_models(build, name, schedule_for, monkeypatch):
    (model, args), target = build(), schedule_for(name)
    compiled = tvmcast.compile(model, args, target=target, precision="float16")
    assert relative_error(compiled(*args), model(*args)) <= LARGEST_ERROR["float16"]
    if build is pretrained_minilm and not HAS_GPU:
        pytorch.install(monkeypatch, target[:4])
        tvmcast.defer_gpu_checks(True)
        with emulator.counting(
            "graph_launches", "launches", "allocations", "synchronisations"
        ) as counted:
            compiled(*map(pytorch.to_gpu, args))
        tvmcast.defer_gpu_checks(False)
        assert list(counted.values()) == [1, 0, 0, 0]


def test_dynamic_shapes_and_bad_indices(schedule_for):
    model, (ids, mask) = bert()
    dims = {0: Dim("batch"), 1: Dim("length", max=512)}
    options = {"target": schedule_for("cuda:sm_80"), "dynamic_shapes": (dims, dims)}
    compiled = tvmcast.compile(model, (ids, mask), **options)
    with pytest.raises(IndexError, match=r"size 50 in embedding in module 'embeddings\.word"):
        compiled(ids + 50, mask)
    for args in ((ids[:1, :1], mask[:1, :1]), (ids.repeat(1, 2), mask.repeat(1, 2))):
        assert relative_error(compiled(*args), model(*args)) <= 1e-5


@pytest.mark.skipif(not (HAS_GPU and torch.cuda.is_available()), reason="it needs PyTorch on a GPU")
def test_cuda_tensors_on_a_side_stream():
    model, (x,) = layer()
    compiled = tvmcast.compile(model, (x,), target="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(compiled(x.cuda() * 2).cpu(), model(x * 2).detach())
    assert driver.architecture("cuda")


@pytest.mark.parametrize(
    ("kind", "precision"), some(["cuda", "rocm"], ["float16", "float32", *["bfloat16"] * SWEEP])
)
def test_a_training_step_on_the_device(kind, precision, toolchain, monkeypatch):
    """CUDA's is built by nvcc, and run unmodified."""
    toolchain("cuda")
    if HAS_GPU and kind == "rocm":
        pytest.skip("it needs the emulator")
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    for name, value in ({} if HAS_GPU else emulator.environment()).items():
        monkeypatch.setenv(name, value)
    script = f"""
        import copy, torch, tvmcast
        from torch import nn

        def step(model, ids, low):
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            before = [weight.detach().cpu().clone() for weight in model.parameters()]
            with torch.autocast(ids.device.type, low, enabled=low is not torch.float32):
                loss = nn.functional.cross_entropy(model(ids).flatten(1), ids[:, 0])
            loss.backward()
            optimizer.step()
            after = (weight.detach().cpu() for weight in model.parameters())
            return torch.cat([(new - old).flatten() for new, old in zip(after, before)])

        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(18, 2, 70, 0.0, "gelu", batch_first=True)
        image = nn.Unflatten(1, (1, 11)), nn.Conv2d(1, 5, 3, 2, 1)
        image += nn.BatchNorm2d(5), nn.AvgPool2d(2)
        model, ids = nn.Sequential(nn.Embedding(9, 18), encoder, *image), torch.randint(9, (7, 11))
        if {kind == "rocm"}:
            import emulator, pytest
            emulator.stand_in_for("rocm:gfx942", pytest.MonkeyPatch())
        device = tvmcast.device({kind!r})
        ours = step(copy.deepcopy(model).to(device), ids.to(device), torch.{precision})
        theirs = step(model, ids, torch.float32)
        assert not tvmcast.metrics().fallbacks
        print(float((ours - theirs).norm() / theirs.norm()))
    """
    assert float(run_script(script, 500)) <= LARGEST_ERROR[precision]
