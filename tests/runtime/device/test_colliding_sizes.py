"""Sizes that vary give eager's values when they happen to equal others."""

import differential_device
import pytest
import torch
from checks import assert_same, on_host
from torch import randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tvmcast
from tvmcast.compiler.frontends.torch.consistency import require_consistent_sizes
from tvmcast.compiler.frontends.torch.sizes import size_of
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 8, 14, 313, 334])
def test_a_random_run_follows_the_cpu(seed):
    assert set(differential_device.run(seed)) == {"same"}


@pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")
@pytest.mark.parametrize("entrance", ["device", "torch.compile"])
def test_gradients_when_the_filters_vary_too(device, entrance):
    def gradients(function, operands):
        operands = [x.detach().requires_grad_() for x in operands]
        return on_host(torch.autograd.grad(function(*operands), operands[1:]))

    def loss(x, weight, bias):
        return F.conv1d(x, weight, bias).sin().sum()

    torch._dynamo.reset()
    ours = loss if entrance == "device" else torch.compile(loss, backend="tvmcast")
    for filters, length in ((5, 7), (3, 3), (4, 3)):
        operands = randn(2, 2, length), randn(filters, 2, 2), randn(filters)
        moved = [x.to(device) for x in operands] if entrance == "device" else operands
        assert_same(gradients(ours, moved), gradients(loss, operands), slack=5)


@pytest.mark.parametrize("change", [ops.reshape, ops.broadcast])
def test_a_lowering_that_does_not_fit_the_traced_sizes_is_refused(change):
    traced = make_fx(lambda x: x + 1, tracing_mode="symbolic")(randn(3, 4)).graph
    rows, columns = map(size_of, next(iter(traced.nodes)).meta["val"].shape)
    x = Node("input", (), (3,), "float32", {"name": "x"})
    column = ops.reshape(x, (1, 3, 1))
    require_consistent_sizes(traced, Graph((x,), (change(x, [rows]),)))
    with pytest.raises(tvmcast.UnsupportedOpError, match="not known to be equal"):
        require_consistent_sizes(traced, Graph((x,), (change(x, [columns]),)))
    with pytest.raises(tvmcast.UnsupportedOpError, match="not known to be equal"):
        require_consistent_sizes(traced, Graph((x,), (ops.broadcast(column, [rows]),)))
