"""ONNX Runtime and OpenVINO, each set up as its own documentation advises."""

import contextlib
import io
import logging
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from models import Case, relative_error

# OpenVINO's converter and NNCF report their use to Intel unless they are told not to.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("NNCF_CI", "1")

Forward = Callable[..., Any]
_TRANSFORMER_KINDS = {"dinov2": "vit", "vit": "vit", "whisper": "bart", "gpt2": "gpt2"}


def _is_convolutional(case: Case) -> bool:
    return sum(isinstance(x, torch.nn.Conv2d) for x in case.model.modules()) > 2


def _feeds(args: tuple[torch.Tensor, ...]) -> dict[str, Any]:
    return {f"input{at}": x.numpy() for at, x in enumerate(args)}


def _export(case: Case, path: str, dynamo: bool) -> None:
    names, varying = list(_feeds(case.args)), {}
    if case.stream and dynamo:
        varying = {"dynamic_shapes": case.dynamic_shapes}
    elif case.stream:
        varying = {"dynamic_axes": {name: {0: "batch", 1: "length"} for name in names}}
    if not dynamo:
        # The optimiser's patterns are those of this exporter, and of attention spelled out.
        case.model.model.set_attn_implementation("eager")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(case.model, case.args, path, input_names=names, dynamo=dynamo, **varying)


def _fuse_transformer(case: Case, path: str) -> None:
    from onnxruntime.transformers import optimizer

    config = case.model.model.config
    kind = _TRANSFORMER_KINDS.get(config.model_type, "bert")
    fused = optimizer.optimize_model(path, kind, config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(path)


def _session(path: str) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda *args: session.run(None, _feeds(args))


def onnx_runtime(case: Case) -> Forward:
    """The fastest of: either exporter's file, as it is and after the transformer optimiser."""
    expected, candidates = case.model(*case.args), []
    for dynamo in (True, False):
        # Not every model takes every way.
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
            _export(case, path := f"{folder}/model.onnx", dynamo)
            candidates.append(_session(path))
            if not _is_convolutional(case):
                _fuse_transformer(case, path)
                candidates.append(_session(path))
    right = [x for x in candidates if relative_error(x(*case.args), expected) < 1e-4]
    times = timing.in_turns(list(map(case.runner, right)), 3, 0.1)
    return min(zip(right, times), key=lambda pair: statistics.median(pair[1]))[0]


def onnx_runtime_int8(case: Case) -> Forward:
    """Dynamic quantisation after the transformer optimiser, or static for convolutions."""
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = map(_feeds, case.others)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.remaining, None)

    # Without VNNI, full 8-bit weights saturate.
    settings = {
        "per_channel": True,
        "reduce_range": "vnni" not in Path("/proc/cpuinfo").read_text(),
    }
    with tempfile.TemporaryDirectory() as folder:
        plain, result = f"{folder}/plain.onnx", f"{folder}/int8.onnx"
        _export(case, plain, dynamo=False)
        if _is_convolutional(case):
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                plain, result, Reader(), activation_type=unsigned, **settings
            )
        else:
            _fuse_transformer(case, plain)
            quantization.quantize_dynamic(
                plain,
                result,
                ["MatMul", "Attention", "Gather", "EmbedLayerNormalization"],
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
                **settings,
            )
        return _session(result)


def _converted(case: Case) -> Any:
    """Straight from PyTorch, with static shapes unless they vary."""
    import openvino

    shapes = [[-1] * x.ndim if case.stream else list(x.shape) for x in case.args]
    return openvino.convert_model(case.model, example_input=case.args, input=shapes)


def _request(model: Any, precision: str) -> Forward:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda *args: list(request.infer([x.numpy() for x in args], share_inputs=True).values())


def openvino(case: Case, precision: str = "f32") -> Forward:
    return _request(_converted(case), precision)


def openvino_fp16(case: Case) -> Forward:
    """float16 weights and float32 arithmetic, as in our float16."""
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(_converted(case), path := f"{folder}/model.xml")
        return _request(path, "f32")


def openvino_int8(case: Case) -> Forward:
    """Calibrated by NNCF. What it leaves in floating point is float32, as with the others."""
    import nncf

    samples = nncf.Dataset([[x.numpy() for x in args] for args in case.others])
    kind = None if _is_convolutional(case) else nncf.ModelType.TRANSFORMER
    model = nncf.quantize(_converted(case), samples, model_type=kind, subset_size=len(case.others))
    return _request(model, "f32")
