"""The `tvmcast` command. Each subcommand imports only what it needs, and returns its report."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvmcast
from tvmcast.cli.conversing import chat, generate, serve
from tvmcast.cli.printing import printable
from tvmcast.cli.scripts import execute
from tvmcast.runtime.artifact import cache
from tvmcast.runtime.errors import ArgumentError, TargetError, TvmcastError
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.policy import precision_name

Options = argparse.Namespace
Report = dict[str, Any]
_INPUTS_HELP = "a .npy, .npz or .safetensors file, or NAME=FILE.npy"
_SET_HELP = "any other setting, such as num_beams=1, or bad_words_ids=null to turn one off"


def _protect_inputs(options: Options, tensors: Sequence[str], *others: str | Path | None) -> None:
    from tvmcast.cli import outputs, tensor_files

    paths = (path for _, path in map(tensor_files.name_and_path, tensors))
    outputs.protect([*others, *paths], options.output)


def _compile(options: Options) -> Report:
    """compile a .onnx or .pt2 file, a module:callable or a Hugging Face model to an artifact"""
    from tvmcast.cli import outputs, sources
    from tvmcast.compiler.backends import targets

    _protect_inputs(
        options,
        [*options.input, *options.sample],
        options.policy,
        *sources.files_named(options.source),
    )
    precision = tvmcast.Policy.load(options.policy) if options.policy else options.precision
    if advice := targets.resolve(options.target).missing_tools():
        raise TargetError(f"cannot save code for {options.target}: {advice}")
    if not options.output.parent.is_dir():
        raise ArgumentError(f"the folder {options.output.parent} does not exist")
    # The model's code may change the working folder.
    output = options.output.absolute()
    with outputs.protecting_model(output) as folders:
        found = sources.find(options.source, options.input, options.dynamic, options.revision)
        model, args, kwargs, shapes = found
        folders += sources.folders_of(model)
        sources.require_room(model, None if options.policy else precision_name(precision), output)
        shapes = sources.fixed_sizes(model, options.size) if options.size else shapes
        calls = [sources.arguments([path]) for path in options.sample]
        samples = [named or positional for positional, named in calls]
        calibration = samples or (None if options.quick else "auto")
        compiled = tvmcast.compile(
            model, args, kwargs, options.target, precision, shapes, calibration=calibration
        )
    compiled.save(output)
    return {"artifact": str(options.output), "bytes": output.stat().st_size}


def _fit_policy(options: Options) -> Report:
    """find the policy with the least precision within an error budget"""
    from tvmcast._compile import as_torch_model
    from tvmcast.cli import outputs, sources

    _protect_inputs(options, options.sample, options.start, *sources.files_named(options.source))
    policy, output = tvmcast.Policy, options.output.absolute()
    start = (
        policy.load(options.start)
        if options.start
        else policy.default(options.target, options.precision)
    )
    with outputs.protecting_model(output) as folders:
        source = sources.find(options.source, options.sample[:1], [], options.revision)
        folders += sources.folders_of(source.model)
        if source.args is None:
            raise ArgumentError(f"{options.source} comes with no inputs; give them with --sample")
        calls = [sources.arguments([path]) for path in options.sample] or [
            (source.args or (), source.kwargs or {})
        ]
        model = as_torch_model(source.model)
        names = sources.names_of(model)
        samples = [names.by_name(args, kwargs) if kwargs else args for args, kwargs in calls]
        fitted = tvmcast.fit_policy(model, samples, options.max_error, start)
    fitted.save(output)
    promoted = [{"match": match, "reason": reason} for match, reason in fitted.reasons.items()]
    return {"policy": str(options.output), "promoted": promoted}


def _specs(manifest: Report, key: str) -> list[TensorSpec]:
    return list(map(TensorSpec.from_json, manifest.get(key, ())))


def _described(name: str, shape: Sequence[object], dtype: str) -> Report:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return {"name": name, "dtype": dtype, "shape": sizes}


def _given_inputs(manifest: Report, arguments: Sequence[str]) -> list[Any]:
    from tvmcast.cli import tensor_files

    unnamed, named = tensor_files.read(arguments)
    names = [spec["name"] for spec in manifest["inputs"]]
    left = [name for name in names if name not in named]
    if len(left) != len(unnamed) or not named.keys() <= set(names):
        given = [*named, *[f"{len(unnamed)} unnamed"] * bool(unnamed)]
        raise ArgumentError(
            f"expected the inputs {', '.join(names)}; got {', '.join(given) or 'none'}"
        )
    named.update(zip(left, unnamed))
    return [named[name] for name in names]


def _loaded(path: Path) -> Any:
    if "generation" in (model := tvmcast.load(path)).manifest:
        raise ArgumentError(f"{path} generates text; use generate")
    return model


def _setting(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=JSON, got {text!r}") from None


def _run(options: Options) -> Report:
    """run an artifact on tensors from files"""
    from tvmcast.cli import tensor_files

    _protect_inputs(options, options.inputs + options.input, options.artifact)
    model = _loaded(options.artifact)
    _, results = model._run(_given_inputs(model.manifest, options.inputs + options.input))
    named = {spec["name"]: array for spec, array in zip(model.manifest["outputs"], results)}
    if options.output:
        tensor_files.write(options.output, named)
    return {"outputs": [_described(name, x.values.shape, x.dtype) for name, x in named.items()]}


def _inspect(options: Options) -> Report:
    """check an artifact and describe it, without loading its code"""
    from tvmcast.runtime.artifact import loading

    with loading.reading(options.artifact) as contents:
        if options.output:
            from tvmcast.cli import drawing

            _protect_inputs(options, (), options.artifact)
            drawing.picture_of(contents, options.function).save(options.output)
        manifest = contents.manifest
        return {
            "format_version": manifest["format_version"],
            "versions": {**manifest["versions"], "abi": manifest["abi"]},
            "target": manifest["target"]["name"],
            "features": manifest["target"]["features"],
            "obstacle": loading.obstacle(manifest),
            "precision": manifest["policy"]["dtype"] if manifest["policy"] else "float32",
            "sizes": [
                dict(
                    zip(
                        ("name", "min", "max"),
                        (name, *manifest.get("ranges", {}).get(name, (0, None))),
                    )
                )
                for name in manifest["example_sizes"]
            ],
            "conditions": [condition["text"] for condition in manifest.get("conditions", ())],
            "functions": list(manifest["sections"])
            if "script" in manifest
            else ["main", *manifest["other_functions"]],
            **{
                key: [_described(*spec) for spec in _specs(manifest, key)]
                for key in ("inputs", "outputs", "state")
            },
            "bytes": {name: section["size"] for name, section in manifest["sections"].items()},
        }


def _bench(options: Options) -> Report:
    """time an artifact, on the given inputs or else on made-up ones"""
    from tvmcast.cli import bench, tensor_files

    tvmcast.set_num_threads(options.threads)
    model, given = tvmcast.load(options.artifact), options.inputs + options.input
    if "generation" in model.manifest:
        unnamed, named = tensor_files.read(given)
        report = bench.generation(model, [*unnamed, *named.values()], options.runs)
    else:
        inputs = _given_inputs(model.manifest, given) if given else None
        report = bench.calls(model, inputs, options.runs)
    return report | {"threads": tvmcast.get_num_threads()}


def _bundle(options: Options) -> Report:
    """write a folder that runs an artifact with only NumPy, or from C"""
    from tvmcast.runtime.artifact.bundle import bundle

    if options.output and options.folder:
        raise ArgumentError(
            f"a bundle holds one artifact and is one folder, so {options.folder} is one too many"
        )
    folder = options.output or options.folder
    if folder is None:
        raise ArgumentError("name the folder to write, with --output")
    bundle(options.artifact, folder, options.packages)
    nbytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return {"bundle": str(folder), "bytes": nbytes}


def _cache(options: Options) -> Report:
    """show or clear the disk cache"""
    if options.action == "clear":
        cache.shrink(0)
    entries = cache.entries()
    return {
        "folder": str(cache.folder()),
        "entries": len(entries),
        "bytes": sum(entry.nbytes for entry in entries),
        "capacity_bytes": cache.capacity(),
        "obstacle": cache.obstacle(),
    }


def _doctor(_: Options) -> Report:
    """say which targets can be built, saved and run here"""
    import torch
    import tvm

    from tvmcast.compiler.backends import targets

    found = []
    for target in map(targets.resolve, targets.names()):
        advice, obstacle = target.missing_tools(), target.obstacle()
        builds = target.kind == "llvm" or not advice
        abilities = {"builds": builds, "saves": not advice, "runs": not obstacle}
        notes = [obstacle, advice and f"to {'save' if builds else 'build'}, {advice}"]
        found.append({"name": target.name, **abilities, "note": "; ".join(filter(None, notes))})
    versions = {"tvmcast": tvmcast.__version__, "tvm": tvm.__version__, "torch": torch.__version__}
    return {"versions": versions, "targets": found, "cache": str(cache.folder())}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvmcast", description=tvmcast.__doc__)
    parser.add_argument("--version", action="version", version=f"tvmcast {tvmcast.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Options], Report]) -> Callable[..., object]:
        name = run.__name__.removeprefix("_").replace("_", "-")
        add = (
            sub := commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        ).add_argument
        sub.set_defaults(run=run)
        add("--json", action="store_true", help="print the report as JSON")
        if run in (_run, generate, chat, serve, _inspect, _bench, _bundle):
            add("artifact", type=Path)
        if run in (_run, _bench):
            add("inputs", nargs="*", metavar="INPUT", help=_INPUTS_HELP)
        if run in (_run, _bench, _compile):
            add("-i", "--input", action="append", default=[], help=_INPUTS_HELP)
        if run in (_compile, _fit_policy):
            add("--revision", help="a branch, tag or commit of a model on Hugging Face's hub")
        return add

    add = command(_compile)
    add(
        "source",
        help="model.onnx, model.pt2, module:callable, file.py:callable, or a name or folder",
    )
    add("-o", "--output", type=Path, required=True)
    add("--target", default="llvm")
    add("--precision", default="float32")
    add("--policy", type=Path, help="a policy file, in place of --precision")
    add("--sample", action="append", default=[], help="one call's inputs, to calibrate with")
    add("--quick", action="store_true", help="a language model writes no samples for int4")
    add("--dynamic", action="append", default=[], metavar="INPUT:AXIS=NAME[:MIN..MAX]")
    add("--size", action="append", default=[], metavar="NAME=NUMBER", help="fixes an ONNX size")
    add = command(_fit_policy)
    add("source", help="as for compile")
    add("-o", "--output", type=Path, required=True)
    add("--max-error", type=float, required=True)
    add("--sample", action="append", default=[], help="a file that holds one call's inputs")
    add("--target", default="llvm", help="whose default policy to start from")
    add("--precision", default="float16")
    add("--start", type=Path, help="a policy file, in place of --target and --precision")
    command(_run)("-o", "--output", type=Path, help="a .npy, .npz or .safetensors file")
    for run in (chat, generate):
        add = command(run)
        add("--max-new-tokens", type=_positive, default=1024 if run is chat else 256)
        add("--system", help="a system message, for a chat model")
        for flag, kind in (("temperature", float), ("top-k", int), ("top-p", float), ("seed", int)):
            add(f"--{flag}", type=kind, help="turns sampling on")
        add(
            "--set", type=_setting, action="append", default=[], metavar="NAME=JSON", help=_SET_HELP
        )
    add("prompt")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add = command(serve)
    add("--host", default="127.0.0.1", help="any but loopback needs an API key, or --no-api-key")
    add("--port", type=int, default=8000, help="0 takes any that is free")
    add(
        "--api-key", help="what clients must send. TVMCAST_API_KEY keeps it out of the process list"
    )
    add("--no-api-key", action="store_true", help="serve anyone who can reach the port")
    add("--name", help="the model's name in replies. The default is the file's")
    add("--memory-budget", type=_positive, metavar="BYTES", help="for the state of all sequences")
    add("--threads", type=_positive)
    add = command(_inspect)
    add("--graph", dest="output", type=Path, metavar="FILE", help="draws it, as .svg or .html")
    add("--function", default="main", help="which one to draw, such as a generator's token")
    add = command(_bench)
    add("--runs", type=_positive)
    add("--threads", type=_positive)
    add = command(_bundle)
    add("folder", type=Path, nargs="?")
    add("-o", "--output", type=Path, help="the folder to write")
    add("--packages", type=Path, help="where TVM's wheels for another machine are installed")
    command(_cache)("action", nargs="?", choices=("info", "clear"), default="info")
    command(_doctor)
    sub = commands.add_parser("exec", help=execute.__doc__, description=execute.__doc__)
    sub.set_defaults(run=execute)
    sub.add_argument("--target", help="the hardware behind the device")
    sub.add_argument("--name", help="the device's name. The default is tvm")
    sub.add_argument("--keep-cuda", action="store_true", help='do not take "cuda" for the device')
    sub.add_argument("script", nargs=argparse.PARSER, help="a Python file, and its own arguments")
    return parser


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_as_text(item)}" for key, item in value.items() if item != "")
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return "".join(f"\n  {_as_text(item)}" for item in value)
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "none"}[value]
    return printable(str(value))


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.run is execute:
            return execute(options)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                "warning:", message, file=sys.stderr
            )
            report = options.run(options)
    except KeyboardInterrupt:
        return 130
    except (TvmcastError, OSError) as error:
        if os.environ.get("TVMCAST_TRACEBACK"):
            raise
        print("tvmcast: error:", printable(str(error), also="\n\t"), file=sys.stderr)
        return 1
    lines = (f"{key}: {_as_text(value)}" for key, value in report.items() if value != [])
    print(json.dumps(report, indent=2) if options.json else "\n".join(lines))
    return 0
