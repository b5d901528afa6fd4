"""What each of two processes checks for test_distributed.py: `torchrun ranks.py FOLDER NAME...`.

Each check that passes leaves a file in the folder.
"""

import contextlib
import datetime
import faulthandler
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from checks import assert_same, on_host
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from trainers import Tagger, fine_tune, fit, history

import tvmcast

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
PEER = 1 - RANK


def numbers(device, *sizes):
    return (torch.arange(torch.Size(sizes).numel()).view(sizes) + 10.0 * RANK).to(device)


def exchanged(device, is_async):
    """What every collective leaves in its tensors."""
    tensors = []

    def new(*sizes):
        tensors.append(numbers(device, *sizes))
        return tensors[-1]

    def pair(size, exists=True):
        return [new(size), new(size)] if exists else None

    calls = [
        (dist.all_reduce, new(2, 3)),
        (dist.all_reduce, new(4), dist.ReduceOp.MAX),
        (dist.all_reduce, new(0)),
        (dist.broadcast, new(3), 1),
        (dist.reduce, new(3) if RANK == 0 else numbers(device, 3), 0),
        (dist.all_gather, pair(3), new(3)),
        (dist.all_gather_single, new(6), new(3)),
        (dist.reduce_scatter, new(3), pair(3)),
        (dist.reduce_scatter_single, new(2), new(4)),
        (dist.all_to_all_single, new(4), new(4)),
        (dist.gather, new(2), pair(2, RANK == 0), 0),
        (dist.scatter, new(2), pair(2, RANK == 1), 1),
        (dist.barrier,),
    ]
    for dtype in (torch.int64, torch.bfloat16):
        tensors.append(numbers("cpu", 3).to(dtype).to(device))
        calls.append((dist.all_reduce, tensors[-1]))
    works = [function(*args, async_op=is_async) for function, *args in calls]
    assert not is_async or all(work.wait() for work in works)
    assert not is_async or works[0].is_completed()
    return on_host(tensors)


def collectives(device):
    for is_async in (False, True):
        assert_same(exchanged(device, is_async), exchanged("cpu", is_async))
    assert tvmcast.metrics().executions == 0

    def through_views(device):
        table = numbers(device, 3, 2) * 2
        earlier = table + 1
        works = [dist.all_reduce(row, async_op=True) for row in table[:2]]
        return all(work.wait() for work in works), on_host([table, earlier])

    assert_same(through_views(device), through_views("cpu"))
    (total,) = dist.all_reduce(numbers(device, 2), async_op=True).get_future().wait()
    assert total.device == device and total.tolist() == [10, 12]
    with pytest.raises((RuntimeError, ValueError), match="root rank"):
        dist.group.WORLD.broadcast(numbers(device, 2), 5)
    with pytest.raises(RuntimeError, match="size"):
        dist.all_gather([numbers(device, 2)] * 2, numbers(device, 3))


def point_to_point(device):
    # Too large for a socket's buffer, so a send that waited for its receiver would never return.
    sent, received = numbers(device, 1 << 22), torch.empty(1 << 22, device=device)
    for work in [dist.isend(sent, PEER), dist.irecv(received, PEER)]:
        assert work.wait() and work.wait()
    assert_same(received.cpu(), sent.cpu() + 10 * (PEER - RANK))
    sent, received = numbers(device, 2), torch.empty(2, device=device)
    both = [dist.P2POp(dist.irecv, received, PEER), dist.P2POp(dist.isend, sent, PEER)]
    assert all(work.wait() for work in dist.batch_isend_irecv(both))
    assert received.tolist() == [10 * PEER, 10 * PEER + 1]
    if RANK == 0:
        dist.send(numbers(device, 2) + 5, 1)
    else:
        assert dist.recv(received) == 0 and received.tolist() == [5, 6]


def distributed_tensors(device):
    total = functional.all_reduce(numbers(device, 2), "sum", dist.group.WORLD)
    assert total.tolist() == [10, 12]
    mesh, whole = init_device_mesh("tvm", (2,)), torch.arange(12.0).view(3, 4)
    columns = distribute_tensor(whole, mesh, [Shard(1)])
    assert columns.to_local().device == device
    product = (columns @ columns.T).redistribute(mesh, [Replicate()])
    assert_same(product.to_local().cpu(), whole @ whole.T)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def train(model, rows, device="cpu", steps=range(3), batches=1, optimizer=None):
    """`rows` picks this process's share of each batch."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in steps:
        data = torch.randn(batches, 8, 6, generator=torch.Generator().manual_seed(step))
        for at, batch in enumerate(data):
            is_local = at < batches - 1 and hasattr(model, "no_sync")
            with model.no_sync() if is_local else contextlib.nullcontext():
                model(batch[rows].to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


ALL, MINE = slice(None), slice(4 * RANK, 4 * RANK + 4)


def ddp(device):
    model = network()
    # Rank 0's weights are the ones that count.
    model[0].bias.data += RANK
    model = DistributedDataParallel(model.to(device), bucket_cap_mb=1e-5)
    assert_same(on_host(train(model, MINE, device)), on_host(train(network(), ALL)))
    assert len(model.reducer._get_zeros_like_grad_buckets()) > 2
    tvmcast.metrics(reset=True)
    train(model, MINE, device, range(1))
    # The pass, the division by the number of ranks, and the optimizer.
    assert tvmcast.metrics().executions == 3


def ddp_accumulating(device):
    model = DistributedDataParallel(network().to(device))
    expected = train(network(), ALL, batches=2)
    assert_same(on_host(train(model, MINE, device, batches=2)), on_host(expected))


def ddp_with_unused_parameters(device):
    def with_spare():
        model = network()
        model.spare = nn.Parameter(torch.ones(2))
        return model

    model = DistributedDataParallel(with_spare().to(device), find_unused_parameters=True)
    assert_same(on_host(train(model, MINE, device)), on_host(train(with_spare(), ALL)))


def ddp_options(device):
    expected = on_host(train(network(), ALL))
    for options in ({"gradient_as_bucket_view": True}, {"static_graph": True}, {"device_ids": [0]}):
        model = DistributedDataParallel(network().to(device), **options)
        assert_same(on_host(train(model, MINE, device)), expected)
    model = DistributedDataParallel(network().to(device))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    assert_same(on_host(train(model, MINE, device)), expected)
    model = DistributedDataParallel(network().to(device))
    compiled = torch.compile(model, backend="tvmcast")
    assert_same(on_host(train(compiled, MINE, device)), expected)


def sharded(model, **options):
    for part in (model[0], model[2], model):
        fully_shard(part, **options)
    return model


def fsdp(device):
    model = sharded(network())
    assert model[0].weight.to_local().shape == (3 - RANK, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    halfway = train(model, MINE, device, range(2), optimizer=optimizer)
    assert_same(on_host(halfway), on_host(train(network(), ALL, steps=range(2))))
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id=FOLDER / "shards")

    model = sharded(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.load({"model": weights, "optimizer": moments}, checkpoint_id=FOLDER / "shards")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    resumed = train(model, MINE, device, range(2, 4), optimizer=optimizer)
    assert_same(on_host(resumed), on_host(train(network(), ALL, steps=range(4))))

    whole = {"model": network().state_dict()}
    checkpoint.load(whole, checkpoint_id=FOLDER / "shards")
    assert_same(list(whole["model"].values()), on_host(halfway))


def fsdp_in_bfloat16(device):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    on_cpu = sharded(network(), mp_policy=policy, mesh=init_device_mesh("cpu", (2,)))
    got = train(sharded(network(), mp_policy=policy), MINE, device, batches=2)
    for ours, theirs in zip(got, train(on_cpu, MINE, batches=2)):
        assert_same(ours.detach().cpu().bfloat16(), theirs.detach().bfloat16())


def hugging_face(device, **options):
    def run(name, **more):
        return fine_tune(
            Tagger(0.0),
            FOLDER / name,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            **options,
            **more,
        )

    trainer = run("broken")
    assert trainer.args.world_size == 2 and trainer.accelerator.device == device
    assert_same(history(trainer), torch.load(FOLDER / "one_process.pt"))
    resumed = run("resumed", checkpoint=FOLDER / "broken" / "checkpoint-2")
    assert_same(history(resumed)["loss"], history(trainer)["loss"])
    return trainer.model_wrapped


def hugging_face_ddp(device):
    assert type(hugging_face(device)) is DistributedDataParallel


def hugging_face_fsdp(device):
    assert isinstance(hugging_face(device, fsdp=True), FSDPModule)


def lightning_ddp(device):
    ours = fit(FOLDER / "lightning", tvmcast.lightning.Strategy(), batch_size=2)
    assert ours.trainer.world_size == 2 and ours.seen == {(device, torch.float32)}
    assert_same(on_host(ours.state_dict()), torch.load(FOLDER / "one_process.ckpt"))


def a_dead_rank(device):
    model = DistributedDataParallel(network().to(device))
    if RANK == 1:
        (FOLDER / f"a_dead_rank.{RANK}").touch()
        os._exit(0)
    began = time.monotonic()
    for call in (
        lambda: train(model, MINE, device),
        lambda: dist.all_reduce(numbers(device, 2)),
        lambda: dist.all_reduce(numbers(device, 2), async_op=True).wait(),
        lambda: dist.all_reduce(numbers(device, 2), async_op=True).get_future().wait(),
        lambda: dist.recv(numbers(device, 2), 1),
    ):
        with pytest.raises(RuntimeError, match=r"(?i)connection|closed|broken pipe"):
            call()
    assert time.monotonic() - began < 60


if __name__ == "__main__":
    device = tvmcast.device()
    tvmcast.set_strict(True)
    dist.init_process_group(timeout=datetime.timedelta(seconds=60))
    for name in sys.argv[2:]:
        # A hang ends the process, and shows where it was.
        faulthandler.dump_traceback_later(100, exit=True)
        tvmcast.metrics(reset=True)
        globals()[name](device)
        (FOLDER / f"{name}.{RANK}").touch()
    dist.destroy_process_group()
