"""Embeddings with sparse gradients train on the device as in eager."""

import pytest
import torch
from checks import assert_same, graphs_needed, on_host
from torch import nn, optim, randn

import tvmcast


def trained(place, make_optimizer, counts):
    torch.manual_seed(1)
    table = nn.Embedding(13, 4, padding_idx=2, sparse=True).to(place)
    optimizer = make_optimizer(table.parameters())
    for count in counts:
        optimizer.zero_grad()
        table(torch.randint(13, (count,)).to(place)).sin().sum().backward()
        optimizer.step()
        yield table.weight.detach().cpu().clone()


OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True),
    "Adagrad": lambda weights: optim.Adagrad(weights, 0.1),
    "SparseAdam": lambda weights: optim.SparseAdam(weights, 0.1, maximize=True),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gives_eagers_weights_and_stops_compiling(device, name):
    counts, actual, graphs = [9, 14, 11, 20, 17, 10, 23, 12, 16, 19, 15, 21], [], []
    for weight in trained(device, OPTIMIZERS[name], counts):
        actual.append(weight)
        graphs.append(graphs_needed())
    assert_same(actual, list(trained("cpu", OPTIMIZERS[name], counts)))
    assert graphs[-4] == graphs[-1] and not tvmcast.metrics().fallbacks


@pytest.mark.parametrize(("mode", "padding"), [("sum", None), ("mean", 1)])
def test_a_bags_gradients_accumulate_and_are_unscaled(device, mode, padding):
    def gradient(place):
        torch.manual_seed(1)
        bag = nn.EmbeddingBag(20, 3, mode=mode, sparse=True, padding_idx=padding).to(place)
        ids, offsets = torch.tensor([4, 1, 4, 0, 7, 1]).to(place), torch.tensor([0, 3, 3, 5])
        weights = randn(6).to(place) if mode == "sum" else None
        scaler = torch.amp.GradScaler(torch.device(place).type)
        for _ in range(2):
            scaler.scale(bag(ids, offsets.to(place), weights).sin().sum()).backward()
        scaler.unscale_(optim.SGD(bag.parameters()))
        found = bag.weight.grad
        return on_host([found.cpu().coalesce().indices(), found.to_dense()])

    assert_same(gradient(device), gradient("cpu"))
    assert not tvmcast.metrics().fallbacks


@pytest.mark.filterwarnings("ignore:Sparse")
def test_other_uses_of_sparse_tensors_get_a_short_error(device):
    x = torch.eye(3)
    rows = x.to_sparse(1).to(device)
    assert "nnz=3" in repr(rows)
    for call in (
        lambda: x.to_sparse().to(device),
        lambda: x.to_sparse_csr().to(device) @ x.to(device),
        lambda: torch.sparse_coo_tensor([[0], [1]], [1.0], (2, 2), device=device),
        lambda: rows @ x.to(device),
        lambda: rows * x.to(device),
    ):
        with pytest.raises(tvmcast.UnsupportedOpError, match=r"^\S+ .* only as embeddings' .*CPU$"):
            call()
