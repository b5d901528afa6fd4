"""What `calibration=` means, at every entrance alike."""

import contextlib
import functools
import glob
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from tvmcast.compiler.build import copy_on_host
from tvmcast.compiler.frontends.transformers import is_sentence_model, language_model_in
from tvmcast.compiler.precision import ladders, samples
from tvmcast.compiler.precision.calibration import calibrate
from tvmcast.compiler.progress import Progress
from tvmcast.compiler.rounded import RoundedWeights
from tvmcast.runtime.core.origin import users_line
from tvmcast.runtime.errors import ArgumentError, CaptureError, PolicyWarning, UnsupportedOpError
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import pytree

Calibration: TypeAlias = Literal["auto"] | Iterable[Any] | None
# A backward pass holds all the weights in float32, and their gradients.
_MOST_SURVEYED, _SURVEYED_SAMPLES = 1 << 29, 4


class Rounding(NamedTuple):
    """All that decides a model's numbers, beside the model."""

    policy: Policy | None
    rounded: RoundedWeights | None = None


def checked(calibration: Calibration) -> Any:
    """None, "auto" or a list."""
    if calibration is None or (isinstance(calibration, str) and calibration == "auto"):
        return calibration
    if isinstance(calibration, str) or not isinstance(calibration, Iterable):
        raise ArgumentError(
            f'calibration: expected "auto", None or a list of samples, got {calibration!r:.40}'
        )
    return samples.listed(calibration, "calibration")


def _calibrated(
    model: Any, given: list[Any], policy: Policy, progress: Progress, path: str = ""
) -> Rounding:
    calls = samples.as_calls(given)
    traces = samples.traces_for(model, calls, progress)
    size = sum(x.numel() for x in traces[0].functions["main"].lowered.weights)
    # A language model's speed is that of reading its weights, so it gets no more bits.
    if policy.dtype == "int4" and size <= _MOST_SURVEYED and not language_model_in(model):
        inputs = samples.inputs_by_trace(traces, calls[:_SURVEYED_SAMPLES])
        # PyTorch has no derivative for some ops.
        with contextlib.suppress(RuntimeError):
            policy = ladders.with_more_bits(policy, inputs, progress)
    sources = samples.sources_of(traces, calls, policy, path)
    return Rounding(policy, calibrate(sources, RoundedWeights(), progress))


def rounding_for(
    model: Any,
    policy: Policy | None,
    calibration: Calibration,
    progress: Progress,
    processor: object = None,
    generator: Any = None,
) -> Rounding:
    """`generator` is what `generators.trace` gave for a CPU, if that is at hand."""
    given = checked(calibration)
    if not (policy and policy._has_integers):
        return Rounding(policy)
    has_samples = isinstance(given, list)
    if is_sentence_model(model) and has_samples:
        from tvmcast.compiler.frontends.transformers import sentences

        with sentences.called_on(model, given) as (chain, calls):
            chosen, rounded = _calibrated(chain, calls, policy, progress)
        assert chosen
        # Under `optimize` the same layers have no chain around them.
        added = dict(chosen.overrides[len(policy.overrides) :])
        reasons = {f"*{name.removeprefix('model.')}": chosen.reasons[name] for name in added}
        return Rounding(policy._promoting(reasons, "int8"), rounded)
    if found := language_model_in(model):
        if isinstance(model, torch.nn.Module) and (twin := copy_on_host(model)) is not model:
            given = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, given)
            return rounding_for(twin, policy, given, progress, processor)
        return _for_language_model(model, *found, policy, given, progress, processor, generator)
    return _calibrated(model, given, policy, progress) if has_samples else Rounding(policy)


def _for_language_model(
    model: Any,
    path: str,
    writer: Any,
    policy: Policy,
    given: Any,
    progress: Progress,
    processor: object,
    generator: Any,
) -> Rounding:
    from tvmcast.compiler.frontends.transformers import scales, writing

    quick, measured = policy, functools.cache(lambda: scales.measured(writer, progress))
    # Channel scales help activations and nearest codes, but 4-bit codes with feedback lose more.
    if not (policy.scales or policy.moments or (isinstance(given, list) and policy._has_nibbles)):
        prefix = glob.escape(f"{path}.") if path else ""
        quick = replace(policy, scales={prefix + name: x for name, x in measured().items()})
    if isinstance(given, list):
        calls = writing.as_calls(writer, given, processor) if writer is model else given
        return _calibrated(model, calls, quick, progress)
    if given and policy._has_nibbles and not policy.moments:
        try:
            plain = replace(Policy.default("llvm", "int4"), scales=measured())
            written = writing.samples_by(writer, processor, generator, plain, progress)
            return _calibrated(
                writer, writing.as_calls(writer, written, None), policy, progress, path
            )
        except (CaptureError, UnsupportedOpError, ArgumentError) as error:
            message = f"the weights are not calibrated, as the model wrote no samples: {error}"
            warnings.warn_explicit(message, PolicyWarning, *users_line())
    return Rounding(quick)
