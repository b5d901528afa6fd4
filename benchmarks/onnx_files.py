"""Times a model from its ONNX files, beside the same model from PyTorch and ONNX Runtime.

Each case is written by both of PyTorch's exporters, and the files are kept in build/bench.
"""

import argparse
import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import results
import timing
import torch
from models import PRETRAINED, SEEDED, WIDER, Case, relative_error

import tvmcast

CASES = PRETRAINED | WIDER | SEEDED
PUBLISHED = ["minilm-128", "resnet-50", "lstm"]
EXPORTERS = {"dynamo": True, "torchscript": False}
FOLDER = Path(__file__).parent.parent / "build/bench/onnx"
LARGEST_ERROR = 1e-4


def exported(name: str, case: Case, exporter: str) -> Path:
    path = FOLDER / f"{name}-{exporter}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(case.model, case.args, path, dynamo=EXPORTERS[exporter])
    return path


def compare(
    path: Path, case: Case, from_torch: Callable[[], object] | None, rounds: int
) -> dict[str, float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), case.args)}
    ours = functools.partial(tvmcast.compile(path), *case.args[: len(feeds)])
    theirs = functools.partial(session.run, None, feeds)
    error = relative_error(list(ours()), list(map(torch.from_numpy, theirs())))
    if from_torch is None or not error <= LARGEST_ERROR:
        return {"error": error}
    own, *others = timing.in_turns([ours, from_torch, theirs], rounds)
    speeds = (timing.ratio(other, own) for other in others)
    return {"error": error, **dict(zip(("over from PyTorch", "over ONNX Runtime"), speeds))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=PUBLISHED, help=f"any of {list(CASES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--rounds", type=int, default=7, help="with 0, only the results are checked"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    for name in options.cases or CASES:
        case, from_torch = CASES[name](), None
        if options.rounds:
            from_torch = functools.partial(tvmcast.compile(case.model, case.args), *case.args)
        for exporter in EXPORTERS:
            try:
                path = exported(name, case, exporter)
            except Exception as error:
                print(f"PyTorch's {exporter} cannot export {name}: {error!s:.100}")
                continue
            figures = compare(path, case, from_torch, options.rounds)
            results.record("onnx", f"{name}, {exporter}", figures)


if __name__ == "__main__":
    main()
