"""The models that are trained, each with seeded weights and batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

Batch = dict[str, torch.Tensor]


@dataclass
class Task:
    model: nn.Module
    batches: list[Batch]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]


def resnet18(batch: int = 16, size: int = 64) -> Task:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    # Each class has a pattern of its own, so that there is something to learn.
    patterns, batches = torch.randn(10, 3, size, size), []
    for labels in torch.randint(10, (8, batch)):
        images = patterns[labels] + 2 * torch.randn(batch, 3, size, size)
        batches.append({"pixel_values": images, "labels": labels})
    return Task(
        transformers.ResNetForImageClassification(config),
        batches,
        # At higher rates, even PyTorch's float32 and float64 runs soon part by more than 1e-3.
        lambda model: torch.optim.SGD(model.parameters(), 5e-5, momentum=0.9, weight_decay=1e-4),
    )


def gpt2(layers: int = 4, width: int = 256, batch: int = 8, length: int = 128) -> Task:
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=4,
        n_positions=length,
        vocab_size=4096,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    )
    transformers.logging.set_verbosity_error()
    sequences = (torch.randint(512, (8, batch, 1)) + 3 * torch.arange(length)) % 512
    return Task(
        transformers.GPT2LMHeadModel(config),
        [{"input_ids": ids, "labels": ids} for ids in sequences],
        lambda model: torch.optim.AdamW(model.parameters(), 5e-4),
    )


TASKS: dict[str, Callable[[], Task]] = {"train-resnet-18": resnet18, "train-gpt2": gpt2}


def trainer(
    task: Task,
    device: torch.device | str = "cpu",
    low: torch.dtype | None = None,
    wrap: Callable[[nn.Module], Callable] = lambda model: model,
) -> Callable[[], float]:
    """A function that takes one step, as a training script would, and returns its loss."""
    kind, model = torch.device(device).type, task.model.to(device).train()
    optimizer, forward = task.optimizer(model), wrap(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 50))
    scaler = torch.amp.GradScaler(kind, init_scale=1024, enabled=low is torch.float16)

    def step() -> float:
        batch = task.batches[schedule.last_epoch % len(task.batches)]
        optimizer.zero_grad()
        with torch.enable_grad(), torch.autocast(kind, low, enabled=low is not None):
            loss = forward(**{name: value.to(device) for name, value in batch.items()}).loss
            loss_scaled = scaler.scale(loss)
        loss_scaled.backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        return loss.item()

    return step
