"""Calls a generator's functions: `main` on a run of a prompt, and `token` or `batch` after it."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.dispatch import Dispatcher
from tvmcast.runtime.execution.gpu.tensor import GpuTensor
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.model import Run
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.generation.drafts import SHORTEST_RUN
from tvmcast.runtime.generation.sequence import Sequence
from tvmcast.runtime.generation.state import KeysSpec, State, most_bytes, spec_from
from tvmcast.runtime.generation.step import Step, step_shapes

RUN = 512
"""A prompt is read in runs of at most this many tokens, which bounds the memory between kernels."""
_NUMPY = np.empty(0)


class Runner:
    """docs/artifacts.md describes `generation`."""

    def __init__(
        self, instance: Instance, interfaces: Mapping[str, Interface], generation: Mapping[str, Any]
    ) -> None:
        self._instance, self._specs = instance, list(map(spec_from, generation["cache"]))
        self._counts = collections.Counter(self._specs)
        self._switches, self._in_runs = generation["rope_switches"], generation["is_resumable"]
        self._dtype = instance.program.functions["main"].plan.outputs[0].dtype

        def steps(*prefixes: str) -> Dispatcher[Step]:
            found = (
                Step(k, x, self._specs) for k, x in interfaces.items() if k.startswith(prefixes)
            )
            return Dispatcher((step, step.constraints) for step in found)

        self._main, self._token, self._batch = (
            steps("main", "small"),
            steps("token"),
            steps("batch"),
        )
        self._finds_best = generation["is_causal"] and interfaces["token"].outputs > 1
        """Whether `token` also gives the best token and its score, as it does on a GPU."""
        batch = interfaces.get("batch")
        self._batch_takes = [spec.name for spec in batch.constraints.inputs] if batch else []
        self.has_only_keys = all(isinstance(spec, KeysSpec) for spec in self._specs)
        self.trims = all(isinstance(spec, KeysSpec) and not spec.window for spec in self._specs)
        """Whether a state can go on from any of its positions."""

    def most_bytes(self, length: int) -> int:
        """What the state of a sequence of `length` tokens can take."""
        return sum(count * most_bytes(spec, length, RUN) for spec, count in self._counts.items())

    def _has_first_table(self, length: int) -> bool:
        """A step's last position picks the rotary table for all of its tokens."""
        return length <= min(self._switches, default=math.inf)

    def is_plain(self, sequence: Sequence, more: int = 0) -> bool:
        """Whether its state follows from its tokens alone, however they are cut into runs."""
        placed, length = sequence.placed, len(sequence.tokens) + more
        has_images = placed and (placed.types or placed.features[0].size)
        is_text = sequence.source is None and not has_images
        return is_text and self._in_runs and self._has_first_table(length)

    def can_batch(self, sequence: Sequence) -> bool:
        return bool(self._batch_takes) and self._has_first_table(len(sequence.tokens))

    def _step(
        self, steps: Dispatcher[Step], sequence: Sequence, count: int, *given: Any, run: Any = None
    ) -> np.ndarray:
        if sequence.state is None:
            gpu = self._instance.default_gpu()
            like = GpuTensor.empty([0], "uint8", gpu) if gpu else _NUMPY
            sequence.state = State(self._specs, 1, like)
        state = sequence.state
        state.reserve(count)
        step, sizes = steps.choose(step_shapes(given, state, count))
        # What the host reads takes no memory of a GPU's, and no wait of its own.
        likes: dict[int, np.ndarray | None] = {0: _NUMPY}
        if self._finds_best and steps is self._token:
            likes = {0: None, 1: _NUMPY} if sequence.wants_only_best else {0: _NUMPY, 1: None}
        outputs = step(self._instance, sizes, given, state, count, run, likes)
        logits, encoded, *best = put_together(step.interface.result, outputs)
        sequence.encoded = encoded or sequence.encoded
        if logits is None:
            sequence.first_scored = int(best[0][0])
            return best[0][None, None, 1:]
        return arrays.to_numpy(Array(logits, self._dtype))

    def _run(self, sequence: Sequence, tokens: list[int], scored: int) -> np.ndarray:
        """Gives `main` the tokens after those read, and returns the scores of the last few."""
        start, count, placed = sequence.length, len(tokens), sequence.placed
        others = placed.of_run(np.array(sequence.tokens), start, start + count) if placed else []
        if count == 1 and not (others and others[0].size):
            return self._step(self._token, sequence, 1, np.array([tokens]))[0]
        kept = np.arange(count - scored, count)
        return self._step(self._main, sequence, count, np.array([tokens]), kept, *others)[0]

    def _end_of_run(self, sequence: Sequence, most: int) -> int:
        start = sequence.length
        end = len(sequence.tokens) if self.is_plain(sequence) else sequence.prompt
        # Types let a token see later ones.
        if not self._in_runs or (sequence.placed and sequence.placed.types):
            return end
        # A run's last position picks its rotary table, which must be that of the whole prompt.
        stop = max([start + most, *(switch + 1 for switch in self._switches if switch < end)])
        return next((x for x in (*sequence.checkpoints, end) if x < stop + SHORTEST_RUN), stop)

    def read(self, sequence: Sequence, most: int, scores_all: bool = False) -> np.ndarray:
        """Reads a run of about `most` tokens. Returns the scores after its last, or after each."""
        start = sequence.length
        if sequence.source is not None and not start:
            first = sequence.source[None], np.array([sequence.tokens[:1]])
            scores, stop = self._step(self._main, sequence, 1, *first)[0], 1
        elif (stop := self._end_of_run(sequence, max(most, SHORTEST_RUN))) > start:
            scores = self._run(
                sequence, sequence.tokens[start:stop], scores_all * (stop - start) or 1
            )
        else:
            return self.extend(sequence)
        sequence.length = stop
        return scores

    def extend(self, sequence: Sequence, run: Run | None = None) -> np.ndarray:
        """Reads one token, and returns the scores after it."""
        token = np.array([[sequence.tokens[sequence.length]]])
        scores = self._step(self._token, sequence, 1, token, *sequence.encoded, run=run)[0]
        sequence.length += 1
        return scores

    def check(self, sequence: Sequence, drafts: list[int]) -> np.ndarray:
        """Reads the last token and `drafts` in one step. Returns the scores after the token."""
        scores = self._run(sequence, [sequence.tokens[-1], *drafts], len(drafts) + 1)
        sequence.length += 1
        sequence.ahead.extend(zip(drafts, scores[1:]))
        return scores[:1]

    def extend_all(self, rows: list[Sequence]) -> np.ndarray:
        """Reads the last token of each row of one state, and returns the scores after each."""
        assert rows[0].state
        length, positions = rows[0].state.length, np.array([[x.length] for x in rows])
        given = {
            "input_ids": np.array([x.tokens[-1:] for x in rows]),
            "attention_mask": (np.arange(length + 1) >= length - positions).astype(np.int64),
            "position_ids": positions,
        }
        tensors = (given[name] for name in self._batch_takes if name in given)
        scores = self._step(self._batch, rows[0], 1, *tensors)
        for sequence in rows:
            sequence.length += 1
        return scores
