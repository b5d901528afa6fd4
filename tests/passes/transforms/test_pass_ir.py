"""Each pass's Relax before and after, as TVM prints it. EXPECTTEST_ACCEPT=1 rewrites the texts."""

import dataclasses
import re

import pytest
import torch
import tvm
from expecttest import assert_expected_inline
from torch import randn
from torch.nn import functional as F

import tvmcast
from tvmcast import Policy, TvmcastError
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.verifier import verify


def listing(module):
    """The signatures and bindings, with short types and without each kernel's hash."""
    lines = (line.strip() for line in module.script().splitlines())
    text = "\n".join(line for line in lines if re.match(r"def |\w+: R\.T", line))
    text = re.sub(r'R.Tensor\(\((.*?),?\), dtype="(\w+)"\)', r"\2[\1]", text)
    text = re.sub(r"R\.(tvmcast\.)?|cls\.|_[0-9a-f]{16}|,? ?ty_args=\(.*,\)(?=\))| ->.*", "", text)
    return re.sub(r"(?m)^results: .* = ", "return ", text).replace("c_lifted_tensor_", "w") + "\n"


def around(name, model, *args, **options):
    texts = []

    @tvm.instrument.pass_instrument
    class Watch:
        def run_before_pass(self, module, info):
            texts.extend([listing(module)] if info.name == f"tvmcast.{name}" else [])

        run_after_pass = run_before_pass

    with tvm.transform.PassContext(instruments=[Watch()]):
        tvmcast.compile(model, args, target="llvm:x86-64-v3", **options)
    return "# becomes\n".join(texts)


def test_autocast_narrows_an_operand_once():
    policy = Policy.default("cuda", "bfloat16")
    text = around("autocast", lambda x: (x @ x).exp(), randn(2, 2), precision=policy)
    assert_expected_inline(
        text,
        """\
def main(x: float32[2, 2])
lv0: float32[2, 2] = matmul(x, x)
lv1: float32[2, 2] = result(lv0, x, x, typing="first")
lv2: float32[2, 2] = exp(lv1)
lv3: float32[2, 2] = result(lv2, lv1, typing="promote")
return (lv3,)
# becomes
def main(x: float32[2, 2])
lv0: bfloat16[2, 2] = cast(x, saturate_below=-1000000000000000019884624838656.0)
lv1: float32[2, 2] = matmul(lv0, lv0)
lv2: bfloat16[2, 2] = cast(lv1, saturate_below=-1000000000000000019884624838656.0)
lv3: float32[2, 2] = exp(lv2)
return (lv3,)
""",
    )


def test_simplify_cancels_views_and_merges_equal_ops():
    text = around("simplify", lambda x: (x.t().t() * 1).sin() + x.sin(), randn(2, 3))
    assert_expected_inline(
        text,
        """\
def main(x: float32[2, 3])
lv0: float32[3, 2] = permute(x, axes=[1, 0])
lv1: float32[2, 3] = permute(lv0, axes=[1, 0])
lv2: float32[] = full(value=1.0)
lv3: float32[2, 3] = mul(lv1, lv2)
lv4: float32[2, 3] = sin(lv3)
lv5: float32[2, 3] = sin(x)
lv6: float32[2, 3] = add(lv4, lv5)
return (lv6,)
# becomes
def main(x: float32[2, 3])
lv0: float32[2, 3] = sin(x)
lv1: float32[2, 3] = add(lv0, lv0)
return (lv1,)
""",
    )


def test_fuse_attention_finds_it_spelled_out():
    text = around("fuse_attention", lambda x: (x @ x.mT / 4).softmax(-1) @ x, randn(1, 2, 32, 16))
    assert_expected_inline(
        text,
        """\
def main(x: float32[1, 2, 32, 16])
lv0: float32[1, 2, 16, 32] = permute(x, axes=[0, 1, 3, 2])
lv1: float32[1, 2, 32, 32] = matmul(x, lv0)
lv2: float32[] = full(value=4.0)
lv3: float32[1, 2, 32, 32] = div(lv1, lv2)
lv4: float32[1, 2, 32, 32] = softmax(lv3, axis=3)
lv5: float32[1, 2, 32, 16] = matmul(lv4, x)
return (lv5,)
# becomes
def main(x: float32[1, 2, 32, 16])
lv0: float32[1, 32, 2, 16] = permute(x, axes=[0, 2, 1, 3])
lv1: float32[1, 32, 2, 16] = attention(lv0, lv0, lv0, causal=False, replaces=[], scale=0.25, zero_rows=False)
lv2: float32[1, 2, 32, 16] = permute(lv1, axes=[0, 2, 1, 3])
return (lv2,)
""",
    )


def test_choose_layouts_keeps_channels_last_between_pools():
    def model(x):
        return F.max_pool2d(F.max_pool2d(x, 2).sin(), 2)

    assert_expected_inline(
        around("choose_layouts", model, randn(1, 3, 8, 8)),
        """\
def main(x: float32[1, 3, 8, 8])
lv0: float32[1, 8, 8, 3] = permute(x, axes=[0, 2, 3, 1])
lv1: float32[1, 4, 4, 3] = pool(lv0, combine="maximum", dilation=[1, 1], kernel=[2, 2], padding=[0, 0], stride=[2, 2])
lv2: float32[1, 3, 4, 4] = permute(lv1, axes=[0, 3, 1, 2])
lv3: float32[1, 3, 4, 4] = sin(lv2)
lv4: float32[1, 4, 4, 3] = permute(lv3, axes=[0, 2, 3, 1])
lv5: float32[1, 2, 2, 3] = pool(lv4, combine="maximum", dilation=[1, 1], kernel=[2, 2], padding=[0, 0], stride=[2, 2])
lv6: float32[1, 3, 2, 2] = permute(lv5, axes=[0, 3, 1, 2])
return (lv6,)
# becomes
def main(x: float32[1, 3, 8, 8])
lv0: float32[1, 8, 8, 3] = permute(x, axes=[0, 2, 3, 1])
lv1: float32[1, 4, 4, 3] = pool(lv0, combine="maximum", dilation=[1, 1], kernel=[2, 2], padding=[0, 0], stride=[2, 2])
lv2: float32[1, 4, 4, 3] = sin(lv1)
lv3: float32[1, 2, 2, 3] = pool(lv2, combine="maximum", dilation=[1, 1], kernel=[2, 2], padding=[0, 0], stride=[2, 2])
lv4: float32[1, 3, 2, 2] = permute(lv3, axes=[0, 3, 1, 2])
return (lv4,)
""",
    )


WEIGHT, SCALE = torch.ones(4, 4, 1), torch.ones(4, 1)


def test_fold_channel_scales_scales_the_weights():
    text = around("fold_channel_scales", lambda x: F.conv1d(x, WEIGHT) * SCALE, randn(1, 4, 5))
    assert_expected_inline(
        text,
        """\
def main(x: float32[1, 4, 5], w0: float32[4, 4, 1], w1: float32[4, 1])
lv0: float32[1, 5, 4] = permute(x, axes=[0, 2, 1])
lv1: float32[1, 4, 4] = permute(w0, axes=[2, 1, 0])
lv2: float32[1, 5, 4] = conv(lv0, lv1, dilation=[1], groups=1, padding=[0], stride=[1])
lv3: float32[1, 1, 4] = reshape(w1)
lv4: float32[1, 5, 4] = mul(lv2, lv3)
lv5: float32[1, 4, 5] = permute(lv4, axes=[0, 2, 1])
return (lv5,)
# becomes
def main(x: float32[1, 4, 5], w0: float32[4, 4, 1], w1: float32[4, 1])
lv0: float32[1, 5, 4] = permute(x, axes=[0, 2, 1])
lv1: float32[1, 4, 4] = permute(w0, axes=[2, 1, 0])
lv2: float32[1, 1, 4] = reshape(w1)
lv3: float32[1, 4, 4] = mul(lv1, lv2)
lv4: float32[1, 5, 4] = conv(lv0, lv3, dilation=[1], groups=1, padding=[0], stride=[1])
lv5: float32[1, 4, 5] = permute(lv4, axes=[0, 2, 1])
return (lv5,)
""",
    )


def test_pack_cuts_the_right_operand_into_panels():
    text = around("pack", torch.mm, randn(12, 4), randn(4, 32))
    assert_expected_inline(
        text,
        """\
def main(args_0_: float32[12, 4], args_1_: float32[4, 32])
lv0: float32[12, 32] = matmul(args_0_, args_1_)
return (lv0,)
# becomes
def main(args_0_: float32[12, 4], args_1_: float32[4, 32])
lv0: float32[1, 12, 4] = reshape(args_0_)
lv1: float32[1, 12, 1, 4] = reshape(lv0)
lv2: float32[1, 4, 32] = reshape(args_1_)
lv3: float32[1, 1, 4, 2, 16] = reshape(lv2)
lv4: float32[1, 2, 1, 4, 16] = permute(lv3, axes=[0, 3, 1, 2, 4])
lv5: float32[1, 2, 4, 16] = reshape(lv4)
lv6: float32[1, 2, 4, 16] = copy(lv5)
lv7: float32[1, 12, 32] = gemm(lv1, lv6, interleaved=False)
lv8: float32[12, 32] = reshape(lv7)
return (lv8,)
""",
    )


def test_move_weight_work_out_makes_prepare():
    text = around("move_weight_work_out", lambda x: x + SCALE.exp(), randn(4, 1))
    assert_expected_inline(
        text,
        """\
def main(x: float32[4, 1], w0: float32[4, 1])
lv0: float32[4, 1] = exp(w0)
lv1: float32[4, 1] = add(x, lv0)
return (lv1,)
# becomes
def prepare(w0: float32[4, 1])
lv0: float32[4, 1] = exp(w0)
return (lv0,)
def main(x: float32[4, 1], prepared0: float32[4, 1])
lv0: float32[4, 1] = add(x, prepared0)
return (lv0,)
""",
    )


def test_fuse_kernels_makes_a_function_of_each_group():
    text = around("fuse_kernels", lambda x: x.sin().cumsum(0).cos().abs(), randn(4))
    assert_expected_inline(
        text,
        """\
def prepare()
results: Tuple
def main(x: float32[4])
lv0: float32[4] = sin(x)
lv1: float32[4] = scan(lv0, axis=0, combine="add")
lv2: float32[4] = cos(lv1)
lv3: float32[4] = abs(lv2)
return (lv3,)
# becomes
def cos_abs(x0: float32[4])
lv0: float32[4] = cos(x0)
lv1: float32[4] = abs(lv0)
def prepare()
results: Tuple
def scan_sin(x0: float32[4])
lv0: float32[4] = sin(x0)
lv1: float32[4] = scan(lv0, axis=0, combine="add")
def main(x: float32[4])
lv0: float32[4] = scan_sin(x)
lv1: float32[4] = cos_abs(lv0)
return (lv1,)
""",
    )


X = Node("input", (), (2, 3), "float32", {"name": "x"})


@pytest.mark.parametrize(
    ("node", "fault"),
    [
        (Node("sine", (X,), X.shape, X.dtype), "no such op"),
        (Node("sin", (X, X), X.shape, X.dtype), "it has 2 operands"),
        (Node("sin", (X,), X.shape, "float16"), "give the dtype float32"),
        (Node("sin", (X,), (3, 2), X.dtype), r"give the shape \(2, 3\)"),
        (Node("reshape", (X,), (7,), X.dtype), "changes the number of elements"),
        (Node("permute", (X,), (3, 2), X.dtype), "lacks the attribute 'axes'"),
        (ops.add(X, ops.cast(X, "int64")), "mix float32 and int64"),
        (ops.add(X, ops.transposed(X)), "does not broadcast"),
        (ops.add(X, dataclasses.replace(X)), "not a parameter"),
        (ops.copy(ops.sort(X, False, 3)[0].args[0]), "read through 'item'"),
    ],
)
def test_the_verifier_names_the_pass_and_the_fault(node, fault):
    with pytest.raises(TvmcastError, match=f"after the pass mine, .*{fault}"):
        verify({"main": Graph((X,), (node,))}, "mine")
