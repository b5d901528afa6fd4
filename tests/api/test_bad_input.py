"""Bad input gets a quick, clear error, and odd input just works."""

import inspect
import platform

import pytest
import torch
from checks import assert_same, run_script
from torch import nn, randn, tensor

import tvmcast
from tvmcast import TvmcastError


@pytest.fixture(scope="module")
def scaled():
    return tvmcast.compile(lambda left, scale: left * scale, (randn(4, 6), 2.0))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((randn(4, 5), 2.0), r"'left': expected shape \(4, 6\), got \(4, 5\)"),
        ((randn(24), 2.0), r"'left': expected shape \(4, 6\), got \(24,\)"),
        ((randn(4, 6).double(), 2.0), "'left': expected dtype torch.float32, got torch.float64"),
        ((torch.empty(4, 6, device="meta"), 2.0), "'left': expected device cpu, got meta"),
        ((randn(4, 6).to_sparse(), 2.0), "'left': expected a dense tensor"),
        (([1.0], 2.0), "'left': expected a tensor, got list"),
        ((randn(4, 6),), r"expected 2 \(left, scale\), got 1"),
        ((randn(4, 6), 2.0, 1), "got 3"),
        ((randn(4, 6), 3.0), "'scale': expected 2.0, which was compiled in, got 3.0"),
        ((randn(4, 6), 2), "'scale': expected 2.0"),
    ],
)
def test_wrong_arguments_are_named(scaled, args, message):
    with pytest.raises(TvmcastError, match=message):
        scaled(*args)


@pytest.mark.parametrize(
    "x",
    [
        randn(8, 12)[::2, 3:9],
        randn(6, 4).t(),
        randn(6).expand(4, 6),
        randn(25)[1:].view(4, 6),
        torch.frombuffer(bytearray(range(1, 98)), dtype=torch.float32, offset=1).view(4, 6),
        randn(4, 6, dtype=torch.complex64).conj().imag,
        randn(4, 6, requires_grad=True),
    ],
    ids=["sliced", "transposed", "expanded", "offset", "odd address", "negated", "with grad"],
)
def test_any_layout_works(scaled, x):
    result = scaled(x, 2.0)
    assert_same(result, x * 2)
    assert not result.requires_grad


@pytest.mark.parametrize("bad", [10, -1, 2**40, -(2**63)])
def test_an_index_out_of_range_raises_and_the_model_survives(bad):
    model, ids = nn.Sequential(nn.Embedding(10, 4)).eval(), tensor([[1, 9]])
    compiled = tvmcast.compile(model, (ids,))
    with pytest.raises(IndexError, match="size 10 in embedding in module '0'"):
        compiled(tensor([[1, bad]]))
    assert_same(compiled(ids), model(ids))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.scatter(0, i, 1.0),
        lambda x, i: x.index_put((i,), x[:1]),
        lambda x, i: nn.functional.cross_entropy(x[None], i),
    ],
)
def test_every_kind_of_index_is_checked(op):
    compiled = tvmcast.compile(op, (randn(3), tensor([0])))
    with pytest.raises(IndexError):
        compiled(randn(3), tensor([3]))


def test_unknown_settings_list_the_valid_ones():
    with pytest.raises(TvmcastError, match="llvm, llvm:x86-64-v2"):
        tvmcast.compile(torch.relu, (randn(2),), target="lvm")
    with pytest.raises(TvmcastError, match="float32, float16, bfloat16"):
        tvmcast.compile(torch.relu, (randn(2),), precision="int2")
    with pytest.raises(TvmcastError, match=r"tuple of example arguments such as \(x,\)"):
        tvmcast.compile(torch.relu, randn(2))


def test_results_never_change_afterwards():
    x = randn(5)
    compiled = tvmcast.compile(lambda x: (x, x + 1, x + 1, torch.ones(2)), (x,))
    first = compiled(x)
    compiled(randn(5))[3].zero_()
    assert_same(first, (x, x + 1, x + 1, torch.ones(2)))
    assert_same(compiled(x), first)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_division_at_the_edges(dtype):
    least = tensor([torch.iinfo(dtype).min, 7], dtype=dtype)
    compiled = tvmcast.compile(lambda a, b: (a // b, a % b), (least, least))
    with pytest.raises(RuntimeError, match="division by zero"):
        compiled(least, tensor([1, 0], dtype=dtype))
    assert_same(compiled(least, tensor([-1, -1], dtype=dtype)), (-least, least * 0))


def test_a_failed_allocation_raises():
    x, sizes = randn(4), ({0: torch.export.Dim("n")},)
    for model in (lambda x: x[:, None] * x, lambda x: (x[:, None] * x).cumsum(0).sum()):
        compiled = tvmcast.compile(model, (x,), dynamic_shapes=sizes)
        with pytest.raises(MemoryError, match="cannot allocate"):
            compiled(torch.empty(1 << 24))
        assert_same(compiled(x), model(x))


def test_a_repeated_call_that_runs_out_of_memory_says_so(monkeypatch):
    compiled, empty, growth = tvmcast.compile(torch.neg, (x := randn(4),)), torch.empty, []
    monkeypatch.setattr(torch, "empty", lambda shape, **rest: empty([*growth, *shape], **rest))
    compiled(x)
    growth.append(1 << 56)
    with pytest.raises(MemoryError, match="cannot allocate 16 bytes"):
        compiled(x)
    growth.clear()
    assert_same(compiled(x), -x)


def test_indexing_past_2_to_the_31():
    x = torch.zeros(2**31 + 64, dtype=torch.int8)
    x[-3] = 5
    at = tensor([2**31 + 61, 0])
    compiled = tvmcast.compile(lambda x, at: (x[at], x[-8:] + 1, (x + 1)[None].amax(1)), (x, at))
    assert_same(compiled(x, at), (x[at], x[-8:] + 1, tensor([6], dtype=torch.int8)))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x + 1 if torch.equal(x, x.abs()) else x,
        lambda x: x[x > 0],
        lambda x: x[: int(x[0])],
    ],
)
def test_data_dependence_points_to_torch_compile(model):
    with pytest.raises(TvmcastError, match=r"torch\.compile"):
        tvmcast.compile(model, (randn(3),))


def test_training_mode_warns():
    with pytest.warns(UserWarning, match="training mode"):
        compiled = tvmcast.compile(nn.Linear(2, 2), (randn(2),))
    assert not compiled(randn(2)).requires_grad


class Spectral(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x) + torch.linalg.slogdet(x)[1]


def test_unsupported_ops_are_listed_together():
    with pytest.raises(tvmcast.UnsupportedOpError) as raised:
        tvmcast.compile(nn.Sequential(nn.ReLU(), Spectral()).eval(), (randn(3, 3),))
    line = inspect.getsourcelines(Spectral.forward)[1] + 1
    assert "eigvalsh" in str(raised.value) and "slogdet" in str(raised.value)
    assert str(raised.value).count(f"in module '1' at {__file__}:{line}") == 2


def test_a_target_that_cannot_run_here_says_so():
    other = "llvm:aarch64" if platform.machine() == "x86_64" else "llvm:x86-64-v3"
    compiled = tvmcast.compile(torch.relu, (randn(2),), target=other)
    with pytest.raises(TvmcastError, match="and this machine is"):
        compiled(randn(2))


def test_a_long_compile_shows_progress_and_ctrl_c_stops_it():
    script = """
        import io, os, signal, sys, torch, tvmcast

        class Terminal(io.StringIO):
            def isatty(self):
                return True

            def write(self, text):
                if "building kernels" in text and "building kernels" not in self.getvalue():
                    os.kill(os.getpid(), signal.SIGINT)
                return super().write(text)

        # A job in the background inherits an order to ignore it.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        layers = [torch.nn.Linear(size, size + 1) for size in range(20, 140)]
        sys.stderr = Terminal()
        try:
            tvmcast.compile(torch.nn.Sequential(*layers).eval(), (torch.ones(9, 20),))
        except KeyboardInterrupt:
            print(tvmcast.compile(torch.neg, (torch.ones(1),))(torch.ones(1)).item())
    """
    assert run_script(script) == "-1.0"
