"""What the graph passes leave for a call to do."""

import pytest
from checks import check, kernels
from torch import nn, randn
from torch.nn import functional as F

import tvmcast


def test_work_on_weights_is_done_once():
    weight = randn(8, 8)
    compiled = check(lambda x: x + (weight @ weight).softmax(0), randn(8, 8))
    assert [name.split("_")[0] for name in kernels(compiled)] == ["add"]


def test_repeated_and_unused_work_is_dropped():
    def model(x):
        (x @ x).exp()
        return x.cumsum(0) + x.cumsum(0)

    assert [name.split("_")[0] for name in kernels(check(model, randn(8, 8)))] == ["scan", "add"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


def test_a_residual_block_is_one_kernel_with_no_layout_change_between_blocks():
    def names(depth):
        return kernels(
            check(nn.Sequential(*(Residual() for _ in range(depth))), randn(1, 16, 9, 9))
        )

    few, many = names(3), names(6)
    assert len(many) - len(few) == 3
    assert set(many) == set(few), "identical kernels are built once"
    assert not any("mul" in name for name in many), "batch norm's scale is in the weights"


def test_a_value_one_step_from_a_stored_one_is_not_stored():
    def model(x):
        total = x.cumsum(0)
        half = total * 0.5
        return half.sin(), half.cos() + total

    assert len(kernels(check(model, randn(8, 8)))) == 3


def test_spelled_out_attention_is_fused():
    def model(q, k, v, mask):
        return (q @ k.transpose(-1, -2) / 4 + mask).softmax(-1) @ v

    compiled = check(model, *(randn(2, 3, 20, 16) for _ in range(3)), randn(2, 1, 1, 20))
    assert sum(name.startswith("attention") for name in kernels(compiled)) == 1
    assert not any(name.startswith(("gemm", "reduce")) for name in kernels(compiled))


def test_scratch_memory_does_not_grow_with_depth():
    def scratch(depth):
        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(depth)))
        return check(model, randn(10, 32)).explain().scratch_bytes

    assert scratch(12) == scratch(3) == 2 * 10 * 32 * 4


def test_each_stage_and_report_can_be_read():
    x = randn(4, 8)
    compiled = check(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), x)
    marks = {"aten": "aten.linear", "relax": "R.function", "autocast": "matmul", "tir": "prim_func"}
    for stage, mark in {**marks, "asm": "gemm_add_maximum"}.items():
        assert mark in compiled.source(stage)
    with pytest.raises(tvmcast.TvmcastError, match="aten, relax, autocast"):
        compiled.source("relay")
    (timed,) = compiled.profile(x).kernels
    assert (timed.origin.op, timed.origin.module) == ("linear", "0") and timed.seconds > 0
    assert "linear in 0" in repr(compiled.explain()) and "linear in 0" in repr(compiled.profile(x))
