"""Each op's plain form gives eager's answer under TVM's own passes, and comes back into a build."""

import gc

import models
import pytest
import torch
import transformers
import tvm
from checks import SWEEP, assert_same, check, in_sweep, slow
from plain_cases import NAMES, build, minilm, resnet18
from torch import nn, randn
from torch.export import Dim
from torch.utils import _pytree as pytree
from tvm import relax
from tvm.relax.dpl import is_op, wildcard
from tvm.s_tir import dlight
from tvm.s_tir import meta_schedule as ms

import tvmcast
from tvmcast import TvmcastError
from tvmcast.passes.codegen.plain import tensors
from tvmcast.passes.ir import ops, relax_io
from tvmcast.passes.ir.table import OPS

pytestmark = pytest.mark.usefixtures("no_grad")
FUSING = [getattr(relax.transform, x)() for x in ("AnnotateTIROpPattern", "FuseOps", "FuseTIR")]
LEGALIZE = relax.transform.LegalizeOps()


def under_stock_tvm(module, weights):
    main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    return lambda *args: [
        torch.from_dlpack(x) for x in main(*(tvm.runtime.tensor(x.numpy()) for x in args), *weights)
    ]


def through_dlight(module, kind):
    """The device's source."""
    rules = dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction
    # For Metal, the first imports all of TVM's tensor intrinsics, which takes minutes.
    rules = rules[kind == "metal" and not SWEEP :]
    with tvm.target.Target(kind, host="llvm") as target:
        scheduling = dlight.ApplyDefaultSchedule(
            *(rule() for rule in (*rules, dlight.gpu.Fallback))
        )
        module = tvm.transform.Sequential([*FUSING, scheduling])(module)
    return tvm.compile(module, target=target).mod.imports[0].imports[0].inspect_source()


@pytest.mark.parametrize("case", NAMES)
def test_stock_tvm_gives_eagers_answer(case):
    model, *args = build(case)
    module, weights = check(model, *args).to_tvm(scheduled=False)
    assert "tvmcast" not in module.script()
    expected = pytree.tree_leaves(model(*args))
    module = tvm.transform.Sequential(FUSING)(module)
    assert_same(under_stock_tvm(module, weights)(*args)[: len(expected)], expected)


def test_only_the_ops_that_packing_makes_lack_a_plain_form():

    rest = """attention attention_gradients attention_with_totals softmax result check together sort
        pad concat gather tir by_target item if while enter carried call input weight"""
    plain = {*tensors._STAGED, *ops.ELEMENTWISE, *ops.VIEWS, *ops.SOURCES, *rest.split()}
    lacking = {name for name, op in OPS.items() if name not in plain and "plain" not in op.rules}
    packed = "gemm integer_gemm quantize_rows non_finite_terms tiled_product to_tiles from_tiles"
    packed += " round_group round_rows streamed_product attention_parts join_parts side_by_side"
    assert lacking == set(packed.split())


def small_bert(_):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    return model.eval(), (torch.randint(50, (2, 7)),)


@pytest.mark.parametrize("make", [small_bert, in_sweep(minilm), in_sweep(resnet18)])
def test_a_model_runs_on_llvm_and_builds_through_dlight(make, download):
    model, args = make(download)
    fast, expected = tvmcast.compile(model, args), model(*args).to_tuple()
    module, weights = fast.to_tvm(scheduled=False)
    assert models.relative_error(under_stock_tvm(module, weights)(*args)[:2], expected) < 1e-5
    assert "__kernel void" in through_dlight(module, "opencl")
    assert "kernel void" in through_dlight(module, "metal")
    narrow, weights = fast.to_tvm(scheduled=False, int64=False)
    assert "@compute" in through_dlight(narrow, "webgpu")
    given = (x if x.is_floating_point() else x.int() for x in args)
    assert models.relative_error(under_stock_tvm(narrow, weights)(*given)[:2], expected) < 1e-5


def test_the_plain_form_has_the_policys_casts_and_takes_any_size():
    model = nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12), nn.Linear(12, 4)).eval()
    policy, rows = tvmcast.Policy.default("cuda", "float16"), ({0: 2 * Dim("half", min=2)},)
    fast = tvmcast.compile(model, (randn(6, 8),), precision=policy, dynamic_shapes=rows)
    (ours,) = under_stock_tvm(*fast.to_tvm(scheduled=False))(x := randn(38, 8))
    assert torch.equal(ours, ours.half().float()) and not torch.equal(ours, model(x))
    assert models.relative_error([ours], [fast(x)]) < 1e-3


def test_a_bad_index_raises_in_either_form():
    model, bad = nn.Embedding(5, 3).eval(), torch.tensor([1, 5])
    fast = check(model, bad % 5, passes=[LEGALIZE])
    with pytest.raises(IndexError, match="embedding"):
        fast(bad)
    with pytest.raises(AssertionError, match="out of range"):
        under_stock_tvm(*tvmcast.compile(model, (bad % 5,)).to_tvm(scheduled=False))(bad)


def test_weights_that_changed_or_went_are_refused():
    model = nn.Linear(200, 200).eval()
    fast = tvmcast.compile(model, (randn(2, 200),))
    model.weight.data[3, 4] += 1
    for _ in range(2):
        with pytest.raises(TvmcastError, match="changed or are gone"):
            fast.to_tvm(scheduled=False)
        model.weight = None
        gc.collect()


SUM_OF_PRODUCTS = is_op(relax_io.TVM_OPS["mul"].name)(
    is_op(relax_io.TVM_OPS["tanh"].name)(wildcard()), wildcard()
)


class Gated(nn.Linear):
    def forward(self, x):
        return (super().forward(x).tanh() * x).softmax(0).cumsum(1), x.sort(1).indices


@pytest.mark.parametrize(
    "passes",
    [
        [LEGALIZE, *FUSING],
        [LEGALIZE, *FUSING[:2]],
        [relax.transform.FuseOpsByPattern([("acme.gate", SUM_OF_PRODUCTS)], annotate_codegen=True)],
    ],
    ids=["fused TIR", "fused Relax", "patterns"],
)
def test_a_users_pass_brings_kernels_and_fused_functions_back(passes, tmp_path):
    model, rows = Gated(70, 70).eval(), ({0: Dim("rows", min=2)},)
    fast = check(model, randn(5, 70), passes=passes, dynamic_shapes=rows)
    assert ("R.call_tir" in fast.source("autocast")) == (LEGALIZE in passes)
    fast.save(tmp_path / "model")
    # One element further, it is not aligned as TVM's own tensors are.
    x = randn(301 * 70 + 1)[1:].view(301, 70)
    assert_same(tvmcast.load(tmp_path / "model")(x), model(x))


@pytest.mark.parametrize("precision", ["bfloat16", in_sweep("float16")])
def test_legalized_kernels_take_16_bit_tensors(precision):
    model, x = Gated(9, 9).eval(), randn(4, 9)
    options = {"precision": tvmcast.Policy.default("cuda", precision)}
    plain = tvmcast.compile(model, (x,), passes=[LEGALIZE], **options)
    assert_same(plain(x), tvmcast.compile(model, (x,), **options)(x))


@slow
def test_a_kernel_that_metaschedule_tuned_runs_in_a_compiled_model(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.ReLU()).eval(), randn(32, 64)
    module, _ = tvmcast.compile(model, (x,)).to_tvm(scheduled=False)
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2})
    # A worker's imports take longer than the default limit.
    builder = ms.builder.LocalBuilder(max_workers=1, timeout_sec=600)
    found = ms.tune_tir(module["matmul"], target, tmp_path, 4, builder=builder, cost_model="random")
    tuned = ms.tir_integration.compile_tir(found, module["matmul"], target).mod["main"]

    @tvm.transform.module_pass(opt_level=0)
    def use_tuned(module, context):
        module = LEGALIZE(module)
        module["matmul"] = tuned.with_attr("tirx.is_scheduled", True)
        return module

    assert "T.parallel" in tuned.script() or "T.vectorized" in tuned.script()
    assert "SSRSRS" in check(model, x, passes=[use_tuned]).source("autocast")
