"""Builds ONNX models from ONNX's own text, and compares them with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import tvmcast

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def codes(dtype, *shape):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def model_of(text, opset=17, **weights):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    return model


def expected(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs)})


def assert_matches(compiled, model, *inputs):
    for ours, theirs in zip(compiled(*inputs), expected(model, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def reloaded(compiled, folder):
    compiled.save(folder / "model.tvmcast")
    return tvmcast.load(folder / "model.tvmcast")
