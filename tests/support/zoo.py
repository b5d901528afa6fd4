"""Runs tiny seeded models of many families under `optimize`, against eager, at two sizes.

Each family's result is kept in build/zoo, so a run goes on where the last one stopped. Once every
family has a result, docs/models.md is written.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import re
import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple

import torch
import transformers
from checks import ROOT, assert_same
from torch.utils import _pytree as pytree
from zoo_models import FAMILIES, GROUPS, inputs_for, new_model

import tvmcast
from tvmcast.runtime.errors import FallbackWarning

RESULTS, PAGE = ROOT / "build" / "zoo", ROOT / "docs" / "models.md"
WHOLE, PIECES, EAGER, SLOW, WRONG, FAILS = (
    "compiles whole",
    "runs in pieces",
    "runs in PyTorch",
    "takes too long",
    "is wrong",
    "fails",
)
_NEW_TOKENS, _SLACK = 5, 10
_GREEDY = {"do_sample": False, "min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
_GREEDY |= {"num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
# A tied embedding with random weights would repeat one token.
_GREEDY |= {"no_repeat_ngram_size": 1}


class Result(NamedTuple):
    outcome: str
    reason: str = ""


def outputs(model, inputs):
    """Every tensor that the model returns, or the tokens that it generates with their logits."""
    if isinstance(model, transformers.GenerationMixin) and "CTC" not in type(model).__name__:
        result = model.generate(**inputs, **_GREEDY)
        return [torch.stack(result["logits"]), result["sequences"]]
    return [x for x in pytree.tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor)]


def _one_line(text):
    text = re.sub(r"/\S*/(?=\w+\.py)", "", " ".join(str(text).split()))
    return text.removesuffix(". The modules inside it are compiled one by one")[:300]


@torch.no_grad()
def examine(name, optimize=tvmcast.optimize):
    model = new_model(name)
    calls = [inputs_for(name, model, is_second) for is_second in (False, True)]
    expected = [outputs(model, inputs) for inputs in calls]
    for first, *_ in expected:
        assert first.isfinite().all() and first.abs().mean() > 1e-3, "eager would hide an error"
    model = optimize(model)
    tvmcast.metrics(reset=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        actual = [outputs(model, inputs) for inputs in calls]
    try:
        assert_same(actual, expected, _SLACK)
    except AssertionError as error:
        return Result(WRONG, _one_line(error))
    counts = tvmcast.metrics()
    if counts.executions and not counts.fallbacks:
        return Result(WHOLE)
    reasons = [x.message for x in caught if x.category is FallbackWarning]
    reason = (
        _one_line(reasons[0]).replace(" falls back to PyTorch on the CPU", "") if reasons else ""
    )
    return Result(PIECES if counts.executions else EAGER, reason)


def _send_result(name, pipe):
    try:
        pipe.send(examine(name))
    except Exception as error:
        pipe.send(Result(FAILS, _one_line(f"{type(error).__name__}: {error}")))
        raise


def examine_apart(name, seconds):
    """Examines a family in a process of its own, which may crash or be stopped."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_send_result, args=(name, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else Result(SLOW, f"over {seconds} seconds")
    except EOFError:
        return Result(FAILS, "the process crashed")
    finally:
        child.join(1)
        child.kill()


def page(results):
    versions = {x: importlib.metadata.version(x) for x in ("transformers", "diffusers")}
    whole = [name for name, result in results.items() if result.outcome == WHOLE]
    lines = [
        "# Models",
        "",
        "tvmcast has no code for any architecture, so a family that is not here may work as well.",
        f"Of these {len(results)}, {len(whole)} compile whole under [`optimize`](optimize.md). "
        "`make zoo` writes this page.",
        "",
        "Each is a tiny model with seeded weights, from "
        + " or ".join(f"{library} {version}" for library, version in versions.items())
        + ". It runs in float32 on",
        "one row, and on three longer rows with padding or larger images. Every output is compared",
        f"with eager PyTorch's. For a model that generates, those are {_NEW_TOKENS} greedy tokens "
        "and their logits.",
        "",
        "## Compiled whole",
        "",
        "No call falls back to PyTorch.",
        "",
        "| Kind | Families |",
        "|---|---|",
    ]
    for group in GROUPS:
        names = (f"`{name}`" for name in whole if FAMILIES[name] == group)
        lines.append(f"| {group} | {', '.join(names)} |")
    if len(whole) < len(results):
        lines += [
            "",
            "## The others",
            "",
            "A model that [runs in pieces](optimize.md#when-it-is-not-one-graph) "
            "gives eager's results too.",
            "",
            "| Family | Result | Why |",
            "|---|---|---|",
        ]
    for name, (outcome, reason) in results.items():
        if outcome != WHOLE:
            reason = re.sub(r"([|<*_])", r"\\\1", reason)
            lines.append(f"| `{name}` | {outcome.capitalize()} | {reason} |")
    return "\n".join(lines) + "\n"


def _kept():
    paths = {name: RESULTS / f"{name}.json" for name in FAMILIES}
    return {k: Result(*json.loads(x.read_text())) for k, x in paths.items() if x.exists()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default, all that have no result yet")
    parser.add_argument("--failed", action="store_true", help="and all that did not compile whole")
    parser.add_argument("--seconds", type=int, default=300, help="the limit for each family")
    options = parser.parse_args()
    if unknown := set(options.families) - FAMILIES.keys():
        parser.error(f"unknown families {sorted(unknown)}; there are {', '.join(FAMILIES)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    # Imported once here, and not in each child.
    importlib.import_module("tvmcast.compiler.frontends.transformers.extending")
    importlib.import_module("transformers.models.llama.modeling_llama")
    done = {k for k, x in _kept().items() if x.outcome == WHOLE or not options.failed}
    for name in options.families or [name for name in FAMILIES if name not in done]:
        start, result = time.perf_counter(), examine_apart(name, options.seconds)
        (RESULTS / f"{name}.json").write_text(json.dumps(result))
        print(
            f"{name} {result.outcome} ({time.perf_counter() - start:.0f} s)",
            result.reason,
            flush=True,
        )
    results = _kept()
    print(dict(outcomes := Counter(result.outcome for result in results.values())))
    if len(results) == len(FAMILIES):
        PAGE.write_text(page(results))
    return bool(outcomes[WRONG] or outcomes[FAILS])


if __name__ == "__main__":
    sys.exit(main())
