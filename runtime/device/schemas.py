"""What the device needs to know about an op, read once from its schema."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvmcast.runtime.errors import DeviceError
from tvmcast.runtime.torch_compat import OpOverload, declaration, dispatcher
from tvmcast.runtime.torch_compat.naming import device_name

aten = torch.ops.aten
Op = OpOverload

# The numbers that these ops take are inputs of the graph. Each has a lowering of its own, because
# a decomposition would need the value.
_TAKE_NUMBERS = """add sub rsub mul div true_divide addcmul addcdiv lerp clamp clamp_min clamp_max
    eq ne lt le gt ge fill full masked_fill scalar_tensor floor_divide remainder fmod"""
# CUDA takes these from the host too.
_HOST_PARAMETERS = {"lengths", "input_lengths", "target_lengths", "batch_sizes"}
_OVERWRITING = "zero_ fill_ uniform_ normal_ bernoulli_ random_ exponential_"


def _parameters(op: Op) -> list[tuple[str, str]]:
    return [(p.name, str(p.type)) for p in declaration(op).arguments if not p.is_out]


def _functional_form(op: Op) -> Op | None:
    """The op that returns what `op` writes to its first or its `out` arguments."""
    name = op.overloadpacket.__name__
    base = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    kinds = [kind for _, kind in _parameters(op)]
    for packet in (getattr(aten, each, None) for each in (f"{base}_functional", base)):
        for overload in packet.overloads() if packet else ():
            other = getattr(packet, overload)
            is_same = [kind for _, kind in _parameters(other)] == kinds
            if is_same and not declaration(other).is_mutable:
                return other
    return None


class Schema:
    def __init__(self, op: Op) -> None:
        self.op, self.name = op, op.overloadpacket.__name__
        parameters = declaration(op).arguments
        self._names = [parameter.name for parameter in parameters]

        def keys(names: set[str]) -> frozenset[str | int]:
            return frozenset(k for at, n in enumerate(self._names) if n in names for k in (at, n))

        self.written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        self.outs = [parameter.name for parameter in parameters if parameter.is_out]
        self.fills_list = any(p.is_out and str(p.type) == "List[Tensor]" for p in parameters)
        self.is_in_place = not self.outs and self.written == self._names[:1] != []
        self.functional = op if not self.written else None
        if self.is_in_place or (self.written and self.written == self.outs):
            self.functional = _functional_form(op)
        self._takes_dtype = self.functional is not None and any(
            parameter.name == "dtype" and parameter.kwarg_only
            for parameter in declaration(self.functional).arguments
        )
        self.overwrites = self.name in _OVERWRITING.split()
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.lifts_numbers = self.name.removesuffix("_") in _TAKE_NUMBERS.split()
        scales = (p.name for p in parameters if p.kwarg_only and p.name in ("alpha", "value"))
        self.step_size = next(scales, "") if self.is_in_place and self.lifts_numbers else ""
        """The keyword by which an in-place op scales what it adds, if it has one."""
        self.tensor_parameters = keys({p.name for p in parameters if str(p.type) == "Tensor"})
        self.unwrapped_positions = [at for at in self.tensor_parameters if isinstance(at, int)]
        """The positions of tensor parameters for which the op does not accept a bare number."""
        if dispatcher.takes_numbers_as_tensors(self.name):
            self.unwrapped_positions = []
        index_lists = {p.name for p in parameters if str(p.type) == "List[Optional[Tensor]]"}
        self.host_parameters = keys(index_lists | _HOST_PARAMETERS)

    def functional_kwargs(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for the functional form. An `out` tensor becomes the dtype to sum in."""
        inputs = {name: value for name, value in kwargs.items() if name not in self.outs}
        is_single = len(self.outs) == 1 and not self.fills_list
        if is_single and self._takes_dtype and inputs.get("dtype") is None:
            inputs["dtype"] = kwargs[self.outs[0]].dtype
        return inputs

    def argument(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        at = self._names.index(name)
        return args[at] if at < len(args) else kwargs.get(name)

    def check_host_operand(self, key: str | int, tensor: torch.Tensor) -> None:
        name = self._names[key] if isinstance(key, int) else key
        is_number = tensor.ndim == 0 and name not in self.written
        if not (tensor.is_cpu and (is_number or key in self.host_parameters)):
            raise DeviceError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{the_device()} and {tensor.device}! (argument '{name}' of {self.name})"
            )


schema_of = functools.cache(Schema)


def check_device(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise DeviceError(
            f"invalid device ordinal: {device} does not exist, only {the_device()} does"
        )


the_device = functools.cache(lambda: torch.device(device_name(), 0))


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device == the_device()
