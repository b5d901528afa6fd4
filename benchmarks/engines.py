"""Each way of running a case, as a function from the case to its model's `forward`."""

import copy
import functools
from collections.abc import Callable

import peers
import torch
from models import Case
from peers import Forward

import tvmcast

SAMPLES = 16


def eager_autocast(case: Case, dtype: torch.dtype) -> Forward:
    return torch.autocast("cpu", dtype)(case.model.forward)


def ours(case: Case, precision: str, samples: int = 0) -> Forward:
    options = {"dynamic_shapes": case.dynamic_shapes, "calibration": case.others[:samples] or None}
    return tvmcast.compile(case.model, case.args, precision=precision, **options)


def on_device(case: Case) -> Forward:
    device = tvmcast.device()
    model = copy.deepcopy(case.model).to(device)
    return lambda *args: [result.cpu() for result in model(*(x.to(device) for x in args))]


def through_dynamo(case: Case, freeze: bool) -> Forward:
    return torch.compile(case.model, backend="tvmcast", options={"freeze": freeze})


def inductor(case: Case) -> Forward:
    torch._inductor.config.freezing = True
    return torch.compile(case.model, dynamic=bool(case.stream))


ENGINES: dict[str, Callable[[Case], Forward]] = {
    "eager": lambda case: case.model,
    "tvmcast": functools.partial(ours, precision="float32"),
    "tvmcast-fp16": functools.partial(ours, precision="float16"),
    "tvmcast-bf16": functools.partial(ours, precision="bfloat16"),
    "tvmcast-int8": functools.partial(ours, precision="int8"),
    "tvmcast-int4": functools.partial(ours, precision="int4"),
    "tvmcast-calibrated-int8": functools.partial(ours, precision="int8", samples=SAMPLES),
    "tvmcast-calibrated-int4": functools.partial(ours, precision="int4", samples=SAMPLES),
    "tvmcast-device": on_device,
    "tvmcast-dynamo": functools.partial(through_dynamo, freeze=False),
    "tvmcast-frozen": functools.partial(through_dynamo, freeze=True),
    "inductor": inductor,
    "onnxruntime": peers.onnx_runtime,
    "onnxruntime-int8": peers.onnx_runtime_int8,
    "openvino": peers.openvino,
    "openvino-fp16": peers.openvino_fp16,
    "openvino-bf16": functools.partial(peers.openvino, precision="bf16"),
    "openvino-int8": peers.openvino_int8,
    "autocast-bf16": functools.partial(eager_autocast, dtype=torch.bfloat16),
}


def runner(engine: str, case: Case) -> Callable[[], object]:
    return case.runner(ENGINES[engine](case))
