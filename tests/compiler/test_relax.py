"""Each stage is Relax that TVM can work on, and each step a pass."""

import models
import pytest
import torch
import transformers
import tvm
from checks import SWEEP, assert_same, check, in_sweep
from plain_cases import minilm, resnet18
from torch import nn, randn
from torch.export import Dim
from tvm import relax

import tvmcast
from tvmcast import TvmcastError
from tvmcast.compiler.pipeline import STAGES
from tvmcast.passes.ir import graph_json, relax_io

STOCK = ["Normalize", "DeadCodeElimination", "EliminateCommonSubexpr"]


def under_stock_tvm(compiled):
    module, weights = compiled.to_tvm()
    assert "tvmcast" not in "".join(
        f.script() for f in module.functions.values() if isinstance(f, relax.Function)
    )
    main = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    return lambda *args: [
        torch.from_dlpack(x) for x in main(*(tvm.runtime.tensor(x.numpy()) for x in args), *weights)
    ]


def small_network(_):
    config = transformers.ResNetConfig(
        layer_type="basic", embedding_size=4, depths=[1], hidden_sizes=[4]
    )
    return transformers.ResNetModel(config).eval(), (randn(1, 3, 16, 16),)


@pytest.mark.parametrize("make", [small_network, in_sweep(minilm), in_sweep(resnet18)])
@torch.no_grad()
def test_stock_tvm_takes_every_stage_and_runs_the_model(make, download):
    model, args = make(download)
    compiled = tvmcast.compile(model, tuple(args))
    for stage in STAGES:
        for name in STOCK:
            module = getattr(relax.transform, name)()(compiled.module(stage))
            relax.analysis.well_formed(module)
            assert relax_io.read(module)["main"].results
    assert models.relative_error(under_stock_tvm(compiled)(*args), model(*args).to_tuple()) < 1e-5


def varied(x, flags):
    values, order = (x[1:] * flags.sum()).half().sort(0)
    return values, order, flags & (x[0] > 0), x.reshape(-1, 2)[::2] @ x[:2, :2]


@pytest.mark.parametrize("rows", [Dim("n", min=3), 2 * Dim("half", min=2)])
def test_stock_tvm_runs_dynamic_sizes_and_several_results(rows):
    flags = torch.tensor([True, False, True, True])
    compiled = tvmcast.compile(varied, (randn(6, 4), flags), dynamic_shapes=({0: rows}, None))
    x = randn(38, 4)
    assert_same(under_stock_tvm(compiled)(x, flags), list(varied(x, flags)))
    for stage in STAGES:
        written = compiled._stages["main"].functions(stage)
        read = relax_io.read(relax.transform.Normalize()(compiled.module(stage)))
        assert {k: graph_json.to_json(g)["nodes"] for k, g in read.items()} == {
            k: graph_json.to_json(g)["nodes"] for k, g in written.items()
        }


def test_stock_tvm_keeps_nan():
    def model(x):
        return x.amax(0), x * 0, x - x, x.isnan(), x.sort(1).values, x.double().sort(0).values

    x = torch.tensor([[1, torch.nan, torch.inf], [2, 3, 4]])
    assert_same(under_stock_tvm(tvmcast.compile(model, (x,)))(x), list(model(x)))


def test_stock_tvm_refuses_sizes_for_which_main_is_not_the_model():
    def branching(x):
        return x * 2 if x.shape[0] > 4 else x

    main = under_stock_tvm(tvmcast.compile(branching, (randn(6),), dynamic_shapes=({0: Dim.AUTO},)))
    assert_same(main(x := randn(9)), [x * 2])
    with pytest.raises(AssertionError, match=r"x.shape\[0\] >"):
        main(randn(3))


@pytest.mark.parametrize("precision", ["float16", in_sweep("bfloat16")])
@torch.no_grad()
def test_stock_tvm_runs_low_precision(precision):
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), randn(2, 19, 32)
    model = model if SWEEP else nn.Sequential(model.linear1, model.linear2, model.norm2).eval()
    policy = tvmcast.Policy.default("cuda", precision)
    compiled = tvmcast.compile(model, (x,), precision=policy)
    assert models.relative_error(under_stock_tvm(compiled)(x), [compiled(x)]) < 1e-3


@tvm.instrument.pass_instrument
class Recorder:
    def __init__(self, names):
        self.names = names

    def run_after_pass(self, module, info):
        self.names.append(info.name)


def test_instruments_see_every_step_even_of_a_cached_build():
    names, x = [], randn(3)
    check(torch.sin, x)
    with tvm.transform.PassContext(instruments=[Recorder(names)]):
        check(torch.sin, x)
    steps = """autocast simplify fuse_attention choose_layouts fold_channel_scales quantize pack
        move_weight_work_out prepare_in_strips fuse_kernels"""
    assert [name for name in names if name.startswith("tvmcast.")] == [
        f"tvmcast.{s}" for s in steps.split()
    ]


def replacing(op, replacement):
    @relax.expr_functor.mutator
    class Replace(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return replacement(*call.args) if call.op.name == f"relax.tvmcast.{op}" else call

    @relax.transform.function_pass(opt_level=0, name="Replace")
    def run(function, module, context):
        return Replace(module).visit_expr(function)

    return run


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (lambda x: tvm.ir.Call("relax.tvmcast.sigmoid", [x]), torch.sigmoid),
        (
            lambda x: relax.op.multiply(relax.op.nn.relu(x), relax.const(3.0, "float32")),
            lambda x: x.relu() * 3,
        ),
    ],
    ids=["our op", "stock ops"],
)
@torch.no_grad()
def test_a_users_pass_changes_the_model(replacement, expected):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).eval(), randn(3, 4)
    stock = tvm.transform.Sequential([getattr(relax.transform, name)() for name in STOCK])
    check(model, x, passes=[stock])
    compiled = tvmcast.compile(model, (x,), passes=[replacing("tanh", replacement), stock])
    assert_same(compiled(x), model[2](expected(model[0](x))))
    assert "Replace" in repr(compiled.passes())


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([print], "expected tvm.transform.Pass objects"),
        ([replacing("tanh", relax.op.cumsum)], "added the op relax.cumsum"),
        (
            [replacing("tanh", lambda x: relax.op.astype(x, "float64"))],
            "Replace changed what main takes or returns",
        ),
    ],
)
def test_a_pass_that_cannot_be_built_is_named(passes, message):
    with pytest.raises(TvmcastError, match=message):
        tvmcast.compile(torch.tanh, (randn(3),), passes=passes)


def test_ctrl_c_inside_a_pass_stays_an_interrupt():
    @tvm.transform.module_pass(opt_level=0)
    def interrupted(module, context):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tvmcast.compile(torch.tanh, (randn(3),), passes=[interrupted])
