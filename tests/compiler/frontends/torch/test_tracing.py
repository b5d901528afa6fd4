"""Tracing leaves the caller's model, arguments, threads and terminal as they were."""

import contextlib
import copy
import os
import signal
import sys
import threading
import types

import pytest
import torch
from checks import assert_same, run_script
from torch import nn, randn
from torch.nn import functional as F

import tvmcast

pytestmark = pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")
ENTRANCES = {
    "compile": lambda model, *args: tvmcast.compile(model, args),
    "optimize": lambda model, *args: tvmcast.optimize(model)(*args),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Pausing(nn.Linear):
    """Waits in its first call, if that is not on the main thread."""

    inside, leave = threading.Event(), threading.Event()

    def __init__(self):
        super().__init__(8, 8)
        self.eval().gain, self.config = 1.0, {"shift": 0.0}

    def forward(self, x):
        y = super().forward(x) * self.gain + self.config["shift"]
        if threading.current_thread() is not threading.main_thread():
            self.inside.set()
            self.leave.wait(60)
        return y


@contextlib.contextmanager
def while_tracing(entrance, model):
    Pausing.inside.clear(), Pausing.leave.clear()
    trace = torch.no_grad()(ENTRANCES[entrance])
    thread = threading.Thread(target=trace, args=(model, randn(3, 8)))
    thread.start()
    assert Pausing.inside.wait(60)
    try:
        yield
    finally:
        Pausing.leave.set()
        thread.join()


CHANGES = {
    "load": lambda model, new: model.load_state_dict(new.state_dict()),
    "assign": lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
    "attribute": lambda model, _: setattr(model, "gain", 2.0),
    "nested": lambda model, _: model.config.update(shift=1.0),
    "dtype": lambda model, _: model.double(),
    "hook": lambda model, _: model.register_forward_hook(lambda _, args, y: -y),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("change", CHANGES)
def test_another_threads_change_is_kept(entrance, change):
    model, new, x = Pausing(), Pausing(), randn(3, 8)
    eager, config = copy.deepcopy(model), model.config
    CHANGES[change](eager, new)
    with contextlib.ExitStack() as stack:
        if change == "dtype":
            # The call that is under way then has an argument of the wrong dtype, as in eager.
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(threading, "excepthook", bool)
        with while_tracing(entrance, model):
            with torch.enable_grad():
                assert type(model(x)) is torch.Tensor and type(model.weight) is nn.Parameter
            CHANGES[change](model, new)
    x = x.to(eager.weight.dtype)
    assert_same(model(x), eager(x))
    assert model.config is config


def test_a_warm_model_answers_while_another_is_traced():
    warm, x = tvmcast.optimize(nn.Linear(8, 8).eval()), randn(3, 8)
    expected = warm(x)
    with while_tracing("optimize", Pausing()):
        before = tvmcast.metrics().executions
        assert_same(warm(x), expected)
        assert tvmcast.metrics().executions == before + 1 and not Pausing.leave.is_set()


def test_a_fork_waits_for_the_trace():
    with while_tracing("optimize", Pausing()):
        threading.Timer(0.3, Pausing.leave.set).start()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(100)
            try:
                model, x = tvmcast.optimize(nn.Linear(8, 8).eval()), randn(3, 8)
                os._exit(not torch.allclose(model(x), F.linear(x, *model.parameters()), atol=1e-5))
            finally:
                os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize(
    "function", ["swap_tensor", "create_proxy", "_restore_all_module_attributes", "restore"]
)
def test_an_interrupt_leaves_the_model_whole(entrance, function):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), randn(3, 8)
    expected, tensors = model(x), list(model.state_dict(keep_vars=True).values())

    def interrupt(frame, *_):
        if frame.f_code.co_name == function:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(interrupt)
        ENTRANCES[entrance](model, x)
    assert all(a is b for a, b in zip(model.state_dict(keep_vars=True).values(), tensors))
    assert_same(model(x), expected)


class Counter:
    def __init__(self):
        self.step, self.seen = 0, set()


class Stepping(nn.Module):
    def forward(self, x, state):
        state.step += 1
        state.seen.add(len(state.seen))
        return x * state.step


@pytest.mark.parametrize("make", [Counter, lambda: types.SimpleNamespace(step=0, seen=set())])
def test_an_argument_is_changed_by_calls_and_not_by_traces(make):
    x, state = randn(3), make()
    with pytest.raises(tvmcast.TvmcastError, match="state"):
        tvmcast.compile(Stepping().eval(), (x, state))
    model = tvmcast.optimize(Stepping().eval())
    assert_same([model(x, state) for _ in range(3)], [x, x * 2, x * 3])
    assert (state.step, state.seen) == (3, {0, 1, 2})


def test_an_object_that_was_changed_does_not_stand_for_an_equal_one():
    class Scaling(nn.Module):
        def forward(self, x, state):
            return x.view(len(x), -1)[:, len(x) // 2] + state.step

    model, first, x = tvmcast.optimize(Scaling().eval()), Counter(), randn(2, 2, 2, 9)
    model(x, first)
    first.step = 5
    assert_same(model(x[..., :4].clone(), Counter()), x[:, 0, 0, 1])


def test_a_global_hook_is_compiled_in_for_the_models_modules_alone():
    model, x = nn.Sequential(nn.Linear(8, 8)).eval(), randn(3, 8)
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: y + 1):
        assert_same(tvmcast.compile(model, (x,))(x), model(x))


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_a_quantised_tensor_is_named():
    model, x = nn.Linear(8, 8).eval(), randn(3, 8)
    model.register_buffer("codes", torch.quantize_per_tensor(x, 0.1, 0, torch.qint8))
    with pytest.raises(tvmcast.UnsupportedOpError, match="'codes' is a quantised tensor") as raised:
        tvmcast.compile(model, (x,))
    assert len(str(raised.value)) < 200


def test_failures_print_nothing():
    printed = run_script("""
        import os; os.dup2(1, 2)
        import contextlib, torch, tvmcast
        x, layer = torch.ones(3, 4), torch.nn.Linear(5, 4).eval()
        for fail in (
            lambda: tvmcast.compile(lambda x: x if x.sum() > 0 else -x, (x,)),
            lambda: tvmcast.compile(layer, (x,)),
            lambda: layer.to(tvmcast.device())(x.to("tvm")),
            lambda: x.to("tvm") + x.T.to("tvm"),
        ):
            try:
                fail()
            except RuntimeError:
                print("failed")
    """)
    assert printed.split() == ["failed"] * 4
