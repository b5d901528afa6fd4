"""Calls on GPU tensors, through the CUDA layer and the HIP layer, as the emulator counts them."""

import contextlib
import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import emulator
import numpy as np
import pytest
import torch
import tvm_ffi
from checks import FIXTURES, assert_same, needs_emulator
from emulator import pytorch
from emulator.pytorch import to_gpu
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tvmcast
from tvmcast.compiler.frontends.torch import dynamo
from tvmcast.runtime.artifact import loading
from tvmcast.runtime.execution import dlpack
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.execution.gpu.tensor import GpuTensor

pytestmark = needs_emulator
COSTS = ("graph_launches", "launches", "allocations", "synchronisations", "copied_bytes")
IDS = torch.tensor([[1, 4, 2], [0, 3, 3]])


@pytest.fixture(params=["cuda:sm_80", "rocm:gfx942"])
def target(request, schedule_for):
    return schedule_for(request.param)


@pytest.fixture
def lookup(target):
    model = nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8)).eval().requires_grad_(False)
    return model, tvmcast.compile(model, (IDS,), target=target)


@pytest.fixture
def stream(target, monkeypatch):
    """PyTorch's current one. It comes after whatever compiles, which would ask the real CUDA."""
    return pytorch.install(monkeypatch, target[:4])


def costs(call):
    with emulator.counting(*COSTS) as counted:
        result = call()
    return result, {name: count for name, count in counted.items() if count}


def test_a_warm_call_is_one_graph_launch(lookup, stream):
    (model, compiled), stream.cuda_stream = lookup, 1234
    compiled(to_gpu(IDS))
    for ids in (IDS.flip(0), IDS.flip(1)):
        result, counted = costs(lambda ids=ids: compiled(to_gpu(ids)))
        assert counted == {"graph_launches": 1, "synchronisations": 1}
        assert result.is_cuda and emulator.variable("last_stream").value == 1234
        assert_same(result.cpu(), model(ids))
    with pytest.raises(IndexError, match="size 5 in embedding"):
        compiled(to_gpu(IDS + 10**9))
    tvmcast.defer_gpu_checks(True)
    try:
        assert costs(lambda: compiled(to_gpu(IDS + 10**9)))[1] == {"graph_launches": 1}
        with pytest.raises(IndexError, match=r"(?s)size 5 in embedding.*an earlier call"):
            compiled(to_gpu(IDS))
        assert_same(compiled(to_gpu(IDS)).cpu(), model(IDS))
        compiled(to_gpu(-IDS))
        with pytest.raises(IndexError, match="size 5 in embedding"):
            tvmcast.defer_gpu_checks(False)
    finally:
        tvmcast.defer_gpu_checks(False)
    # A copy shares the weights that are there.
    assert "copied_bytes" not in costs(lambda: copy.deepcopy(compiled)(to_gpu(IDS)))[1]


def test_a_callers_capture_waits_for_nothing(lookup, stream):
    (_, compiled), captured = lookup, emulator.variable("captured_stream")
    compiled(to_gpu(IDS))
    stream.cuda_stream = captured.value = 77
    try:
        assert costs(lambda: compiled(to_gpu(IDS + 5)))[1].keys() == {"launches"}
        with pytest.raises(ValueError, match="tensors on the GPU"):
            compiled(IDS)
    finally:
        captured.value = -1
    with pytest.raises(IndexError, match="size 5 in embedding"):
        compiled(to_gpu(IDS))


def test_warm_calls_on_new_tensors_take_no_more_and_more_memory(target, monkeypatch):
    compiled = tvmcast.compile(torch.neg, (x := randn(3),), target=target)
    pytorch.install(monkeypatch, target[:4])
    held, given = [], to_gpu(x)
    gc.collect()
    with emulator.counting("graph_builds") as counted:
        for _ in range(10_000):
            result = compiled(given)
            held.append([emulator.variable(name).value for name in ("argument_slots", "events")])
    assert (np.max(held, 0) == np.max(held[:100], 0)).all() and torch.equal(result.cpu(), -x)
    assert (
        counted["graph_builds"] == 1 if target.startswith("cuda") else counted["graph_builds"] < 200
    )


@contextlib.contextmanager
def emulated(name):
    emulator.variable(name).value = 1
    try:
        yield
    finally:
        emulator.variable(name).value = 0


@pytest.mark.filterwarnings("error:something on")
def test_nothing_breaks_another_threads_capture(target):
    model = nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8)).eval().requires_grad_(False)
    compiled, gpu = tvmcast.compile(model, (IDS,), target=target), driver.current(target[:4])
    with emulated("other_captures"), emulator.counting("broken_captures") as counted:
        for _ in range(3):
            assert_same(compiled(IDS), model(IDS))
        del compiled
        gc.collect()
    assert counted == {"broken_captures": 0} and not gpu.garbage


def test_any_gpu_from_any_thread(lookup, stream, target):
    model, compiled = lookup
    with ThreadPoolExecutor(3) as pool:
        calls = [(IDS.roll(at), at % 2) for at in range(12)]
        results = pool.map(lambda call: compiled(to_gpu(*call)), calls)
        for (ids, index), result in zip(calls, results):
            assert result.device.index == index
            assert_same(result.cpu(), model(ids))
    vendor = driver.gpus(target[:4])[1].vendor
    compiled(to_gpu(IDS, 1))
    assert target.startswith("cuda") or vendor.made("current") == 0


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(64, 64))

    def forward(self, a, b):
        return self.total.add_(a @ b) * 2


def test_state_stays_on_the_gpu_and_any_alignment_will_do(target, monkeypatch):
    model, (a, b) = Running().eval(), randn(2, 64, 64)
    compiled = tvmcast.compile(model, (a, b), target=target)
    pytorch.install(monkeypatch, target[:4])
    assert_same(compiled(a, b), model(a, b))
    shifted = to_gpu(torch.zeros(a.numel() + 1))[1:].view_as(a).copy_(a)
    compiled(shifted, to_gpu(b)), model(a, b)
    result, counted = costs(lambda: compiled(shifted, to_gpu(b)))
    assert counted == {"graph_launches": 1}
    assert_same(result.cpu(), model(a, b))
    assert_same(copy.deepcopy(compiled)(a, b), model(a, b))
    with pytest.raises(ValueError, match=r"one GPU, got \w+:0 and \w+:1"):
        compiled(to_gpu(a, 1), to_gpu(b, 1))


class Foreign:
    """Another library's tensor, which notes the stream that it is asked for."""

    def __init__(self, array, dtype, device):
        self.array, self.dtype, self.device, self.streams = array, dtype, device, []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **_):
        self.streams.append(stream)
        return dlpack.packed(self.array, self.dtype, self.device)


def test_dlpack_in_bfloat16_follows_the_stream_rules(target, tmp_path):
    x, gpu = randn(9).bfloat16(), driver.gpus(target[:4])[1]
    tvmcast.compile(torch.neg, (x,), target=target).save(tmp_path / "model")
    loaded, bits = tvmcast.load(tmp_path / "model"), x.view(torch.int16).numpy()
    there = GpuTensor.uploaded(bits, "bfloat16", gpu)
    given = Foreign(there._phantom, "bfloat16", there.__dlpack_device__())
    loaded(given)
    with tvm_ffi.use_raw_stream(tvm_ffi.device(gpu.kind, 1), 1234):
        result = loaded(given)
    assert given.streams == [1 if gpu.kind == "cuda" else 0, 1234]
    assert [emulator.variable(x).value for x in ("last_stream", "last_gpu")] == [1234, 1]
    taken = tvm_ffi.from_dlpack(result.__dlpack__(stream=55))
    assert emulator.variable("waiting_stream").value == 55
    assert (taken.device.index, str(taken.dtype), taken.data_ptr()) == (
        1,
        "bfloat16",
        result.data_ptr(),
    )
    assert np.array_equal(result.numpy(), (-x).view(torch.int16))
    assert np.array_equal(loaded(Foreign(bits, "bfloat16", (1, 0))), -x.float())


def test_a_dlpack_input_is_kept_until_its_kernels_have_run(target):
    x, gpu = np.ones(9, "float32"), driver.current(target[:4])
    compiled = tvmcast.compile(torch.neg, (torch.from_numpy(x),), target=target)
    there = GpuTensor.uploaded(x, "float32", gpu)
    given = Foreign(there._phantom[:], "float32", there.__dlpack_device__())
    lent, results = weakref.ref(given.array), [compiled(there)]
    gc.collect()
    with emulated("is_busy"):
        result, counted = costs(functools.partial(compiled, given))
        del given
        assert lent() is not None and "synchronisations" not in counted
    assert emulator.install().hipGetLastError() == 0 or target.startswith("cuda")
    results += [result, compiled(there)]
    assert lent() is None and all(np.array_equal(each.numpy(), -x) for each in results)


def test_a_constant_weight_is_stored_along_its_depth(target):
    model, x = nn.Linear(48, 80, bias=False).eval().requires_grad_(False), randn(20, 48)
    compiled = tvmcast.compile(model, (x,), target=target, precision="float16")
    (stored,) = compiled._instance.program.functions["main"].plan.constants
    assert stored.shape[-2:] == (80, 48)
    assert_same(compiled(x).half(), model(x).half(), 2)


# That check refuses tensor subclasses, which the stand-ins are.
@torch._functorch.config.patch(check_custom_op_aliasing=False)
def test_torch_compile_takes_gpu_tensors_where_they_are(target, monkeypatch):
    def function(x, weight):
        return (torch.mm(x, weight).relu(),)

    with FakeTensorMode():
        examples = [torch.empty(9, 9, device="cuda:0") for _ in range(2)]
        graph = make_fx(function)(*examples)
    pytorch.install(monkeypatch, target[:4])
    options = {"strict": True, "precision": "float16"}
    compiled, args = dynamo.backend(graph, examples, options), randn(2, 9, 9)
    compiled(*map(to_gpu, args))
    (result,), counted = costs(lambda: compiled(*map(to_gpu, args)))
    assert counted == {"graph_launches": 1} and result.is_cuda
    assert_same(result.cpu().half(), function(*args)[0].half(), 2)


@pytest.mark.parametrize("is_current", [True, False], ids=["its own code", "rebuilt"])
def test_a_version_1_artifact_runs(is_current, schedule_for, monkeypatch):
    schedule_for("cuda:sm_80")
    monkeypatch.setattr(loading, "is_current", lambda _: is_current)
    loaded = tvmcast.load(FIXTURES / "v1-cuda.tvmcast")
    x, weight = randn(9, 7), torch.arange(42.0).view(7, 6).sin()
    assert_same(loaded(x), (x @ weight).relu())


def test_a_cache_grows_on_the_gpu(target):
    values = np.arange(48, dtype="float32").reshape(2, 6, 4)
    old = GpuTensor.uploaded(values, "float32", gpu := driver.current(target[:4]))
    new = GpuTensor.uploaded(np.zeros((2, 9, 4), "float32"), "float32", gpu)
    new[:, :3] = old[:, 2:5]
    assert np.array_equal(new.numpy(), np.pad(values[:, 2:5], [(0, 0), (0, 6), (0, 0)]))
    assert np.array_equal(old[:, 2:5].numpy(), values[:, 2:5])


def test_failures_name_their_cause_and_leave_no_error_behind(target, monkeypatch):
    gpu = driver.current(target[:4])
    with pytest.raises(MemoryError, match="cannot allocate 8,589,934,592 bytes"):
        GpuTensor.empty([2**33], "uint8", gpu)
    assert emulator.install().hipGetLastError() == 0
    compiled = tvmcast.compile(torch.neg, (x := randn(3),), target=target)
    monkeypatch.setenv("EMULATOR_OLD_DRIVER", "1")
    with pytest.raises(ValueError, match=r"needs a .*, and this (one is for CUDA 12\.4|is 6\.3)"):
        compiled(x)
    assert "for CUDA 13.0," in driver.current("cuda").vendor.needs_of(b"\0// Built by CUDA 13.0\n")
