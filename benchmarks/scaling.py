"""Measures a DDP step on two processes. publish.py estimates what machines would gain.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 benchmarks/scaling.py
"""

import copy
import statistics
import time
from collections.abc import Callable

import results
import torch
import torch.distributed as dist
import transformers
from finetuning import without_dropout
from models import MINILM, pretrained
from torch.nn.parallel import DistributedDataParallel

import tvmcast

BATCH, LENGTH, WARM_UP, ROUNDS = 16, 64, 3, 7


def stepper(model: torch.nn.Module, device: torch.device) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids, labels = torch.randint(1000, 9000, (BATCH, LENGTH)), torch.randint(2, (BATCH,))

    def step() -> None:
        model(input_ids=ids.to(device), labels=labels.to(device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def medians(*works: Callable[[], object]) -> list[float]:
    times: list[list[float]] = [[] for _ in works]
    for _ in range(WARM_UP + ROUNDS):
        for work, seconds in zip(works, times):
            dist.barrier()
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[WARM_UP:]) for seconds in times]


def main() -> None:
    device = tvmcast.device()
    tvmcast.set_strict(True)
    dist.init_process_group("gloo")
    model = pretrained(transformers.AutoModelForSequenceClassification, MINILM)
    model = without_dropout(model).train().requires_grad_().to(device)
    gradients = torch.zeros(sum(x.numel() for x in model.parameters()))
    alone, together, loopback = medians(
        stepper(copy.deepcopy(model), device),
        stepper(DistributedDataParallel(model), device),
        lambda: dist.all_reduce(gradients),
    )
    if dist.get_rank() == 0:
        figures = {"alone, s": alone, "under DDP, s": together, "loopback, s": loopback}
        results.record("scaling", "minilm", figures | {"mb": gradients.nbytes / 1e6})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
