"""transformers' Trainer and its arguments on the "tvm" device, with the private names they need.

The model and the optimizer run on the device, and the bookkeeping around them on the host. So a
batch is one graph and an optimizer's step another, whatever is logged and however many batches
are accumulated.
"""

import datetime
import enum
import functools
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, recursively_apply, send_to_device

from tvmcast._device import device, sync
from tvmcast.compiler.frontends.transformers import internals
from tvmcast.runtime.core import versions
from tvmcast.runtime.device import dynamic_sizes, module
from tvmcast.runtime.errors import ArgumentError

_OVERRIDDEN = """TrainingArguments._setup_devices TrainingArguments._validate_args
    Trainer._build_accelerator_args Trainer._get_num_items_in_batch Trainer._prepare_inputs
    Trainer._load_rng_state Trainer._save_rng_state"""
versions.require("transformers", transformers, _OVERRIDDEN)
versions.require("accelerate", AcceleratorState, "_reset_state")
versions.require("accelerate", PartialState, "_shared_state")
_HOST = torch.device("cpu")


class TrainingArguments(transformers.TrainingArguments):
    """`transformers.TrainingArguments`, for `tvmcast.huggingface.Trainer`."""

    torch_compile_backend: str | None

    def __post_init__(self) -> None:
        self._refuse_other_hardware()
        if self.torch_compile or self.torch_compile_mode:
            self.torch_compile_backend = self.torch_compile_backend or "tvmcast"
        # An upload copies the batch anyway.
        self.dataloader_pin_memory = False
        super().__post_init__()

    def _refuse_other_hardware(self) -> None:
        allowed: dict[str, tuple[object, ...]] = {
            "use_cpu": (False,),
            "deepspeed": (None,),
            "ddp_backend": (None, "gloo"),
            "torch_compile_backend": (None, "tvmcast"),
        }
        for name, values in allowed.items():
            if (given := getattr(self, name)) not in values:
                raise ArgumentError(
                    f"{name}={given!r} does not work on the tvm device; leave it out, "
                    "or use the Trainer and the arguments of transformers"
                )

    def _validate_args(self) -> None:
        # transformers allows bf16 only on the hardware that it lists.
        self.use_cpu = True
        try:
            super()._validate_args()
        finally:
            self.use_cpu = False

    @functools.cached_property
    def _setup_devices(self) -> torch.device:
        """Sets Accelerate up as for CPUs, which use gloo, and then points it at the device."""
        tvm = device()
        AcceleratorState._reset_state(reset_partial_state=True)
        state = PartialState(
            cpu=True,
            backend="gloo" if "LOCAL_RANK" in os.environ else None,
            timeout=datetime.timedelta(seconds=self.ddp_timeout),
        )
        state.device = tvm
        if self.fsdp and state.distributed_type is DistributedType.MULTI_CPU:
            # Accelerate shards only if the type names an accelerator. Any will do.
            state.distributed_type = DistributedType.MULTI_GPU
            # Its own barrier would then name a device for each rank.
            state.wait_for_everyone = torch.distributed.barrier
        self.distributed_state, self._n_gpu = state, 1
        return tvm


class Seq2SeqTrainingArguments(transformers.Seq2SeqTrainingArguments, TrainingArguments):
    """`transformers.Seq2SeqTrainingArguments`, for `tvmcast.huggingface.Seq2SeqTrainer`."""


class _DynamoBackend(enum.StrEnum):
    """Our torch.compile backend as an enum's member, since Accelerate's enum is closed."""

    TVMCAST = "tvmcast"


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with `args` from `tvmcast.huggingface.TrainingArguments`."""

    _arguments: type[TrainingArguments] = TrainingArguments
    _tr_loss: torch.Tensor
    gather_function: Any

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        args = self._arguments("tmp_trainer") if args is None else args
        if not isinstance(args, self._arguments):
            raise ArgumentError(
                f"args must be a tvmcast.huggingface.{self._arguments.__name__}, "
                f"got {type(args).__module__}.{type(args).__name__}"
            )
        if PartialState._shared_state.get("device") != device():
            # Accelerate keeps one state for the process, which later arguments have replaced.
            args.__dict__.pop("_setup_devices", None)
        args._setup_devices  # noqa: B018
        internals.leave_masks_unread()
        super().__init__(model, args, *others, **options)

    def _build_accelerator_args(self, **given: Any) -> dict[str, Any]:
        if not self.args.torch_compile:
            return super()._build_accelerator_args(**given)
        self.args.torch_compile_backend = "eager"
        try:
            arguments = super()._build_accelerator_args(**given)
        finally:
            self.args.torch_compile_backend = "tvmcast"
        arguments["dynamo_plugin"].backend = _DynamoBackend.TVMCAST
        return arguments

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        recursively_apply(dynamic_sizes.mark_batch, inputs)
        return inputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        labels = [
            {name: batch[name] for name in ("labels", "shift_labels") if name in batch}
            for batch in batch_samples
        ]
        count = super()._get_num_items_in_batch(send_to_device(labels, _HOST), _HOST)
        return send_to_device(count, device)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # What a callback or the loss scaler has left pending would make this another graph.
        sync()
        self._tr_loss = getattr(self, "_tr_loss", torch.zeros(())).cpu()
        return super().training_step(*args, **kwargs).cpu()

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        sync()
        return send_to_device(super().prediction_step(*args, **kwargs), _HOST)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # The loop gathers inputs too, if the metrics take them, and afterwards resets this.
        gather = self.gather_function
        self.gather_function = lambda values: gather(send_to_device(values, _HOST))
        return super().evaluation_loop(*args, **kwargs)

    def _random_state_file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"rng_state_tvm_{self.args.process_index}.pth")

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        torch.save(module.get_rng_state(), self._random_state_file(output_dir))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        # A checkpoint from another device has none.
        if checkpoint is not None and (file := self._random_state_file(checkpoint)).exists():
            module.set_rng_state(torch.load(file, weights_only=True))


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with `args` from `Seq2SeqTrainingArguments`."""

    _arguments = Seq2SeqTrainingArguments
