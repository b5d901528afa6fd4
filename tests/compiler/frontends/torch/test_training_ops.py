"""Ops of speech, text and vision training run as kernels, and give eager's values and gradients."""

import copy
import math
import pickle

import pytest
import torch
from checks import assert_same, check, graphs_needed, on_host
from torch import nn, randn, tensor
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree

import tvmcast
from tvmcast.runtime.device import own_ops


def with_gradients(function, args, device="cpu"):
    """The results, and the gradients of a random sum of them."""

    def moved(x):
        return x.detach().to(device).requires_grad_(x.is_floating_point())

    args = pytree.tree_map_only(torch.Tensor, moved, args)
    results = pytree.tree_leaves(function(*args))
    operands = [x for x in pytree.tree_leaves(args) if getattr(x, "requires_grad", False)]
    operands += function.parameters() if isinstance(function, nn.Module) else []
    noise = torch.Generator().manual_seed(0)
    weights = [randn(y.shape, dtype=y.dtype, generator=noise).to(device) for y in results]
    return on_host([results, list(torch.autograd.grad(results, operands, weights))])


def assert_native(function, args, device, slack=1):
    actual = with_gradients(
        copy.deepcopy(function).to(device) if isinstance(function, nn.Module) else function,
        args,
        device,
    )
    assert_same(actual, with_gradients(function, args), slack)
    assert not tvmcast.metrics().fallbacks


def spectrogram(x):
    window = torch.hann_window(400, device=x.device)
    return torch.stft(x, 400, 160, window=window, return_complex=True).abs() ** 2


def filtered(x, response):
    return torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(response).conj(), x.shape[-1])


def ctc(logits, targets, frames, lengths, **options):
    return F.ctc_loss(logits.log_softmax(-1), targets, frames, lengths, **options)


def bags(table, ids, offsets, weights):
    options = {"padding_idx": 2, "include_last_offset": True}
    plain = [F.embedding_bag(ids, table, offsets, mode=m, **options) for m in ("mean", "max")]
    return *plain, F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)


def masked_writes(x, mask, value, values):
    y = x.clone()
    y[mask] = values
    y[:, mask[0]] = value
    return y, x.masked_fill(mask, value), x.index_put((mask,), value, accumulate=True)


def sampled(mode, padding, aligned):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, aligned)


MASK = tensor([[True, False, True], [False, False, True]])
IDS, OFFSETS = tensor([1, 2, 4, 4, 0, 2, 2, 3, 1]), tensor([0, 4, 4, 5, 7, 9])
CASES = {
    "spectrogram": (spectrogram, randn(2, 32000)),
    "bags": (bags, randn(5, 19), IDS, OFFSETS, randn(9)),
    "masked writes": (masked_writes, randn(2, 3), MASK, randn(()), randn(3)),
    "bicubic": (sampled("bicubic", "reflection", True), randn(2, 3, 5, 7), randn(2, 4, 3, 2)),
    "volume": (sampled("bilinear", "zeros", False), randn(1, 2, 3, 4, 5), randn(1, 2, 3, 2, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_on_the_device(device, name):
    function, *args = CASES[name]
    assert_native(function, args, device, slack=2)


def test_torch_compile_saves_complex_tensors_for_the_backward_pass():
    compiled = torch.compile(filtered, backend="tvmcast", fullgraph=True, options={"strict": True})
    args = randn(3, 30), randn(3, 30)
    assert_same(with_gradients(compiled, args), with_gradients(filtered, args), 2)


def test_one_compiled_spectrum_serves_every_length():
    def spectra(x):
        frames = torch.stft(x, 32, win_length=20, window=x[0, :20], return_complex=True)
        return frames.abs(), torch.view_as_real(torch.fft.rfft(x, norm="ortho"))

    compiled = check(spectra, randn(2, 1000), dynamic_shapes=({1: Dim.DYNAMIC},))
    x = randn(2, 16001)
    assert_same(compiled(x), spectra(x), 2)


def speech(frames, lengths, width):
    logits = randn(max(frames), len(frames), 29, dtype=torch.float64)
    return logits, torch.randint(1, 4, (len(frames), width)), tensor(frames), tensor(lengths)


def test_ctc_compiles_once_for_all_lengths(device):
    def loss(*args):
        return ctc(*args, zero_infinity=True)

    assert_native(loss, speech([300, 211, 40, 9], [61, 35, 0, 30], 61), device, slack=100)
    tvmcast.metrics(reset=True)
    assert_native(loss, speech([17, 300, 0, 299], [2, 50, 0, 1], 61), device, slack=100)
    assert graphs_needed() == 0


def test_ctc_compiles_with_joined_targets_for_a_gpu(schedule_for):
    logits, targets, frames, lengths = speech([30, 2, 25], [7, 3, 0], 7)
    args = logits.float(), targets.flatten()[:10], frames, lengths
    check(
        lambda *args: ctc(*args, reduction="none", blank=28),
        *args,
        target=schedule_for("cuda:sm_80"),
    )


def test_gradients_go_back_in_time_on_a_gpu(schedule_for):
    args = randn(2, 4, 3, 5), randn(2, 3, 3, 20), randn(2, 2, 3, 3, 5), randn(20, 5)
    direct, by_gates, by_states, weight = args
    expected = direct.clone()
    for time in (2, 1, 0):
        later = expected[:, time + 1]
        expected[:, time] += (later[:, None] * by_states[:, :, time]).sum(0)
        expected[0, time] += (later.repeat(1, 1, 4) * by_gates[:, time]).sum(0) @ weight
    target = schedule_for("cuda:sm_80")
    compiled = tvmcast.compile(lambda *x: own_ops.recurrent_adjoint(*x), args, target=target)
    assert_same(compiled(*args), expected)


class Packed(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x):
        packed, last = self.layer(rnn.pack_padded_sequence(x, self.lengths, True, False))
        return rnn.pad_packed_sequence(packed, True, -1.0, x.shape[1])[0], last


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(5, 19, bidirectional=True),
        nn.GRU(16, 16, 2),
        nn.RNN(5, 3, nonlinearity="relu", bias=False),
    ],
    ids=["lstm", "gru", "relu"],
)
def test_packed_sequences(device, layer):
    lengths = [3, 70, 1, 9, 9, 2, 40, 5, 6, 7, 8]
    assert_native(Packed(layer, lengths), [randn(11, 72, layer.input_size)], device, slack=2)
    tvmcast.metrics(reset=True)
    lengths = [70, 10, 10, 10, 10, 10, 10, 10, 10, 5, 5]
    assert_native(Packed(layer, lengths), [randn(11, 72, layer.input_size)], device, slack=2)
    assert graphs_needed() == 0


def test_a_generator_has_a_stream_of_its_own(device):
    def draws(generator):
        x = torch.randn(5, device=device, generator=generator)
        return torch.cat([x, torch.empty_like(x).uniform_(generator=generator)]).tolist()

    generator, default = torch.Generator("tvm").manual_seed(7), torch.tvm.get_rng_state()
    assert (generator.device.type, generator.initial_seed()) == ("tvm", 7)
    first, state = draws(generator), generator.get_state()
    twins = [generator.clone_state(), pickle.loads(pickle.dumps(generator))]
    second = draws(generator)
    assert second != first == draws(generator.manual_seed(7))
    assert [draws(twin) for twin in (*twins, generator.set_state(state))] == [second] * 3
    assert torch.equal(default, torch.tvm.get_rng_state()) and not tvmcast.metrics().fallbacks
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, generator=generator)
    assert torch.Generator().device.type == "cpu"


def test_multinomial_follows_its_weights(device):
    weights, count = tensor([0.0, 1, 2, 0, 5]), 20000
    repeated = torch.multinomial(weights.to(device), count, replacement=True)
    distinct = torch.multinomial(weights.to(device).expand(count, 5), 3).cpu()
    for drawn in (repeated.cpu(), distinct[:, 0]):
        torch.testing.assert_close(drawn.bincount() / count, weights / 8, atol=0.015, rtol=0)
    assert distinct.sort().values.unique(dim=0).tolist() == [[1, 2, 4]]
    assert not tvmcast.metrics().fallbacks


@pytest.mark.parametrize("entrance", ["device", "torch.compile"])
def test_dropout2d_drops_whole_channels(device, entrance):
    drop = nn.Dropout2d()
    if entrance != "device":
        drop, device = torch.compile(drop, backend="tvmcast", options={"strict": True}), "cpu"
    x = torch.ones(40, 50, 2, 3, device=device, requires_grad=True)
    (y := drop(x)).sum().backward()
    y, gradient = on_host((y, x.grad))
    assert torch.equal(y, gradient) and torch.equal(y, y[..., :1, :1].expand_as(y))
    assert y.unique().tolist() == [0, 2] and abs(y.mean() - 1) < 0.1
    assert not tvmcast.metrics().fallbacks


BAD = {
    "offsets must": lambda x, n: F.embedding_bag(n, x, n.flip(0)),
    "input_lengths": lambda x, n: F.ctc_loss(x, n, [9], [3]),
    "one of the classes": lambda x, n: F.ctc_loss(x, n + 5, [3], [3]),
    "negative, inf or nan": lambda x, n: torch.multinomial(x * math.nan, 1),
    "as many elements": lambda x, n: x.index_put((n > 0,), x),
    "decreasing order": lambda x, n: rnn.pack_padded_sequence(x, [1, 2, 1, 1]).data,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(device, message):
    with pytest.raises(tvmcast.TvmcastError, match=message):
        BAD[message](randn(3, 4).to(device), torch.arange(3).to(device)).cpu()
