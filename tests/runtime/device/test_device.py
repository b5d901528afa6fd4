"""Tensors on the device behave as on any other."""

import copy
import gc
import io
import logging
import pickle
import threading

import op_samples
import pytest
import torch
from checks import assert_same, on_host, run_script
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn, tensor
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import tvmcast


def written_through_views(x):
    row, column = x[1], x.t()[2]
    row.mul_(2)
    column.add_(10)
    x[::2, 1::2] = -1
    x.diagonal().zero_()
    x.view(-1)[3:9].neg_()
    x[x > 11] = 7
    return x, row, column, x.unfold(1, 2, 1) + 0


def resized(x):
    out = x.new_empty(0)
    torch.add(x, 1, out=out)
    return out, x.clone().resize_(2, 3), x.clone().resize_(30)[:20]


def laid_out(x):
    image = x.view(1, 5, 2, 2).contiguous(memory_format=torch.channels_last)
    return image.stride(), (image + 1).stride(), (x.t() + 1).t().view(-1), image.relu()


SCRIPTS = {
    "writes through views": written_through_views,
    "resizing": resized,
    "strides": laid_out,
    "other dtypes": lambda x: (x.view(torch.int32), (x + 1).view(torch.uint8), x.to(torch.cfloat)),
    "reading": lambda x: (x[1, 2].item(), x.tolist(), bool(x.any()), torch.equal(x, x + 0)),
    "factories": lambda x: (
        torch.arange(2, 9, 3, device=x.device),
        torch.eye(3, device=x.device),
        torch.tensor([[1, 2]], device=x.device),
        torch.linspace(0, 1, 5, device=x.device),
        torch.full_like(x, 2.5),
        x.new_ones(0, 3),
        torch.zeros_like(x, device="cpu"),
    ),
    "numbers": lambda x: (x.long() * 2.5, 2**x, x.new_tensor(0.1) == 0.1, x.byte() + True, 7 // x),
    "host operands": lambda x: (x * tensor(2.0), x[tensor([2, 0])], x[[1, 1]], x[:, None, -1]),
    "old values": lambda x: (x + 0, x.add_(1) + 0, x.clone().add_(x), x.copy_(x.flip(0))),
}


@pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")
@pytest.mark.parametrize("is_pending", [False, True])
@pytest.mark.parametrize("name", SCRIPTS)
def test_script_matches_the_cpu(device, name, is_pending):
    x = torch.arange(1.0, 21).view(4, 5)
    actual = SCRIPTS[name](x.to(device) * 1 if is_pending else x.to(device))
    assert_same(on_host(actual), SCRIPTS[name](x))


@st.composite
def strided_views(draw):
    sizes = draw(st.lists(st.integers(1, 4), max_size=3))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 4, 6, 12, 20])) for _ in sizes]
    return sizes, strides, draw(st.integers(0, 15))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(strided_views(), st.booleans())
def test_any_strided_view_reads_and_writes(view, is_pending):
    def script(x):
        before = x.as_strided(*view) + 0
        x.as_strided(*view).fill_(-1)
        return before, x

    x = torch.arange(240.0)
    ours = x.to(tvmcast.device())
    assert_same(on_host(script(ours + 0 if is_pending else ours)), script(x))


def test_printing_compiles_nothing(device):
    assert repr(tensor([1.5, 2]).to(device)) == "tensor([1.5000, 2.0000], device='tvm:0')"
    assert not tvmcast.metrics().compile_reasons and not tvmcast.metrics().fallbacks


def tied():
    model = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 6, bias=False))
    model[2].weight = model[0].weight
    return model


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_a_file, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copied_model_keeps_its_ties_and_is_its_own(device, duplicate):
    model = tied().to(device)
    assert model[2].weight is model[0].weight
    model[0].weight.data.mul_(2)
    expected = on_host(dict(model.state_dict()))
    twin = duplicate(model)
    model[0].weight.data.zero_()
    assert twin[2].weight is twin[0].weight and twin[0].weight.device == device
    assert_same(on_host(dict(twin.state_dict())), expected)


def test_checkpoints_move_between_devices(device):
    x = randn(3, 4)
    base, view = through_a_file((x, x[1:].t()), map_location="tvm")
    base.add_(1)
    assert_same(view.cpu(), x[1:].t() + 1)
    assert_same(through_a_file(view, map_location="cpu"), x[1:].t() + 1)
    source, model = tied(), tied().to(device)
    model.load_state_dict(source.state_dict())
    assert_same(model.cpu().state_dict(), source.state_dict())


def test_inference_mode_and_data_loaders(device):
    model, data = nn.Linear(3, 2), torch.utils.data.TensorDataset(randn(8, 3))
    ours = copy.deepcopy(model).to(device)
    for (batch,) in torch.utils.data.DataLoader(data, 4, pin_memory=True, num_workers=1):
        with torch.inference_mode():
            actual, expected = ours(batch.to(device, non_blocking=True)), model(batch)
        assert_same(actual.cpu(), expected)


def test_the_default_device(device):
    with torch.device(device):
        model = nn.Linear(30, 40)
        assert model(torch.ones(2, 30)).cpu().shape == (2, 40)
    assert 0.15 < model.weight.abs().max().item() <= 30**-0.5


RANDOM = {
    "rand": lambda x: torch.rand_like(x),
    "randn": lambda x: torch.randn(x.shape, device=x.device),
    "normal_": lambda x: x.clone().normal_(3, 2),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "exponential_": lambda x: x.clone().exponential_(2),
    "randint": lambda x: torch.randint(-3, 9, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randperm": lambda x: torch.randperm(len(x), device=x.device).diff(),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "dropout": lambda x: F.dropout(x, 0.25),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_ops_are_seeded_fresh_and_rightly_distributed(device, name):
    x = torch.ones(20_000)

    def draw():
        return RANDOM[name](x.to(device)).cpu()

    torch.manual_seed(1)
    first, state, second = draw(), torch.tvm.get_rng_state(), draw()
    op_samples.assert_same_distribution(first, RANDOM[name](x))
    assert not torch.equal(first, second) and not tvmcast.metrics().fallbacks
    torch.tvm.set_rng_state(state)
    assert torch.equal(draw(), second)
    torch.manual_seed(1)
    assert torch.equal(draw(), first)


@pytest.fixture
def fake_tensor_log(monkeypatch):
    records = []
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(logger, "callHandlers", records.append)
    return records


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + x[:2], "must match the size"),
        (lambda x: x @ x, "cannot be multiplied"),
        (lambda x: x @ x.t().double(), "same dtype"),
        (lambda x: x.view(5), "invalid for input of size 12"),
        (lambda x: x.long().add_(0.5), "can't be cast"),
        (lambda x: x[:1].add_(x), "broadcast shape"),
        (lambda x: x[:1].expand(3, 4).add_(1), "more than one element"),
        (lambda x: x + torch.ones(4), "two devices, tvm:0 and cpu"),
        (lambda x: torch.ones(3, 4).add_(x), "two devices"),
        (lambda x: torch.cat([x, torch.ones(3, 4)]), "two devices"),
        (lambda x: x.to("tvm:1"), "invalid device ordinal"),
        (lambda x: torch.ones(2, device="tvm:1"), "invalid device ordinal"),
        (lambda x: x.new_empty(-1), "negative dimension"),
        (lambda x: x.new_empty(2**60), "cannot allocate"),
    ],
)
def test_a_mistake_raises_at_once(device, mistake, message, fake_tensor_log):
    with pytest.raises(RuntimeError, match=message):
        mistake(randn(3, 4).to(device))
    assert not tvmcast.metrics().fallbacks and not fake_tensor_log


def test_an_allocation_that_fails_spares_the_other_tensors(device):
    fine, huge = torch.ones(2, device=device) + 1, torch.ones(1 << 41, device=device)
    with pytest.raises(MemoryError):
        tvmcast.sync()
    assert fine.tolist() == [2, 2] and len(huge) == 1 << 41


def test_threads_record_side_by_side(device):
    results = {}

    def work(number):
        x = torch.full((50,), float(number), device=device, requires_grad=True)
        for _ in range(10):
            (x * x).sum().backward()
            results[number] = x.grad[0].item()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: 20 * number for number in range(4)}


def test_nothing_ordinary_kills_the_process():
    script = """
        import torch, tvmcast
        torch.ones(1, requires_grad=True).sum().backward()
        device = tvmcast.device()
        x = torch.ones(4, device=device, requires_grad=True)
        (x * 2).sum().backward()

        def hooked():
            y = x * 2
            y.register_hook(lambda gradient: 1 / 0)
            y.sum().backward()

        storage = (x.detach() + 0).untyped_storage()
        calls = [
            hooked, x.detach().numpy, x.detach().to_sparse, x.detach().share_memory_,
            x.detach().pin_memory, x.detach().__dlpack__, lambda: torch.Generator("tvm"),
            storage.clone, storage.new, storage.tolist, storage.cpu, storage.share_memory_,
            lambda: storage.fill_(1), lambda: storage.resize_(64), lambda: storage.resize_(0),
            lambda: storage.byteswap(torch.float32), lambda: repr(storage),
            lambda: torch.UntypedStorage(8, device="tvm"), torch.accelerator.synchronize,
            torch.accelerator.current_stream, lambda: torch.Event().record(),
            lambda: torch.quantize_per_tensor(x.detach(), 1.0, 0, torch.qint8),
            lambda: torch.ones(2).pin_memory(), lambda: torch.empty(2, pin_memory=True),
            lambda: x.new(3), lambda: x.type(), lambda: torch.nested.nested_tensor([x, x]),
        ]
        for call in calls:
            try:
                call()
            except Exception as error:
                assert call is not hooked or isinstance(error, ZeroDivisionError)
        print(x.grad.tolist())
    """
    assert run_script(script) == "[2.0, 2.0, 2.0, 2.0]"


@pytest.mark.parametrize("op", [torch.sum, torch.mean, torch.cumsum, torch.prod, torch.nansum])
def test_an_out_tensor_is_what_the_op_accumulates_in(op, device):
    x = torch.full((2, 9), 9000.0, dtype=torch.float16)
    actual = op(x.to(device), 1, out=torch.empty(0, device=device))
    assert_same(actual.cpu(), op(x, 1, out=torch.empty(0)))


def test_a_list_of_out_tensors(device):
    parts = [torch.empty(2, device=device) for _ in range(3)]
    torch.unbind_copy(torch.arange(6.0).view(3, 2).to(device), out=parts)
    assert torch.cat(parts).tolist() == list(range(6)) and not tvmcast.metrics().fallbacks


def test_ops_first_seen_under_a_dispatch_mode_are_compiled(device):
    x = torch.ones(3, 19).to(device).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        (x @ x.t()).relu().mul(torch.celu(torch.ones(3, 3).to(device))).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 3 * 3 * 19
    assert x.grad.cpu().eq(6).all() and not tvmcast.metrics().fallbacks


def test_the_accelerators_memory_functions(device):
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before, x = torch.accelerator.memory_allocated(), torch.ones(1 << 18).to(device)
    assert torch.accelerator.memory_allocated() == before + x.nbytes
    del x
    torch.accelerator.empty_cache()
    assert (torch.tvm.memory_allocated(), torch.accelerator.max_memory_allocated()) == (
        before,
        before + (1 << 20),
    )
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free < total
