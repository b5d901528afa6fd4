"""Runs ONNX's node tests through `tvmcast.onnx_backend`, and counts the outcomes.

    python tests/support/onnx_conformance.py [--only PATTERN]

The tests are those of the default domain whose tensors have types that NumPy and PyTorch share,
without the copies in which ONNX has expanded an operator into its definition.
"""

import argparse
import collections
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tvmcast
from tvmcast import onnx_backend

TYPES = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 FLOAT16 BFLOAT16 FLOAT DOUBLE"


def cases():
    types = {getattr(onnx.TensorProto, name) for name in TYPES.split()}
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases(None)
    return [
        case
        for case in collected
        if "expanded" not in case.name
        for graph in [case.model.graph]
        if all(node.domain in ("", "ai.onnx") for node in graph.node)
        and all(x.type.tensor_type.elem_type in types for x in (*graph.input, *graph.output))
    ]


def as_arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in values
    ]


def check(case):
    """Compares as ONNX's runner does, with the test's own tolerances."""
    prepared = onnx_backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        outputs = prepared.run(as_arrays(inputs))
        Runner.assert_similar_outputs(as_arrays(expected), outputs, case.rtol, case.atol)


def outcome(case):
    try:
        check(case)
    except tvmcast.UnsupportedOpError as error:
        return "refused", error
    except AssertionError as error:
        return "wrong", error
    except Exception as error:
        return "failed", repr(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that a test's name must contain")
    pattern, counts = parser.parse_args().only, collections.Counter()
    for case in (case for case in cases() if re.search(pattern, case.name)):
        kind, detail = outcome(case)
        counts[kind] += 1
        if detail:
            print(kind, case.name, " ".join(str(detail).split())[:300], flush=True)
    print(dict(counts))
    return bool(counts["wrong"] + counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
