"""The commands that take and give text: `generate`, `chat` and `serve`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvmcast
from tvmcast.cli.printing import printable
from tvmcast.runtime.errors import ArgumentError, TvmcastError

Options = argparse.Namespace
Report = dict[str, Any]


def _generator(path: Path) -> Any:
    if "generation" not in (model := tvmcast.load(path)).manifest:
        raise ArgumentError(f"{path} does not generate text; use run")
    return model


def _settings(options: Options) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "seed")
    given = {name: x for name in names if (x := getattr(options, name)) is not None}
    sampling = {**given, "do_sample": True} if given else {}
    return {**sampling, "max_new_tokens": options.max_new_tokens, **dict(options.set)}


def _chunks(generator: Any, prompt: object, options: Options) -> Iterable[str]:
    settings = _settings(options) | {"return_dict_in_generate": False}
    if (generator._generation["settings"] | settings).get("num_beams") in (None, 1):
        return generator.stream(prompt, **settings)
    return generator.generate([prompt], **settings)[:1]


def _opening(options: Options) -> list[dict[str, str]]:
    return [{"role": "system", "content": options.system}] if options.system else []


def _show(chunk: str) -> None:
    print(printable(chunk, also="\n\t"), end="", flush=True)


def generate(options: Options) -> Report:
    """continue a prompt, or answer it if the model has a chat template"""
    generator, prompt = _generator(options.artifact), options.prompt
    if options.system or (generator._text.is_for_chat and not options.raw):
        prompt = [*_opening(options), {"role": "user", "content": prompt}]
    chunks = _chunks(generator, prompt, options)
    if options.json:
        return {"text": "".join(chunks)}
    for chunk in chunks:
        _show(chunk)
    return {}


def chat(options: Options) -> Report:
    """talk with a model, a line at a time. /clear starts afresh, and Ctrl-D ends"""
    generator, messages = _generator(options.artifact), _opening(options)
    if not generator._text.is_for_chat:
        raise ArgumentError(f"{options.artifact} has no chat template; use generate")
    if is_typed := sys.stdin.isatty():
        import readline  # noqa: F401
    with contextlib.suppress(EOFError):
        while (line := input("> " * is_typed).strip()) not in ("/exit", "/quit"):
            if line == "/clear":
                messages = _opening(options)
            elif line:
                asked, answer = [*messages, {"role": "user", "content": line}], ""
                try:
                    # Ctrl-C ends only the answer.
                    with contextlib.suppress(KeyboardInterrupt):
                        for chunk in _chunks(generator, asked, options):
                            answer += chunk
                            _show("" if options.json else chunk)
                except TvmcastError as error:
                    if not is_typed:
                        raise
                    print("tvmcast: error:", printable(str(error)), file=sys.stderr)
                    continue
                _show("" if options.json else "\n")
                messages = [*asked, {"role": "assistant", "content": answer}]
    return {"messages": messages} if options.json else {}


def serve(options: Options) -> Report:
    """answer OpenAI's chat, completions, embeddings and models routes over HTTP"""
    try:
        from tvmcast.serving import server
    except ImportError as error:
        raise ArgumentError(f"serving needs {error.name}; install tvmcast[serve]") from None
    key = options.api_key or os.environ.get("TVMCAST_API_KEY")
    if not 0 <= options.port < 1 << 16:
        raise ArgumentError(f"--port: expected a number from 0 to 65535, got {options.port}")
    with server.listen(options.host, options.port, bool(key or options.no_api_key)) as listener:
        tvmcast.set_num_threads(options.threads)
        model: Any = tvmcast.load(options.artifact)
        if is_generator := model.manifest.get("generation", {}).get("input") == "input_ids":
            # A missing tokenizer should show now.
            model._text.encode("a")
            model.memory_budget = options.memory_budget or model.memory_budget
        if not (is_generator or hasattr(model, "encode")):
            raise ArgumentError(f"{options.artifact} neither generates from text nor encodes it")
        name, (host, port, *_) = options.name or options.artifact.stem, listener.getsockname()
        place = f"[{host}]" if ":" in host else host
        print(f"serving {printable(name)} at http://{place}:{port}/v1", file=sys.stderr, flush=True)
        server.serve(server.Server(model, name, key, not options.no_api_key), listener)
    return {}
