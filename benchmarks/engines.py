"""Each way of running a case, as a function from the case to a call without arguments."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from models import Case

import tvmcast

Run = Callable[[], Any]


def eager(case: Case) -> Run:
    return lambda: case.model(*case.args)


def eager_autocast(case: Case, dtype: torch.dtype) -> Run:
    return torch.autocast("cpu", dtype)(eager(case))


def ours(case: Case, precision: str) -> Run:
    compiled = tvmcast.compile(case.model, case.args, precision=precision)
    return lambda: compiled(*case.args)


def inductor(case: Case) -> Run:
    torch._inductor.config.freezing = True
    compiled = torch.compile(case.model, dynamic=False)
    return lambda: compiled(*case.args)


@contextlib.contextmanager
def _onnx_file(case: Case) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(case.model, case.args, path, verbose=False)
        yield path


def onnx_runtime(case: Case) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with _onnx_file(case) as path:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), case.args)}
    return lambda: session.run(None, feeds)


def openvino(case: Case) -> Run:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    with _onnx_file(case) as path:
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    feeds = [x.numpy() for x in case.args]
    return lambda: list(request.infer(feeds, share_inputs=True).values())


ENGINES: dict[str, Callable[[Case], Run]] = {
    "eager": eager,
    "tvmcast": functools.partial(ours, precision="float32"),
    "tvmcast-fp16": functools.partial(ours, precision="float16"),
    "tvmcast-bf16": functools.partial(ours, precision="bfloat16"),
    "inductor": inductor,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "autocast-fp16": functools.partial(eager_autocast, dtype=torch.float16),
    "autocast-bf16": functools.partial(eager_autocast, dtype=torch.bfloat16),
}
