"""Recurrent layers, language models, weight norm and distributions on the device."""

import copy

import pytest
import torch
from checks import assert_same, graphs_needed, in_sweep, on_host
from small_training import Gpt, Lstm
from torch import distributions, nn, randn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import tvmcast


@pytest.mark.parametrize("kind", [Lstm, Gpt])
def test_a_language_model_trains_on_any_length_with_four_graphs(device, kind):
    def steps(place):
        torch.manual_seed(1)
        model = kind(words=6).to(place)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for sizes in ((3, 9), (3, 12), (3, 7), (3, 64), (3, 2), (3, 3), (2, 40), (5, 4)):
            ids, targets = (torch.randint(6, sizes).to(place) for _ in range(2))
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
            loss.backward()
            optimizer.step()
            yield on_host([loss, *(x.grad for x in model.parameters())])

    assert_same(list(steps(device)), list(steps("cpu")), slack=2)
    assert graphs_needed() <= 4 and not tvmcast.metrics().fallbacks


def results_and_gradients(layer, args, place):
    layer = copy.deepcopy(layer).to(place)
    args = pytree.tree_map(lambda x: x.detach().to(place).requires_grad_(), args)
    results = pytree.tree_leaves(layer(*args))
    operands = [*pytree.tree_leaves(args), *layer.parameters()]
    return on_host([results, torch.autograd.grad(sum(y.sin().sum() for y in results), operands)])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("cell", [in_sweep("lstm"), "gru", in_sweep("rnn")])
def test_a_recurrent_layer_has_one_graph_for_all_lengths(device, cell):
    layer, widths = {
        "lstm": (nn.LSTM(3, 6, 2, proj_size=4), (4, 6)),
        "gru": (nn.GRU(3, 5, bidirectional=True, bias=False), (5,)),
        "rnn": (nn.RNN(3, 5, 2), (5,)),
    }[cell]
    for length in (7, 11, 4, 60):
        state = [randn(2, 3, width) for width in widths]
        args = randn(length, 3, 3), tuple(state) if cell == "lstm" else state[0]
        actual, expected = (results_and_gradients(layer, args, x) for x in (device, "cpu"))
        assert_same(actual, expected)
    assert graphs_needed() <= 2 and not tvmcast.metrics().fallbacks


def test_recurrent_layers_infer_at_any_length_and_drop_out_only_in_training(device, no_grad):
    layer = nn.LSTM(3, 5, 2, dropout=1.0)
    moved = copy.deepcopy(layer).to(device)
    for is_training, length in ((False, 7), (False, 9), (False, 2), (False, 300), (True, 4)):
        assert graphs_needed() <= 2
        x = randn(length, 3)
        actual = moved.train(is_training)(x.to(device))
        assert_same(on_host(actual), layer.train(is_training)(x))


def test_recurrent_and_linear_layers_have_second_derivatives(device):
    def penalty_gradients(place):
        torch.manual_seed(1)
        layer = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 3)).to(place)
        x = randn(2, 2, 2).to(place).requires_grad_()
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return on_host(torch.autograd.grad(slope.square().sum(), list(layer.parameters())))

    assert_same(penalty_gradients(device), penalty_gradients("cpu"))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projected_lstm_has_a_vectorised_jacobian(device):
    def jacobian(place):
        torch.manual_seed(1)
        layer = nn.LSTM(2, 3, proj_size=1).to(place)
        args = randn(2, 2).to(place), randn(1, 1).to(place), randn(1, 3).to(place)
        return torch.autograd.functional.jacobian(
            lambda x, *state: layer(x, state)[0], args, vectorize=True
        )

    assert_same(on_host(jacobian(device)), jacobian("cpu"))


def test_a_recurrent_layer_refuses_a_state_that_does_not_fit(device):
    x, weights = randn(4, 2, 3).to(device), list(nn.GRU(3, 5).to(device).parameters())
    for sizes in ((1, 3, 5), (1, 2, 4)):
        with pytest.raises(tvmcast.TvmcastError, match="hidden state"):
            torch.gru(x, randn(sizes).to(device), weights, True, 1, 0.0, False, False, False)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("normed", "dim"), [(nn.utils.weight_norm, 0), (nn.utils.parametrizations.weight_norm, 2)]
)
def test_weight_norm_has_eagers_gradients(device, normed, dim):
    def gradients(place):
        torch.manual_seed(1)
        layer = normed(nn.Conv1d(3, 4, 2), dim=dim).to(place)
        layer(randn(2, 3, 5).to(place)).sin().sum().backward()
        return on_host([x.grad for x in layer.parameters()])

    assert_same(gradients(device), gradients("cpu"))
    assert not tvmcast.metrics().fallbacks


def test_distributions_check_their_arguments_and_samples_without_a_fallback(device):
    def log_probs(place, scale=0.5, action=1):
        x = torch.tensor([[0.2, 0.8], [0.6, 0.4]], device=place)
        normal = distributions.Normal(x, torch.tensor(scale, device=place), validate_args=True)
        choice = distributions.Categorical(x, validate_args=True)
        return normal.log_prob(x * 2), choice.log_prob(torch.tensor([0, action], device=place))

    assert_same(on_host(log_probs(device)), log_probs("cpu"))
    for bad in ({"scale": -1.0}, {"action": 2}):
        with pytest.raises(ValueError, match="Expected"):
            log_probs(device, **bad)
    assert not tvmcast.metrics().fallbacks
