"""transformers' training arguments, which choose the "tvm" device and join torchrun's processes."""

import datetime
import functools
import os

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from tvmcast._device import device
from tvmcast.runtime.errors import ArgumentError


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
        """Accelerate has no entry for the device. Its setup for CPUs is the one that uses gloo."""
        tvm = device()
        AcceleratorState._reset_state(reset_partial_state=True)
        state = PartialState(
            cpu=True,
            backend="gloo" if "LOCAL_RANK" in os.environ else None,
            timeout=datetime.timedelta(seconds=self.ddp_timeout),
        )
        state.device = tvm
        if self.fsdp and state.distributed_type is DistributedType.MULTI_CPU:
            # It shards only on a kind of accelerator, and then forgets which kind.
            state.distributed_type = DistributedType.MULTI_GPU
            # Its own barrier would then name a device for each rank.
            state.wait_for_everyone = torch.distributed.barrier
        self.distributed_state, self._n_gpu = state, 1
        return tvm


class Seq2SeqTrainingArguments(transformers.Seq2SeqTrainingArguments, TrainingArguments):
    """`transformers.Seq2SeqTrainingArguments`, for `tvmcast.huggingface.Seq2SeqTrainer`."""
