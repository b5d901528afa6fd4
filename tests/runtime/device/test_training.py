"""Training on the device follows the CPU."""

import copy
import functools

import pytest
import torch
import training
from checks import SWEEP, assert_same, graphs_needed, in_sweep, on_host
from torch import nn, randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tvmcast

TASKS = {
    "resnet-18": training.resnet18,
    "gpt2": training.gpt2 if SWEEP else functools.partial(training.gpt2, 2, 64, 4, 32),
}


def losses(task, steps, *options):
    step = training.trainer(TASKS[task](), *options)
    early = [step() for _ in range(3)]
    tvmcast.metrics(reset=True)
    return early + [step() for _ in range(steps - 3)]


@pytest.mark.parametrize("task", [in_sweep("resnet-18"), "gpt2"])
def test_float32_losses_follow_the_cpus(device, task):
    expected = losses(task, 20)
    actual = losses(task, 50, device)
    assert actual[:20] == pytest.approx(expected, abs=1e-3)
    assert graphs_needed() == 0 and not tvmcast.metrics().fallbacks


@pytest.mark.parametrize("dtype", [in_sweep(torch.bfloat16), torch.float16], ids=str)
@pytest.mark.parametrize("task", TASKS if SWEEP else ["gpt2"])
def test_16_bit_training_falls_as_far(device, task, dtype):
    wide, low = losses(task, 50, device), losses(task, 50, device, dtype)
    assert graphs_needed() == 0 and not tvmcast.metrics().fallbacks
    assert wide[-1] < wide[0] and abs(low[-1] - wide[-1]) <= 0.05 * (wide[0] - wide[-1])


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflowing_step_is_skipped(device, fused):
    model, x = nn.Linear(4, 4).to(device), randn(2, 4).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(
        "tvm", init_scale=2.0**17, backoff_factor=2**-10, growth_interval=1
    )
    for moves, scale in ((False, 2**7), (True, 2**8)):
        before = model.weight.cpu()
        optimizer.zero_grad()
        with torch.autocast("tvm", torch.float16):
            loss = model(x).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (not torch.equal(model.weight.cpu(), before), scaler.get_scale()) == (moves, scale)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        functools.partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1),
        functools.partial(torch.optim.AdamW, foreach=False),
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(torch.optim.Adam, fused=True, amsgrad=True, weight_decay=0.1),
        torch.optim.RMSprop,
    ],
)
def test_optimizers_and_clipping_run_as_kernels(device, make):
    def train(model, x):
        optimizer = make(model.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            optimizer.step()
        return on_host(list(model.parameters()))

    model, x = nn.Linear(5, 3), randn(4, 5)
    assert_same(train(copy.deepcopy(model).to(device), x.to(device)), train(model, x))
    assert not tvmcast.metrics().fallbacks and tvmcast.metrics().executions == 4


def test_adams_default_step_follows_a_parameter_that_skips_steps(device):
    def train(place):
        weights = [torch.linspace(-1, n, 6).to(place).requires_grad_() for n in (1, 2)]
        optimizer = torch.optim.AdamW(weights, 0.1, maximize=True)
        for step in range(4):
            optimizer.zero_grad()
            sum(x.sin().sum() for x in weights[: 1 + step % 2]).backward()
            optimizer.step()
        return on_host([weights, optimizer.state_dict()["state"]])

    assert_same(train(device), train("cpu"))


LAYERS = {
    "strided conv": (lambda: nn.Conv2d(5, 7, (3, 4), (2, 3), (1, 2), (2, 1)), (3, 5, 12, 13)),
    "grouped conv": (lambda: nn.Conv1d(6, 9, 3, 2, groups=3), (2, 6, 14)),
    "depthwise conv": (lambda: nn.Conv2d(9, 9, 3, 2, 1, groups=9), (2, 9, 8, 7)),
    "transposed conv": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 6)),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), (2, 11, 9, 8)),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, True, False), (2, 3, 9, 8)),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d((3, 4)), (2, 3, 7, 8)),
    "upsample": (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), (2, 3, 4, 6)),
    "norms": (lambda: nn.Sequential(nn.BatchNorm1d(6), nn.GELU(), nn.GroupNorm(2, 6)), (4, 6, 5)),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0), (5, 2, 8)),
    "lstm": (lambda: nn.LSTM(3, 4), (3, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4), (3, 2, 3)),
}


@pytest.mark.parametrize("entrance", ["device", "torch.compile"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match(device, name, entrance):
    def gradients(model, forward, x):
        y = forward(x.requires_grad_())
        y = y[0] if isinstance(y, tuple) else y
        y.backward(torch.linspace(-1, 2, y.numel()).sin().view(y.shape).to(y.device))
        return on_host([y, x.grad, *(p.grad for p in model.parameters()), *model.buffers()])

    make, shape = LAYERS[name]
    model, x = make(), randn(shape)
    ours = copy.deepcopy(model)
    if entrance == "device":
        actual = gradients(ours, ours.to(device), x.to(device))
    else:
        torch._dynamo.reset()
        actual = gradients(ours, torch.compile(lambda x: ours(x), backend="tvmcast"), x.clone())
    assert_same(actual, gradients(model, model, x), slack=5)
    assert not tvmcast.metrics().fallbacks


def test_checkpointing_draws_the_same_dropout_again(device):
    x = torch.ones(100, device=device, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 20 < y.count_nonzero().item() < 80
