"""The precision policy: which ops run in 16 bits, or on 8-bit or 4-bit weights."""

from __future__ import annotations

import base64
import contextlib
import difflib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from tvmcast.runtime.core import atomic, backends, markup
from tvmcast.runtime.core.autocast_lists import CPU_RULES, GPU_RULES, rules_at
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.origin import Origin, users_line
from tvmcast.runtime.core.trials import Trial, trade_off
from tvmcast.runtime.errors import PolicyError, PolicyWarning

KV_CACHE = "kv_cache"
"""What an override calls the storing of a generator's keys and values."""
FORMAT_VERSION = 2
INTEGER_TIERS = ("int8", "int4")
_TIER_RULES = (*INTEGER_TIERS, "fp16")
_RULES = ("low", "fp32", "widest", "follow", *_TIER_RULES)
_STORAGE = ("weights", "operands", "activations")
_LOW_DTYPES = (*HALVES, *INTEGER_TIERS)
_PRECISIONS = ("float32", *_LOW_DTYPES)
_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_TARGETS = {
    "llvm": (CPU_RULES, "weights"),
    "cuda": (GPU_RULES, "activations"),
}
_LEVELS = ("O0", "OD", "O1", "O2")
_FIELDS = ("version", "dtype", "storage", "rules", "overrides")


def _choose(what: str, value: object, choices: Iterable[str]) -> str:
    spelled = str(value).strip().lower()
    if spelled not in map(str.lower, choices):
        raise PolicyError(f"unknown {what} {value!r}; the valid ones are {', '.join(choices)}")
    return spelled


def precision_name(precision: object, choices: tuple[str, ...] = _PRECISIONS) -> str:
    """The canonical name of a dtype that is given as a string or a torch dtype."""
    spelled = str(precision).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(spelled, spelled)
    return _choose("precision", name if name in choices else precision, choices)


def _names(origin: Origin) -> list[str]:
    """The names that a pattern can match: the op, the op in its module, and each outer module."""
    parts = origin.module.split(".")
    modules = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    return [origin.op, f"{origin.module}:{origin.op}", *modules]


def _matches(pattern: str, origin: Origin) -> bool:
    names = (*_names(origin), f"aten.{origin.op}", f"{origin.module}.")
    return any(fnmatchcase(name, pattern) for name in names if ":" in pattern or ":" not in name)


_warned: dict[Any, Any] = {}


def _checked_scales(scales: object) -> dict[str, tuple[float, ...]]:
    if not isinstance(scales, Mapping):
        raise PolicyError("'scales' must be an object with a list for each op")
    for name, values in scales.items():
        is_list = isinstance(values, list | tuple)
        if not is_list or not all(type(x) in (int, float) and 1e-6 <= x <= 1e6 for x in values):
            raise PolicyError(f"the scales of {name!r} must be numbers from 1e-6 to 1e6")
    return {name: tuple(map(float, values)) for name, values in scales.items()}


def _checked_moments(moments: object) -> dict[str, str]:
    if not isinstance(moments, Mapping):
        raise PolicyError("'moments' must be an object with a text for each op")
    for name, text in moments.items():
        with contextlib.suppress(TypeError, ValueError):
            values = np.frombuffer(base64.b64decode(text, validate=True), np.float16)
            if values.size and np.isfinite(values).all():
                continue
        raise PolicyError(f"the moments of {name!r} are damaged; delete them, or fit again")
    return dict(moments)


def _warn_of_typo(problem: str, typed: str, names: Iterable[str]) -> None:
    nearest = difflib.get_close_matches(typed, sorted(set(names)), 1, 0)
    advice = f"; the nearest name is {nearest[0]!r}" if nearest else ""
    warnings.warn_explicit(problem + advice, PolicyWarning, *users_line(), registry=_warned)


@dataclass(frozen=True, repr=False)
class Policy:
    """Plain data that says in which precision each op runs. Start from `Policy.default`."""

    dtype: str
    """What a "low" op gets: "float16", "bfloat16", "int8" or "int4"."""
    storage: str = "activations"
    """What is held in 16 bits: "weights", also the "operands" that meet them, or "activations"."""
    rules: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    """ATen op name to a rule, such as "low" or "fp32". "*" stands for the rest."""
    overrides: tuple[tuple[str, str], ...] = ()
    """(op name or module pattern, rule) pairs. The last one that matches wins."""
    reasons: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Why `fit_policy` added an override, by its pattern."""
    checks_overflow: bool = False
    """Whether an activation that overflows float16 raises. `fit_policy` turns it on."""
    scales: Mapping[str, tuple[float, ...]] = field(default_factory=dict, repr=False, hash=False)
    """By "module:op" or "module:depth", what each input channel is divided by to be quantised."""
    trials: tuple[Trial, ...] = field(default=(), repr=False, compare=False)
    """What `fit_policy` measured on the way, with this policy's own figures last. Not saved."""
    moments: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    """By "module:op", a summary of the inputs that `fit_policy` saw, to round the weights by."""

    def __post_init__(self) -> None:
        rules = {op: _choose(f"rule for {op!r}:", rule, _RULES) for op, rule in self.rules.items()}
        if not isinstance(self.checks_overflow, bool):
            raise PolicyError(
                f"checks_overflow must be true or false, got {self.checks_overflow!r}"
            )
        overrides = []
        for pattern, rule in self.overrides:
            if not isinstance(pattern, str):
                raise PolicyError(f"an override's pattern must be a string, got {pattern!r}")
            overrides.append((pattern, _choose(f"rule for {pattern!r}:", rule, _RULES)))
        object.__setattr__(self, "dtype", precision_name(self.dtype, _LOW_DTYPES))
        object.__setattr__(self, "storage", _choose("storage", self.storage, _STORAGE))
        object.__setattr__(self, "rules", MappingProxyType(rules))
        object.__setattr__(self, "overrides", tuple(overrides))
        object.__setattr__(self, "reasons", MappingProxyType(dict(self.reasons)))
        object.__setattr__(self, "scales", MappingProxyType(_checked_scales(self.scales)))
        object.__setattr__(self, "moments", MappingProxyType(_checked_moments(self.moments)))
        if self.dtype in INTEGER_TIERS and self.storage != "weights":
            raise PolicyError(f"the storage of an {self.dtype} policy must be 'weights'")
        if self.dtype in HALVES and "fp16" in self._rules_used():
            raise PolicyError(f"the rule 'fp16' is for integer policies; in {self.dtype} use 'low'")

    def _rules_used(self) -> set[str]:
        return {*self.rules.values(), *(rule for _, rule in self.overrides)}

    @property
    def _has_integers(self) -> bool:
        return not {self.dtype, *self._rules_used()}.isdisjoint(INTEGER_TIERS)

    @property
    def _has_nibbles(self) -> bool:
        return "int4" in {self.dtype, *self._rules_used()}

    def __reduce__(self) -> tuple[object, ...]:
        return Policy, (
            self.dtype,
            self.storage,
            dict(self.rules),
            self.overrides,
            dict(self.reasons),
            self.checks_overflow,
            dict(self.scales),
            self.trials,
            dict(self.moments),
        )

    @classmethod
    def default(
        cls, target: object = "llvm", dtype: object = "float16", level: str = "O1"
    ) -> Policy:
        """The policy that `target` uses for `dtype`.

        At level "O0" nothing is low, at "OD" only the ops on the low list are, at "O1" the others
        follow their inputs or the fp32 list, and at "O2" all but a few are low.
        """
        kind = getattr(getattr(target, "kind", None), "name", None) or str(target).partition(":")[0]
        backend = backends.known()[_choose("target", kind, backends.known())]
        name, level = precision_name(dtype, _LOW_DTYPES), _choose("level", level, _LEVELS)
        if backend.policy and name in HALVES and level == "o1":
            if not isinstance(own := backend.policy(name), Policy):
                raise PolicyError(f"the policy of the backend {kind!r} gave {own!r}, not a Policy")
            return own
        rules, storage = _TARGETS.get(backend.kind, _TARGETS["cuda"])
        if name in INTEGER_TIERS:
            rules, storage = _TARGETS["llvm"]
        return cls(str(dtype), storage, rules_at(level, rules))

    def override(
        self,
        *,
        fp32: Iterable[str] = (),
        low: Iterable[str] = (),
        fp16: Iterable[str] = (),
        int8: Iterable[str] = (),
        int4: Iterable[str] = (),
    ) -> Policy:
        """A copy in which the ops and modules that these patterns match get that rule."""
        given = {"low": low, "int4": int4, "int8": int8, "fp16": fp16, "fp32": fp32}
        added: list[tuple[str, str]] = []
        for rule, names in given.items():
            earlier = dict(added)
            for name in [names] if isinstance(names, str) else names:
                if name in earlier:
                    raise PolicyError(f"{name!r} cannot be both {rule} and {earlier[name]}")
                added.append((name, rule))
        return replace(self, overrides=(*self.overrides, *added), trials=())

    @property
    def _guards(self) -> bool:
        return self.checks_overflow and self.dtype == "float16"

    @property
    def _keeps_keys_wide(self) -> bool:
        rules = [rule for pattern, rule in self.overrides if _matches(pattern, Origin(KV_CACHE))]
        return rules[-1:] == ["fp32"]

    def _promoting(self, reasons: Mapping[str, str], rule: str = "fp32") -> Policy:
        return replace(self.override(**{rule: reasons}), reasons={**self.reasons, **reasons})

    def _decide(self, origin: Origin) -> tuple[str, str]:
        """The rule for an op, and the reason for it."""
        for pattern, rule in reversed(self.overrides):
            if _matches(pattern, origin):
                return rule, self.reasons.get(pattern) or f"override {pattern!r}"
        # An in-place op keeps its operand's dtype.
        unlisted = "follow" if origin.op.endswith("_") else self.rules.get("*", "follow")
        rule = self.rules.get(origin.op, unlisted)
        if rule == "follow":
            return rule, "follows its inputs"
        return rule, f"on the {rule} list" if origin.op in self.rules else f"{rule} unless listed"

    def _report_unmatched(self, origins: Iterable[Origin]) -> None:
        seen = {Origin(KV_CACHE), *(Origin(origin.op, origin.module) for origin in origins)}
        for pattern, _ in self.overrides:
            if not any(_matches(pattern, origin) for origin in seen):
                names = (name for origin in seen for name in _names(origin))
                _warn_of_typo(f"the override {pattern!r} matches no op or module", pattern, names)

    def _report_unknown(self, is_op: Callable[[str], bool]) -> None:
        for name in self.rules:
            if name != "*" and name not in CPU_RULES and not is_op(name):
                _warn_of_typo(f"the rule for {name!r} names no op", name, CPU_RULES)

    def _override_rows(self) -> list[tuple[str, str, str]]:
        return [(pattern, rule, self.reasons.get(pattern, "")) for pattern, rule in self.overrides]

    def __repr__(self) -> str:
        lines = [f"Policy: {self.dtype} {self.storage}, rules for {len(self.rules)} ops"]
        if self.overrides:
            lines.append(markup.text_table(["override", "rule", "reason"], self._override_rows()))
        return "\n".join([*lines, *map(str, self.trials[-1:])])

    def _repr_html_(self) -> str:
        rows = [(name, markup.chip(rule, rule), why) for name, rule, why in self._override_rows()]
        listed = {rule: [op for op in self.rules if self.rules[op] == rule] for rule in _RULES}
        return markup.page(
            markup.tag("p", "Policy: ", markup.chip(self.dtype, "low"), f" {self.storage}"),
            *[trade_off(self.trials)] * bool(self.trials),
            *[markup.html_table(["override", "rule", "reason"], rows)] * bool(rows),
            *(
                markup.folded([markup.chip(rule, rule), f"{len(ops)} ops"], ", ".join(sorted(ops)))
                for rule, ops in listed.items()
                if ops
            ),
        )

    def _document(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "dtype": self.dtype,
            "storage": self.storage,
            **({"checks_overflow": True} if self.checks_overflow else {}),
            "overrides": [
                {"match": match, "rule": rule, **({"reason": why} if why else {})}
                for match, rule, why in self._override_rows()
            ],
            "rules": dict(sorted(self.rules.items())),
            **({"scales": dict(self.scales)} if self.scales else {}),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy as JSON."""
        document = self._document() | ({"moments": dict(self.moments)} if self.moments else {})
        with atomic.replacing(path) as partial:
            partial.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Reads a policy that `save` wrote, or that a person edited."""
        data = Path(path).read_bytes()
        try:
            return _from_document(json.loads(data, object_pairs_hook=_fold_keys))
        except (ValueError, RecursionError) as error:
            raise PolicyError(f"{path} is not a valid policy file: {error}") from None


def _fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip().lower() in folded:
            raise PolicyError(f"the key {key!r} appears twice")
        # The names of modules, which are keys of "scales" and "moments", keep their case.
        folded[key if ":" in key else key.strip().lower()] = value
    return folded


def _require_keys(what: str, document: object, keys: tuple[str, ...], *optional: str) -> None:
    if not isinstance(document, dict):
        raise PolicyError(f"{what} must be an object with the keys {', '.join(keys)}")
    for key in document:
        _choose("key", key, (*keys, *optional))
    if missing := [key for key in keys if key not in document]:
        raise PolicyError(f"{what} lacks the key {missing[0]!r}")


def _from_document(document: Any) -> Policy:
    if isinstance(document, dict) and document.get("version", 1) not in (1, FORMAT_VERSION):
        raise PolicyError(
            f"its version is {document['version']!r}, and this tvmcast reads the numbers "
            f"1 to {FORMAT_VERSION}"
        )
    _require_keys("the policy", document, _FIELDS, "checks_overflow", "scales", "moments")
    if not isinstance(document["rules"], dict) or not isinstance(document["overrides"], list):
        raise PolicyError("'rules' must be an object and 'overrides' a list")
    for entry in document["overrides"]:
        _require_keys("an override", entry, ("match", "rule"), "reason")
    overrides = tuple((entry["match"], entry["rule"]) for entry in document["overrides"])
    reasons = {str(e["match"]): str(e["reason"]) for e in document["overrides"] if e.get("reason")}
    settings = document["dtype"], document["storage"], document["rules"]
    return Policy(
        *settings,
        overrides,
        reasons,
        document.get("checks_overflow", False),
        document.get("scales", {}),
        moments=document.get("moments", {}),
    )
