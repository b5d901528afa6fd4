"""`torch.autocast("tvm")`, and one policy through all three entrances."""

import threading

import pytest
import torch
from autocast_cases import HALVES, OPS, cuda_autocast_dtype
from checks import on_host
from torch import nn, randn
from torch.nn import functional as F

import tvmcast


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", OPS)
def test_each_dtype_is_cuda_autocasts(device, op, dtype):
    def model(x):
        return OPS[op](x @ x, x)

    with torch.autocast("tvm", dtype):
        ours = model(torch.empty(4, 4, device=device)).dtype
    assert ours == cuda_autocast_dtype(model, dtype, torch.empty(4, 4))


def test_every_op_on_cudas_lists_has_a_kernel(device):
    listed = torch._C._dispatch_get_registrations_for_dispatch_key
    missing = set(listed("AutocastCUDA")) - set(listed("AutocastPrivateUse1"))
    assert {name for name in missing if "cudnn" not in name and "miopen" not in name} == {
        "aten::binary_cross_entropy"
    }


def test_nesting_decorators_and_threads(device):
    x, seen = torch.empty(2, 2, device=device), []
    product = torch.autocast("tvm", torch.float16)(lambda: (x @ x).dtype)
    with torch.autocast("tvm", torch.bfloat16):
        assert (
            torch.is_autocast_enabled("tvm") and torch.get_autocast_dtype("tvm") is torch.bfloat16
        )
        with torch.autocast("tvm", enabled=False):
            seen.append((x @ x).dtype)
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        seen += [product(), (x @ x).dtype, (x.cpu() @ x.cpu()).dtype]
    assert seen == [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(("cast", "expected"), [(None, torch.bfloat16), (torch.float32,) * 2])
def test_custom_functions(device, cast, expected):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="tvm", cast_inputs=cast)
        def forward(context, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="tvm")
        def backward(context, gradient):
            seen.append((gradient @ gradient).dtype)
            return gradient

    with torch.autocast("tvm", torch.bfloat16):
        y = Square.apply(torch.ones(2, 2, device=device, requires_grad=True))
    y.sum().backward()
    assert [y.dtype, *seen] == [expected] * 2


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.conv = nn.Linear(16, 16), nn.LayerNorm(16), nn.Conv1d(8, 8, 1)

    def forward(self, x):
        low = self.linear(x)
        attended = F.scaled_dot_product_attention(*[x[None]] * 3)
        return (
            *(low, low.relu(), low + x, self.norm(low), low.softmax(-1), low.sum(-1), low.mean(-1)),
            *(self.conv(x), attended, F.cosine_similarity(low, low.flip(0)), F.rms_norm(low, [16])),
            *(x @ x.mT, low.exp(), torch.cat([low, x]), F.gelu(low)),
        )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_three_entrances_make_the_same_decisions(device, dtype):
    model, x = Stages().eval(), randn(4, 8, 16)
    policy = tvmcast.Policy.default("cuda", dtype)
    with torch.no_grad():
        ahead = tvmcast.compile(model, (x,), precision=policy)(x)
        traced = torch.compile(model, backend="tvmcast", options={"precision": policy})(x)
        with torch.autocast("tvm", dtype):
            lazy = on_host(model.to(device)(x.to(device)))
    for results in (ahead, traced):
        is_rounded = [torch.equal(y, y.to(dtype).float()) for y in results]
        assert is_rounded == [y.dtype is dtype for y in lazy]
        for ours, theirs in zip(results, lazy):
            torch.testing.assert_close(ours, theirs.float(), rtol=2e-2, atol=2e-2)
