"""Brings an older artifact's manifest up to the current format."""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from tvmcast.runtime.core import symbolic
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import at_least

Document = dict[str, Any]


def _size(encoded: Any) -> symbolic.Size:
    return symbolic.from_json(encoded["size"]) if isinstance(encoded, dict) else encoded


def _bounds(graph: Document) -> list[Document]:
    """The conditions that keep a version 1 graph inside its tensors at sizes of 0 and 1."""
    shapes = [list(map(_size, node["shape"])) for node in graph["nodes"]]
    margins = [size + 1 for shape in shapes for size in shape]
    for node, shape in zip(graph["nodes"], shapes):
        if node["op"] == "slice":
            axis, start, step = (_size(node["attrs"][key]) for key in ("axis", "start", "step"))
            assert isinstance(axis, int)
            extent = shapes[node["args"][0]][axis]
            margins.append(symbolic.fits_in(extent, start, shape[axis], step))
    unproved = dict.fromkeys(margin for margin in margins if not at_least(margin, 1))
    return [
        {"text": f"{margin} > 0", "margin": symbolic.to_json(margin), "waived_by": []}
        for margin in unproved
    ]


def _from_version_1(manifest: Document, sections: Mapping[str, memoryview]) -> Document:
    plan, calls = manifest["plan"], len(manifest["plan"]["calls"])
    conditions = [
        condition if re.match(r"Ne\(", condition["text"]) else {**condition, "waived_by": []}
        for condition in manifest["conditions"]
    ]
    if manifest["example_sizes"]:
        conditions += _bounds(json.loads(zlib.decompress(sections["graph"]))["main"])
    return {
        **manifest,
        "plan": {**plan, "guards": [], "flops": [0] * calls, "results": [1] * calls},
        "constants": [spec["name"] for spec in plan["constants"]],
        "conditions": conditions,
        "graph_version": 1,
        "indices": [],
        "layouts": [],
        "other_functions": {},
    }


def _with_no_blocks(function: Document) -> Document:
    """Adds the empty `blocks` that a plan from before version 3 lacks."""
    return {**function, "plan": {**function["plan"], "blocks": []}}


def _generation_from_opening(old: Document) -> Document:
    """The first generators kept a decoder's opening tokens, and not the settings behind them."""
    settings, speech, opening = dict(old["settings"]), None, old["opening"]
    if opening:
        settings["decoder_start_token_id"] = opening[0][0]
    if opening[1:] and old["input"] == "input_features":
        forced = [None if choices[1:] else choices[0] for choices in opening[1:]]
        speech = {"forced": forced, "languages": {f"<{token}>": token for token in opening[1]}}
    elif opening[1:]:
        settings["forced_bos_token_id"] = opening[1][0]
    return {
        **{key: old[key] for key in ("input", "cache", "longest", "longest_input")},
        "is_causal": not opening,
        "only_scores": False,
        "settings": settings,
        "speech": speech,
        "longest_by_default": old["longest"],
        "padding": ["left", "right"] if opening else ["left", "inside"],
        "rope_switches": [],
        "rereads": False,
        "why_no_text": "the model came with no tokenizer",
    }


def _generation_from_version_2(old: Document) -> Document:
    settings = dict(old["settings"])
    if settings.get("num_beams", 1) > 1:
        # An unknown setting is refused, so these beams are not searched with other penalties.
        settings["beam_settings"] = "not saved: also pass length_penalty"
    return {"images": None, "is_resumable": True, **old, "settings": settings}


def migrated(manifest: Document, sections: Mapping[str, memoryview]) -> Document:
    """The manifest in today's format. Its `format_version` stays that of the file."""
    if "opening" in manifest.get("generation", {}):
        manifest = {**manifest, "generation": _generation_from_opening(manifest["generation"])}
    if "generation" in manifest and "is_resumable" not in manifest["generation"]:
        manifest = {**manifest, "generation": _generation_from_version_2(manifest["generation"])}
    if manifest["format_version"] == 1:
        manifest = _from_version_1(manifest, sections)
    if any(isinstance(x, int) for x in manifest.get("defaults", {}).values()):
        # Each was a number that fills a tensor like the first.
        like = manifest["inputs"][0]["name"], [0, 1]
        manifest = {
            **manifest,
            "defaults": {k: [x, *like] for k, x in manifest["defaults"].items()},
        }
    if manifest["format_version"] <= 2 and "plan" in manifest:
        others = {name: _with_no_blocks(x) for name, x in manifest["other_functions"].items()}
        manifest = {**_with_no_blocks(manifest), "other_functions": others}
    return manifest


def graphs_in(manifest: Document, sections: Mapping[str, memoryview]) -> dict[str, Document]:
    """The `graph` section, in today's ops."""
    graphs = json.loads(zlib.decompress(sections["graph"]))
    if manifest["graph_version"] == 1:
        return {
            name: _graph_from_version_1(graph, bool(manifest["gpu"]))
            for name, graph in graphs.items()
        }
    return graphs


def _graph_from_version_1(graph: Document, is_for_gpu: bool) -> Document:
    nodes: list[Document] = []
    numbers: list[int] = []
    for old in graph["nodes"]:
        node = {**old, "args": [numbers[at] for at in old["args"]]}
        if node["op"] == "attention":
            node["attrs"] = {**node["attrs"], "replaces": [False] * (len(node["args"]) - 3)}
        elif node["op"] == "gemm" and is_for_gpu:
            whole = {"shape": [1, *node["shape"]], "attrs": {**node["attrs"], "parts": 1}}
            nodes.append({**node, "op": "tiled_product", **whole})
            node = {**node, "op": "reshape", "args": [len(nodes) - 1], "attrs": {}}
        elif (
            node["op"] == "scatter"
            and node["attrs"]["combine"] in ("add", "mul")
            and node["dtype"] in HALVES
        ):
            nodes.append({**node, "dtype": "float32"})
            node = {**node, "op": "cast", "args": [len(nodes) - 1], "attrs": {}}
        elif node["op"] == "argsort":
            values = {
                "dtype": nodes[node["args"][0]]["dtype"],
                "further": [[node["shape"], "int64"]],
            }
            nodes.append({**node, "op": "sort", **values})
            node = {**node, "op": "item", "args": [len(nodes) - 1], "attrs": {"index": 1}}
        numbers.append(len(nodes))
        nodes.append(node)
    renumbered = {key: [numbers[at] for at in graph[key]] for key in ("params", "results")}
    return {**graph, "nodes": nodes, **renumbered}
