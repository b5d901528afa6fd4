"""A tiny model and its data, under transformers' Trainer and under Lightning's."""

import lightning
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import tvmcast.huggingface


def sentences(count):
    draws = torch.Generator().manual_seed(0)
    lengths = torch.randint(9, 16, (count,), generator=draws).tolist()
    tokens = [torch.randint(1, 20, (length,), generator=draws) for length in lengths]
    return [{"input_ids": ids, "labels": ids % 3} for ids in tokens]


def padded(rows):
    ids, labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)}


class Tagger(nn.Module):
    """Notes in `seen` where it ran, and in which dtype."""

    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.drop, self.head = nn.Embedding(20, 8), nn.Dropout(dropout), nn.Linear(8, 3)
        self.seen = set()

    def forward(self, input_ids, labels, num_items_in_batch=None, **_):
        logits = self.head(self.drop(self.words(input_ids)))
        self.seen.add((logits.device, logits.dtype))
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        count = len(labels) if num_items_in_batch is None else num_items_in_batch
        return {"loss": total / count, "logits": logits}


def fine_tune(
    model, folder, package=tvmcast.huggingface, kind="", rows=16, collate=padded, **options
):
    """Two epochs with dynamic padding, accumulation, clipping and evaluation."""
    checkpoint, callbacks = options.pop("checkpoint", None), options.pop("callbacks", None)
    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "max_grad_norm": 0.2,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_steps": 1,
        "disable_tqdm": True,
    }
    arguments = getattr(package, f"{kind}TrainingArguments")(str(folder), **defaults | options)
    data = sentences(rows)
    trainer = getattr(package, f"{kind}Trainer")(
        model, arguments, collate, data, data[:8], callbacks=callbacks
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def history(trainer):
    names = ("loss", "grad_norm", "eval_loss")
    logs = trainer.state.log_history
    return {name: torch.tensor([log[name] for log in logs if name in log]) for name in names}


class LitTagger(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, model.seen

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("held_out", self.model(**batch)["loss"], batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def fit(folder, strategy, model=None, batch_size=4, checkpoint=None, **options):
    """Two epochs, after each of which there is a checkpoint in `folder`."""
    module, data = LitTagger(model or Tagger(0.0)), sentences(16)
    order = range(len(data))
    if torch.distributed.is_initialized():
        # Lightning's own would shuffle.
        order = torch.utils.data.DistributedSampler(data, shuffle=False)
    loader = torch.utils.data.DataLoader(data, batch_size, sampler=order, collate_fn=padded)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        strategy=strategy,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=5.0,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, loader, loader, ckpt_path=checkpoint)
    return module
