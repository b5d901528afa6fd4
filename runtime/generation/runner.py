"""Runs the model on one sequence, step by step, over a cache of its own."""

import copy
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np

from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.dispatch import Dispatcher
from tvmcast.runtime.execution.gpu.tensor import GpuTensor
from tvmcast.runtime.execution.model import Run
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.generation.images import Placed
from tvmcast.runtime.generation.state import Spec, State
from tvmcast.runtime.generation.step import Step, step_shapes

# A prompt is read in runs of this many tokens, which bounds the memory between kernels.
_RUN = 512
_NUMPY = np.empty(0)


class Runner:
    """One sequence's cache, and the steps that extend it: `first` for a prompt, then `token`.

    `switches` are the lengths past which the model uses another rotary table.
    """

    def __init__(
        self,
        instance: Instance,
        first: Dispatcher[Step],
        token: Dispatcher[Step],
        layout: Sequence[Spec],
        switches: Sequence[int],
    ) -> None:
        self._instance, self._switches = instance, switches
        self._first, self._token = first, token
        gpu = instance.default_gpu()
        like = GpuTensor.empty([0], "uint8", gpu) if gpu else _NUMPY
        self._state = State(layout, 1, like)
        self._dtype = instance.program.functions["main"].plan.outputs[0].dtype
        self._encoded: list[np.ndarray] = []

    def fork(self) -> Self:
        """A copy that goes on by itself."""
        twin = copy.copy(self)
        twin._state, twin._encoded = self._state.fork(), list(self._encoded)
        return twin

    def _step(
        self, steps: Dispatcher[Step], count: int, *given: np.ndarray, run: Run | None = None
    ) -> np.ndarray:
        self._state.reserve(count)
        step, sizes = steps.choose(step_shapes(given, self._state, count))
        outputs = step(self._instance, sizes, given, self._state, count, run)
        logits, encoded = put_together(step.interface.result, outputs)
        self._encoded += encoded
        return arrays.to_numpy(Array(arrays.on_host(logits)[0], self._dtype))

    def read(
        self, prompt: np.ndarray, placed: Placed | None = None, scores_all: bool = False
    ) -> np.ndarray:
        """The scores after the last token of a causal model's prompt, or after each."""
        # A run's last position picks its rotary table, which must be that of the whole prompt.
        first = max([_RUN, *(switch + 1 for switch in self._switches if switch < len(prompt))])
        # Types let a token see later ones.
        first = len(prompt) if placed and placed.types else first
        # No last run has one token, which a recurrent layer would not take for a prompt's.
        scores, cuts = [], range(first, len(prompt) - 1, _RUN)
        for start, stop in itertools.pairwise([0, *cuts, len(prompt)]):
            run, others = prompt[start:stop], placed.of_run(prompt, start, stop) if placed else []
            kept = np.arange(0 if scores_all else len(run) - 1, len(run))
            if len(run) > 1 or (others and others[0].size):
                scores.append(self._step(self._first, len(run), run[None], kept, *others))
            else:
                scores.append(self.extend(run[0]))
        return np.concatenate(scores) if scores_all else scores[-1]

    def encode(self, source: np.ndarray, first: int) -> np.ndarray:
        """Runs the encoder, and gives the scores after the decoder's first token."""
        return self._step(self._first, 1, source[None], np.array([[first]]))

    def extend(self, token: int, run: Run | None = None) -> np.ndarray:
        """The scores after one more token."""
        return self._step(self._token, 1, np.array([[token]]), *self._encoded, run=run)
