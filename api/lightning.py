"""`tvmcast.lightning.Strategy`: Lightning's Trainer on the "tvm" device."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer, accelerators, strategies
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision

from tvmcast._device import device, sync
from tvmcast.runtime.core import versions
from tvmcast.runtime.device import dynamic_sizes, module
from tvmcast.runtime.device.schemas import is_on_device
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat import pytree

__all__ = ["Strategy"]

_PRECISIONS: dict[str, Callable[[], Precision]] = {
    "32-true": Precision,
    "64-true": DoublePrecision,
    "bf16-mixed": lambda: MixedPrecision("bf16-mixed", device().type),
    "16-mixed": lambda: MixedPrecision("16-mixed", device().type),
    "bf16-true": functools.partial(HalfPrecision, "bf16-true"),
    "16-true": functools.partial(HalfPrecision, "16-true"),
}
_RANDOM_STATES = "tvm_rng_states"
_PRIVATE_NAMES = """_accelerator_connector._precision_flag
    _accelerator_connector.use_distributed_sampler"""


class _Accelerator(accelerators.Accelerator):
    """The "tvm" device. Each process has one, so `devices` counts the processes on a machine."""

    def setup_device(self, _: torch.device) -> None:
        device()

    def teardown(self) -> None:
        sync()

    def get_device_stats(self, _: object) -> dict[str, Any]:
        return module.memory_stats()

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if not str(devices).isdecimal():
            raise ArgumentError(f"devices must be a number of processes, got {devices!r}")
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [device()] * devices

    @staticmethod
    def auto_device_count() -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return device().type


def _run_alone(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a step as its own graph. Nothing reads its results, so batches would pile up."""
    sync()
    result = step(*args, **kwargs)
    sync()
    return result


class Strategy(strategies.DDPStrategy):
    """Trains on the device, in one process or in several under `DistributedDataParallel`.

    `precision` is one of Lightning's names. The other options are `DDPStrategy`'s.
    """

    def __init__(self, precision: str = "32-true", **options: Any) -> None:
        if precision not in _PRECISIONS:
            raise ArgumentError(
                f"unknown precision {precision!r}; the valid ones are {', '.join(_PRECISIONS)}"
            )
        device()
        plugin = _PRECISIONS[precision]()
        super().__init__(accelerator=_Accelerator(), precision_plugin=plugin, **options)
        self._resumed_state: torch.Tensor | None = None

    def setup(self, trainer: Trainer) -> None:
        versions.require("lightning", trainer, _PRIVATE_NAMES)
        # Lightning drops the Trainer's precision without a word when a strategy has one.
        asked = trainer._accelerator_connector._precision_flag
        if asked not in ("32-true", self.precision_plugin.precision):
            raise ArgumentError(f"give the precision to the strategy: Strategy({asked!r})")
        if self.world_size == 1:
            # It would reorder the data, as for several processes.
            trainer._accelerator_connector.use_distributed_sampler = False
        if "transformers" in sys.modules:
            from tvmcast.compiler.frontends.transformers import internals

            internals.leave_masks_unread()
        super().setup(trainer)
        self._resumed_state = None

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            super().setup_distributed()

    def configure_ddp(self) -> None:
        if self.world_size > 1:
            super().configure_ddp()

    def determine_ddp_device_ids(self) -> None:
        """Returns no ids, since Lightning would take them for CUDA devices."""

    def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
        batch = super().batch_to_device(*args, **kwargs)
        for leaf in pytree.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
            if isinstance(leaf, torch.Tensor) and is_on_device(leaf):
                dynamic_sizes.mark_batch(leaf)
        return batch

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        sync()
        return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return _run_alone(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return _run_alone(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return _run_alone(super().predict_step, *args, **kwargs)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        states = self.all_gather(module.get_rng_state())
        checkpoint[_RANDOM_STATES] = states.reshape(self.world_size, -1)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        states = checkpoint.get(_RANDOM_STATES, ())
        if self.global_rank < len(states):
            self._resumed_state = states[self.global_rank]

    def on_train_start(self) -> None:
        if self._resumed_state is not None:
            module.set_rng_state(self._resumed_state)
