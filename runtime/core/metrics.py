"""Counts of what tvmcast has done in this process, and why."""

import os
import threading
import warnings
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from tvmcast.runtime.core.origin import users_line
from tvmcast.runtime.errors import FallbackWarning, RecompileWarning, UnsupportedOpError

_KEPT_EVENTS = 256
_SUSPICIOUS_COMPILES = 8


class Event(NamedTuple):
    reason: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Metrics:
    """The counts of compiles, runs and fallbacks at one moment."""

    compiles: int
    """Graphs for which code was built."""
    cache_hits: int
    """Graphs whose code was found in memory or on disk."""
    executions: int
    """Graphs run on the device, under torch.compile or by an optimised module."""
    fallbacks: dict[str, int]
    """How often PyTorch ran each op for us."""
    compile_reasons: tuple[Event, ...]
    """The latest graphs that were not in memory, oldest first."""
    sync_reasons: tuple[Event, ...]
    """The latest evaluations of the device's pending work, oldest first."""

    def __repr__(self) -> str:
        lines = [
            f"{self.compiles} compiles, {self.cache_hits} cache hits, {self.executions} "
            f"executions, {sum(self.fallbacks.values())} fallbacks"
        ]
        for title, counts in (
            ("fallbacks", self.fallbacks),
            ("latest compiles", Counter(map(str, self.compile_reasons))),
            ("latest syncs", Counter(map(str, self.sync_reasons))),
        ):
            lines += [f"{title}:"] * bool(counts) + [f"{n:7}  {x}" for x, n in counts.items()]
        return "\n".join(lines)


_lock = threading.Lock()
_counts: Counter[str] = Counter()
_fallbacks: Counter[str] = Counter()
_compile_reasons: deque[Event] = deque(maxlen=_KEPT_EVENTS)
_sync_reasons: deque[Event] = deque(maxlen=_KEPT_EVENTS)
_compiles_by_line: Counter[tuple[str, int]] = Counter()
_warned: set[object] = set()
_strict = os.environ.get("TVMCAST_STRICT", "0") not in ("", "0")


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def metrics(*, reset: bool = False) -> Metrics:
    """What tvmcast has done in this process since it started, or since the last `reset`."""
    with _lock:
        snapshot = Metrics(
            _counts["compiles"],
            _counts["cache_hits"],
            _counts["executions"],
            dict(_fallbacks),
            tuple(_compile_reasons),
            tuple(_sync_reasons),
        )
        if reset:
            for record in (_counts, _fallbacks, _compile_reasons, _sync_reasons):
                record.clear()
    return snapshot


def set_strict(enabled: bool) -> None:
    """Makes an op that would fall back to PyTorch raise `UnsupportedOpError` instead."""
    global _strict
    _strict = bool(enabled)


def _is_first_time(subject: object) -> bool:
    known = len(_warned)
    _warned.add(subject)
    return len(_warned) > known


def count(name: str) -> None:
    with _lock:
        _counts[name] += 1


def note_sync(reason: str) -> None:
    event = Event(reason, *users_line())
    with _lock:
        _sync_reasons.append(event)


def note_reuse() -> None:
    """Counts a cache hit, which also makes up for one compile in the line's recompile count."""
    with _lock:
        _counts["cache_hits"] += 1
        if _compiles_by_line[line := users_line()]:
            _compiles_by_line[line] -= 1


def note_compile(reason: str, may_be_a_loop: bool = True) -> None:
    event = Event(reason, *users_line())
    with _lock:
        _compile_reasons.append(event)
        _compiles_by_line[event[1:]] += may_be_a_loop
        is_due = _compiles_by_line[event[1:]] >= _SUSPICIOUS_COMPILES and _is_first_time(event[1:])
    if is_due:
        message = (
            f"this line keeps recompiling: {_SUSPICIOUS_COMPILES} graphs so far, the last because "
            f"{reason}. Give each step the same ops and shapes; tvmcast.metrics() lists them all"
        )
        warnings.warn_explicit(message, RecompileWarning, event.file, event.line)


def note_fallback(op: str, reason: str, strict: bool = False) -> None:
    """Counts an op that PyTorch runs for us, or refuses it in strict mode."""
    if strict or _strict:
        raise UnsupportedOpError(f"{op} would fall back to PyTorch, and strict is on: {reason}")
    with _lock:
        _fallbacks[op] += 1
        is_first = _is_first_time(op)
    if is_first:
        message = f"{op} falls back to PyTorch on the CPU: {reason}"
        warnings.warn_explicit(message, FallbackWarning, *users_line())
