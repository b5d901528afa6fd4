"""Branches and loops on values, against eager."""

import dataclasses
import itertools
import os
import random
import signal
import threading

import pytest
import torch
import tvm
from checks import SWEEP, assert_same, needs_emulator
from torch import cond, nn, randn, while_loop
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import tvmcast
from tvmcast.runtime.errors import UnsupportedOpError

WITH_DYNAMO = torch._higher_order_ops.utils._hop_compile_and_call
BATCH = ({0: torch.export.Dim("batch")}, None)


@pytest.fixture(autouse=True)
def plain_python(monkeypatch, no_grad):
    """Eager would compile each body with Dynamo first, which takes seconds and changes nothing."""
    direct = lambda function, args, kwargs=None: function(*args, **(kwargs or {}))  # noqa: E731
    monkeypatch.setattr("torch._higher_order_ops.utils._hop_compile_and_call", direct)


class Refiner(nn.Module):
    """Takes one of two layers by the input's sign, and then repeats a third."""

    def __init__(self, width=8):
        super().__init__()
        self.up, self.down, self.step = (nn.Linear(width, width) for _ in range(3))
        self.eval().requires_grad_(False)

    def forward(self, x, rounds):
        y = cond(x.sum() > 0, lambda x: self.up(x).relu(), lambda x: self.down(x) - x, (x,))
        start = torch.zeros((), dtype=torch.int64)
        return while_loop(
            lambda i, _: i < rounds,
            lambda i, h: (i + 1, torch.tanh(self.step(h)) + y),
            (start, y + 0),
        )


def calls(width=8, batches=(3, 1, 5)):
    """Each branch, and loops of no round, one and several."""
    for batch, sign, rounds in zip(itertools.cycle(batches), (1, -1, -1, 1), (3, 0, 1, 4)):
        yield sign * randn(batch, width).abs(), torch.tensor(rounds)


def assert_follows(compiled, model, inputs, slack=1):
    for args in inputs:
        assert_same(compiled(*args), model(*args), slack)


@pytest.fixture(scope="module")
def refiner():
    model = Refiner()
    return model, tvmcast.compile(model, next(calls()), dynamic_shapes=BATCH)


def test_a_branch_and_a_loop_match_eager_from_an_artifact(refiner, tmp_path):
    model, compiled = refiner
    compiled.save(tmp_path / "model.tvmcast")
    for each in (compiled, tvmcast.load(tmp_path / "model.tvmcast")):
        assert_follows(each, model, calls(batches=(3, 1, 0, 5)))


@needs_emulator
@pytest.mark.parametrize("name", ["cuda:sm_80", "rocm:gfx942"])
def test_they_match_eager_from_an_artifact_on_the_gpu_emulator(name, schedule_for, tmp_path):
    model, target = Refiner(), schedule_for(name)
    compiled = tvmcast.compile(model, next(calls()), dynamic_shapes=BATCH, target=target)
    compiled.save(tmp_path / "model.tvmcast")
    assert_follows(tvmcast.load(tmp_path / "model.tvmcast"), model, calls())
    x = randn(3, 8)
    few, more = (len(compiled.profile(x, torch.tensor(n)).kernels) for n in (0, 2))
    assert few < more


def test_weights_inside_are_prepared_once_and_keep_their_origins(refiner):
    _, compiled = refiner
    report = compiled.explain()
    assert {op.origin.module for op in report.ops if op.origin.op == "linear"} == {
        "up",
        "down",
        "step",
    }
    main = compiled._stages["main"].functions("optimized")["main"]
    assert [x.args[1].op for x in main.nodes() if x.op == "gemm"] == ["weight"] * 3


def test_a_profile_has_the_calls_that_were_made(refiner):
    profile = refiner[1].profile(randn(2, 8).abs(), torch.tensor(3))
    layers = [kernel.origin.module for kernel in profile.kernels if kernel.flops]
    assert layers == ["up", "step", "step", "step"]


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8", "int4"])
def test_a_policy_and_its_overrides_reach_inside(precision):
    model, policy = Refiner(64), tvmcast.Policy.default("llvm", precision).override(fp32=["down"])
    compiled = tvmcast.compile(model, next(calls(64)), precision=policy)
    for x, rounds in calls(64, [3]):
        actual, expected = compiled(x, rounds)[1], model(x, rounds)[1]
        error = (actual - expected).norm() / expected.norm()
        is_exact = x.sum() < 0 and rounds == 0
        assert error < 1e-5 if is_exact else 1e-5 < error < (0.2 if precision == "int4" else 0.02)


def test_a_layer_that_rounds_what_enters_a_body_does_not_round_it_for_the_others():
    class Both(Refiner):
        def forward(self, x):
            return cond(x.sum() > 0, lambda: (self.up(x), self.down(x)), lambda: (-x, x + 1))

    model, x = Both(), randn(3, 8).abs()
    policy = tvmcast.Policy.default("cuda", "float16").override(fp32=["down"])
    rounded, exact = tvmcast.compile(model, (x,), precision=policy)(x)
    assert torch.equal(rounded, rounded.half().float())
    assert_same(exact, model.down(x))


def nested(x, table):
    def row(total, values):
        halved = lambda v: while_loop(lambda v: v.abs().max() > 0.5, lambda v: (v / 2,), (v,))[0]  # noqa: E731
        values = cond(values[0] > 0, halved, lambda v: v - total, (values,))
        return total + values, {"seen": total * 2, "first": values[0].clone()}

    total, stacked = scan(row, torch.zeros(4), x, reverse=True)
    other = scan(lambda a, b: (a + b, a * b), torch.zeros(4), x)
    return total, stacked, other, map_rows(lambda r: r @ table + total, x)


def nested_by_hand(x, table):
    total, seen, first = torch.zeros(4), [], []
    for values in x.flip(0):
        if values[0] <= 0:
            values = values - total
        else:
            while values.abs().max() > 0.5:
                values = values / 2
        seen, first, total = [total * 2, *seen], [values[0], *first], total + values
    stacked = {"seen": torch.stack(seen), "first": torch.stack(first)}
    return total, stacked, (x.sum(0), (x.cumsum(0) - x) * x), x @ table + total


def test_scans_maps_loops_and_branches_nest_and_survive_a_users_pass():
    table, passes = randn(4, 4), [tvm.relax.transform.CanonicalizeBindings()]
    compiled = tvmcast.compile(nested, (randn(3, 4), table), dynamic_shapes=BATCH, passes=passes)
    assert_follows(compiled, nested_by_hand, ((randn(n, 4) * 2, table) for n in (1, 2, 9)))
    assert "if " in compiled.source("fused") and "def loop0" in compiled.source("relax")
    plan = compiled._instance.program.functions["main"].plan
    assert sum("scatter" in name for name, _ in plan.calls) == 4
    stacks = [
        n for n in compiled._stages["main"].functions("fused")["main"].nodes() if n.op == "while"
    ]
    updates = [x for loop in stacks for x in loop.args if x.op == "call"]
    assert sum("scatter" in x.attrs["kernel"] for x in updates) == 4, "a stack is copied each round"


def test_variables_that_trade_places_and_numbers_that_are_carried():
    def fibonacci(a, b, xs):
        body = lambda i, a, b, kept: (i + 1, b, a + b * xs[i], kept)  # noqa: E731
        count, a, b, kept = while_loop(lambda i, a, *_: a.sum() < 20, body, (0, a, b, xs))
        return a * count, b, kept

    args = torch.ones(2), torch.ones(2), torch.linspace(1, 2, 8)
    compiled = tvmcast.compile(fibonacci, args)
    assert_follows(compiled, fibonacci, [args, (args[0] * 50, *args[1:])])
    with pytest.raises(IndexError, match="out of range"):
        compiled(args[0], args[1], -torch.ones(8))


def test_a_check_runs_only_in_the_branch_that_is_taken():
    def look_up(table, ids, wanted):
        def found():
            torch._assert_async(table.min() >= 0, "the table is negative")
            return table[ids]

        return cond(wanted, found, lambda: torch.zeros(2))

    table, good, bad = torch.arange(3.0), torch.tensor([2, 0]), torch.tensor([0, 7])
    yes, no = torch.tensor(True), torch.tensor(False)
    compiled = tvmcast.compile(look_up, (table, good, yes))
    assert_follows(compiled, look_up, [(table, good, yes), (-table, bad, no)])
    with pytest.raises(IndexError, match="out of range"):
        compiled(table, bad, yes)
    with pytest.raises(RuntimeError, match="the table is negative"):
        compiled(-table, good, yes)


def test_a_condition_on_sizes_and_a_test_of_them_inside_a_body():
    def by_size(x, _):
        return cond(x.shape[0] > 3, lambda: x + 1, lambda: x * (5 if x.shape[0] == 1 else 2))

    compiled = tvmcast.compile(by_size, (randn(2, 2), 0), dynamic_shapes=BATCH)
    assert_follows(compiled, by_size, ((randn(n, 2), 0) for n in (1, 2, 4)))


def test_each_round_draws_other_numbers():
    def noise(x):
        return map_rows(lambda rows: map_rows(lambda row: row + torch.rand(2), rows), x)

    compiled = tvmcast.compile(noise, (torch.zeros(3, 3, 2),))
    assert torch.cat([compiled(torch.zeros(3, 3, 2)) for _ in range(2)]).unique().numel() == 36


def spin(x):
    return while_loop(lambda x: x.sum() != 0, lambda x: (x * 1,), (x,))


def test_ctrl_c_ends_an_endless_loop(request):
    compiled = tvmcast.compile(spin, (torch.zeros(2),))
    # A process that a shell starts in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        compiled(torch.ones(2))
    assert_follows(compiled, spin, [(torch.zeros(2),)])


def writes_outside(x):
    total = x.clone()
    x = x.clone().add_(1).clone().add_(1)  # So that the write below is a repeated call.
    return while_loop(lambda y: y.sum() < 9, lambda y: (y + total.add_(1),), (x,))


def leaks(x):
    seen = []
    cond(x.sum() > 0, lambda: seen.append(x + 1) or x * 2, lambda: x * 3)
    return seen[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x.sum() > 0, lambda: x[:1] * 2, lambda: x * 2), "same dtypes and shapes"),
        (lambda x: while_loop(lambda x: x.sum() < 9, lambda x: (x.repeat(2),), (x,)), "a round"),
        (writes_outside, "writes to a tensor that it did not make"),
        (leaks, "is used outside it"),
    ],
)
def test_what_is_no_branch_or_loop_of_fixed_sizes_is_refused(function, message):
    with pytest.raises(UnsupportedOpError, match=message):
        tvmcast.compile(function, (torch.ones(3),))


def test_writes_to_what_a_body_made_and_its_own_autocast_block():
    def edited(x):
        def body(row):
            with torch.autocast("cpu", enabled=False):
                row = row * torch.tensor([1.0, 2.0])
            row[0] += x[0, 0]
            return row

        return map_rows(body, x)

    assert_follows(tvmcast.compile(edited, (randn(3, 2),)), edited, [(randn(3, 2),)])


def test_optimize_sees_what_only_a_body_reads():
    class Scaled(Refiner):
        scale = 2.0

        def forward(self, x):
            return cond(x.sum() > 0, lambda: self.up(x) * self.scale, lambda: self.down(x))

    model, x = Scaled(), randn(2, 8).abs()
    tvmcast.metrics(reset=True)
    fast = tvmcast.optimize(model)
    for fast.scale in (2.0, 3.0):
        assert_same((fast(x), fast(-x)), (model.up(x) * fast.scale, model.down(-x)))
    assert not tvmcast.metrics().fallbacks


def test_an_exported_program_brings_its_bodies_as_subgraphs(monkeypatch):
    model = Refiner()
    with monkeypatch.context() as patches:
        patches.setattr("torch._higher_order_ops.utils._hop_compile_and_call", WITH_DYNAMO)
        program = torch.export.export(model, next(calls()), dynamic_shapes=BATCH)
    assert_follows(tvmcast.compile(program, next(calls())), model, calls())


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() + 1


def test_torch_compile_takes_each_of_them_with_no_fallback():
    model = Refiner()

    def everything(x, rounds):
        y = region(region(model(x, rounds)[1]))
        _, y = while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + i), (0, y))
        total, rows = scan(lambda a, b: (a + b, a * b), torch.zeros(8), y)
        return map_rows(lambda row: row + total, rows)

    fast = torch.compile(everything, backend="tvmcast", options={"strict": True}, fullgraph=True)
    assert_follows(fast, everything, calls(batches=[3]), slack=4)


def test_a_compile_region_is_traced_like_any_function():
    assert_follows(tvmcast.compile(lambda x: region(x), (randn(2),)), region, [(randn(2),)])


def test_they_are_built_again_from_the_stored_graph(refiner, tmp_path, monkeypatch):
    model, compiled = refiner
    compiled.save(tmp_path / "model.tvmcast")
    monkeypatch.setattr("tvmcast.runtime.execution.native.TVM_VERSION", "0.99")
    assert_follows(tvmcast.load(tmp_path / "model.tvmcast"), model, calls())


def test_reports_take_them_and_to_tvm_says_that_it_does_not(refiner):
    model, compiled = refiner
    assert "fuse kernels" in repr(compiled.passes()) and "up" in compiled.explain()._repr_html_()
    with pytest.raises(UnsupportedOpError, match="to_tvm cannot express a branch or a loop"):
        compiled.to_tvm()
    assert repr(tvmcast.numerics(model, next(calls()), precision="bfloat16"))


def test_an_overflow_inside_ends_the_loop_and_names_its_layer():
    class Growing(Refiner):
        def forward(self, x):
            return while_loop(lambda x: x.sum() != 0, lambda x: (self.step(x),), (x,))

    model = Growing()
    model.step.weight.copy_(100 * torch.eye(8))
    policy = dataclasses.replace(tvmcast.Policy.default("cuda", "float16"), checks_overflow=True)
    compiled = tvmcast.compile(model, (torch.zeros(2, 8),), precision=policy)
    with pytest.raises(OverflowError, match="step"):
        compiled(torch.full((2, 8), 2.0))


@needs_emulator
def test_a_failed_check_ends_a_loop_on_the_gpu_emulator(schedule_for):
    def chase(links, rows):
        last = while_loop(lambda at: at != 1, lambda at: (links[at.view(1)].sum(),), (links[0],))
        return scan(lambda total, row: (total + row, total * 2), last[0].float(), rows)

    links, rows = torch.tensor([2, 0, 3, 1]), randn(4)
    compiled = tvmcast.compile(chase, (links, rows), target=schedule_for("cuda:sm_80"))
    assert_follows(compiled, chase, [(links, rows)])
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.tensor([2, 0, 9, 1]), rows)


def test_torch_compile_trains_through_a_branch_with_a_dynamic_batch():
    model = Refiner().requires_grad_(True)

    def loss(x):
        return cond(x.sum() > 0, lambda x: model.up(x).tanh(), lambda x: model.down(x), (x,)).sum()

    fast = torch.compile(loss, backend="tvmcast", options={"strict": True}, dynamic=True)
    for x, layer in ((randn(3, 8).abs(), model.up), (-randn(5, 8).abs(), model.down)):
        with torch.enable_grad():
            expected = (layer(x).tanh() if layer is model.up else layer(x)).sum()
            assert_same(*(torch.autograd.grad(y, layer.weight) for y in (fast(x), expected)))


def random_body(seed, depth, known, count):
    """Its results are views, constants, repeats and operands as often as new values."""
    chance, known = random.Random(seed), list(known)

    def pick():
        return known[-1 - min(int(chance.expovariate(0.4)), len(known) - 1)]

    def add_step(a, b, first, second, n):
        def inner(seed, *given, count=n):
            return random_body(seed, depth + 1, [*known, *given], count)

        def repeated():
            start = torch.zeros((), dtype=torch.int64), *(pick() for _ in range(n))
            rounds = (a[0, 1] > 0.013) * n
            state = while_loop(
                lambda i, *_: i < rounds, lambda i, *x: (i + 1, *inner(first, *x)), start
            )
            return state[1:]

        def scanned():
            rows = torch.stack([a, b, a - b])
            last, stack = scan(lambda x, row: tuple(inner(first, row, x, count=2)), a, rows)
            return [last, stack[0] - stack[1] + 2 * stack[2]]

        plain = [
            lambda: [a * 0.5 + b],
            lambda: [a.flip(1)],
            lambda: [torch.zeros_like(a)],
            lambda: [a.sort(1)[0]],
            lambda: [a.index_copy(1, torch.tensor([n]), b[:, :1] + 1)],
        ]
        branch = lambda: cond(a[0, 0] > 0.013, lambda: inner(first), lambda: inner(second))  # noqa: E731
        known.extend(
            chance.choice(plain * (depth > 0) + [branch, repeated, scanned] * (2 - depth))()
        )

    for _ in range(chance.randint(0 if depth else 3, 3)):
        add_step(pick(), pick(), chance.random(), chance.random(), chance.randint(1, 3))
    return [pick() for _ in range(count)]


@pytest.mark.parametrize("seed", range(40 if SWEEP else 3))
def test_random_nests_of_them_match_eager(seed):
    def function(x, y):
        return random_body(seed, 0, [x, y], 3)

    compiled = tvmcast.compile(function, (randn(3, 4), randn(3, 4)))
    assert_follows(compiled, function, (randn(2, 3, 4) for _ in range(8)), slack=10)


def test_each_of_several_like_layers_keeps_its_own_branches_and_loops():
    class Stack(nn.Module):
        def forward(self, x, rounds):
            for layer in self.layers:
                x = layer(x, rounds)[1]
            return x

    model = Stack().eval()
    model.layers = nn.ModuleList(Refiner() for _ in range(4)).eval()
    compiled = tvmcast.compile(model, next(calls()), dynamic_shapes=BATCH)
    assert_follows(compiled, model, calls(), slack=4)
    assert "layers.3.step" in {op.origin.module for op in compiled.explain().ops}
