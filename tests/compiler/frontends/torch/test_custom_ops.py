"""A user's op compiles whole at every entrance, by a decomposition or by a kernel."""

import copy
import itertools

import numpy as np
import pytest
import torch
from checks import assert_same, check, on_host
from torch import Tensor, nn, randn
from torch.export import Dim
from tvm import te, tirx

import tvmcast
from tvmcast import TvmcastError, extend
from tvmcast.compiler.frontends.torch.lowering import custom

_numbers = itertools.count()


def new_ramp():
    """An op whose body no trace can follow."""

    @torch.library.custom_op(f"mine::ramp{(number := next(_numbers))}", mutates_args=())
    def ramp(x: Tensor, slope: float, *, start: int = 2) -> Tensor:
        steps = np.arange(start, start + x.shape[-1], dtype=np.float32)
        return torch.from_numpy(x.detach().numpy() + steps * np.float32(slope))

    ramp.register_fake(lambda x, slope, *, start=2: torch.empty_like(x))
    ramp.register_autograd(lambda context, gradient: (gradient, None))
    return getattr(torch.ops.mine, f"ramp{number}").default


def decomposed(x, slope, *, start=2):
    return x + torch.arange(start, start + x.shape[-1], device=x.device) * slope


def computed(x, slope, *, start):
    return te.compute(x.shape, lambda i, j: x[i, j] + (j + start).astype(x.dtype) * slope)


WAYS = {
    "decomposition": lambda op: extend.register_decomposition(op, decomposed),
    "kernel": lambda op: extend.register_kernel(op, computed),
}


class Model(nn.Linear):
    def __init__(self, op):
        super().__init__(6, 6)
        self.ramp = lambda x: op(x, 0.5, start=3)

    def forward(self, x):
        return self.ramp(super().forward(self.ramp(x.t().tanh()))).sin()


@pytest.mark.parametrize("way", WAYS)
def test_it_compiles_whole_at_every_entrance(way, device, tmp_path):
    WAYS[way](op := new_ramp())
    model, x = Model(op).eval(), randn(6, 9)
    fast = check(model, randn(6, 4), dynamic_shapes=({1: Dim("rows", min=2)},))
    fast.save(tmp_path / "model")
    moved, expected = copy.deepcopy(model).to(device), model(x)
    for each in (model(x), moved(x.to(device))):
        each.sum().backward()
    assert_same(moved.weight.grad.cpu(), model.weight.grad)
    with torch.no_grad():
        found = [
            tvmcast.load(tmp_path / "model")(x),
            on_host(moved(x.to(device))),
            torch.compile(model, backend="tvmcast", fullgraph=True)(x),
            tvmcast.optimize(model)(x),
        ]
    assert_same(found, [expected.detach()] * 4)
    assert not tvmcast.metrics().fallbacks


@torch.no_grad()
def test_a_kernel_keeps_its_dtypes_under_autocast():
    WAYS["kernel"](op := new_ramp())
    model, x = Model(op).eval(), randn(6, 4)
    fast = tvmcast.compile(model, (x,), precision=tvmcast.Policy.default("cuda", "float16"))
    assert 0 < (fast(x) - model(x)).abs().max() < 2e-2


def test_a_gpu_takes_the_decomposition_and_refuses_the_kernel(toolchain):
    toolchain("cuda")
    model, x = Model(op := new_ramp()).eval(), randn(6, 4)
    extend.register_kernel(op, computed, target="cuda")
    with pytest.raises(TvmcastError, match="register a decomposition"):
        tvmcast.compile(model, (x,), target="cuda")
    model = Model(op := new_ramp()).eval()
    extend.register_kernel(op, computed, target="llvm")
    extend.register_decomposition(op, decomposed)
    assert "call_tir" not in tvmcast.compile(model, (x,), target="cuda").source("autocast")


def test_a_kernel_may_be_a_prim_func_or_have_several_results():
    @torch.library.custom_op("mine::moments", mutates_args=())
    def moments(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
        return (parts[0] * parts[1]).sum(1), parts[0] > parts[1]

    def compute(parts):
        (a, b), k = parts, te.reduce_axis((0, parts[0].shape[1]))
        sums = te.compute(a.shape[:1], lambda i: te.sum(a[i, k] * b[i, k], k))
        return te.create_prim_func([a, b, sums, te.compute(a.shape, lambda *i: a[i] > b[i])])

    moments.register_fake(lambda x: (x[0].new_empty(len(x[0])), x[0] > x[1]))
    extend.register_kernel(torch.ops.mine.moments, compute)
    weight = randn(130, 140)
    check(lambda x: [moments(y) for y in ([x, x], [x, weight], [weight, -weight])], randn(130, 140))


def test_a_kernel_for_one_backend_leaves_the_others_alone(monkeypatch):
    monkeypatch.setattr(custom, "KERNELS", {})
    x, op = randn(2, 3), new_ramp()

    def ones(x, *_, **__):
        return te.compute(x.shape, lambda *_: tirx.const(1, "float32"))

    for each in (op, torch.ops.aten.sinh.default):
        extend.register_kernel(each, ones, target="llvm:x86-64-v2")
    assert tvmcast.compile(torch.sinh, (x,), target="llvm:x86-64-v2")(x).eq(1).all()
    check(torch.sinh, x)
    with pytest.raises(TvmcastError, match="a kernel for llvm:x86-64-v2, and none for llvm"):
        tvmcast.compile(lambda x: op(x, 1.0), (x,))


@pytest.mark.parametrize(
    ("register", "function", "message"),
    [
        (lambda *_: None, None, r"register_decomposition\(torch.ops.mine.ramp\d+.default, "),
        (extend.register_decomposition, lambda x, slope: x[0], r"gives the shapes \[\(3,\)\]"),
        (extend.register_decomposition, lambda x, slope: 1 / 0, "failed: division by zero"),
        (extend.register_kernel, lambda x, *_, **__: te.compute([9, 3], x), "has the extent"),
        (extend.register_kernel, lambda x: x, "the kernel that is registered for it failed"),
        (extend.register_kernel, 3, "expected a function"),
        (lambda _, f: extend.register_kernel(torch.add, f), print, "expected an overload"),
        (lambda _, f: extend.register_kernel(torch.ops.aten.sin_.default, f), print, "writes to"),
    ],
)
def test_what_is_missing_or_wrong_is_named(register, function, message):
    op = new_ramp()
    with pytest.raises(TvmcastError, match=message):
        register(op, function)
        tvmcast.compile(lambda x: op(x, 1.0), (randn(2, 3),))
