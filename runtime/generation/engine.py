"""Runs all of a generator's requests together, one step at a time.

A step reads a run of some prompts, and then one token of every other sequence as a batch. The
engine has no thread: of the callers that wait for a token, one at a time takes a step for all.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import numpy as np

from tvmcast.runtime.errors import AllocationError, TvmcastError
from tvmcast.runtime.generation import batch
from tvmcast.runtime.generation.prefixes import Prefixes
from tvmcast.runtime.generation.runner import RUN, Runner
from tvmcast.runtime.generation.sequence import Sequence

_MOST_RUNNING = 32


class Job:
    """`decoding` gives all its sequences, and goes on once each has scores for its next token."""

    def __init__(self, decoding: Iterator[list[Sequence]]) -> None:
        self.decoding = decoding
        self.sequences: list[Sequence] = []
        self.is_done = self.is_cancelled = False
        self.error: Exception | None = None


class Engine:
    def __init__(self, runner: Runner, budget: int) -> None:
        self.runner, self.budget, self._process = runner, budget, os.getpid()
        self.prefixes = Prefixes(runner.most_bytes)
        self.jobs: list[Job] = []
        """The oldest first, which is also the order in which they get memory."""
        self._submitted: collections.deque[Job] = collections.deque()
        self._turn, self._is_busy = threading.Condition(), False

    def submit(self, job: Job) -> None:
        self._submitted.append(job)

    def wait(self, job: Job, has_news: Callable[[], bool]) -> None:
        """Takes steps, or lets another thread take them, until there is news or the job ends."""
        while not (has_news() or job.is_done):
            self._take_turn(self._step, lambda: has_news() or job.is_done)
        if job.error and not has_news():
            raise job.error

    def sweep(self) -> None:
        """Ends the cancelled jobs and frees their room: now, or after the step under way."""
        if (self.jobs or self._submitted) and self._process == os.getpid():
            self._take_turn(lambda: None, lambda: self._is_busy)

    def _take_turn(self, work: Callable[[], None], is_needless: Callable[[], bool]) -> None:
        has_turn = False
        try:
            with self._turn:
                self._turn.wait_for(lambda: is_needless() or not self._is_busy)
                if is_needless():
                    return
                has_turn = self._is_busy = True
            self._resume_all()
            work()
        except BaseException:
            # An interrupt may have left any state half written.
            for sequence in self._sequences(self.jobs) if has_turn else ():
                sequence.forget()
            raise
        finally:
            if has_turn:
                with self._turn:
                    self._is_busy = False
                    self._turn.notify_all()

    @staticmethod
    def _sequences(jobs: list[Job]) -> list[Sequence]:
        return [sequence for job in jobs for sequence in job.sequences]

    def _replace(self, job: Job, sequences: list[Sequence]) -> None:
        if sequences == job.sequences:
            return
        for new in sequences:
            if (parent := new.parent) and parent.state:
                new.go_on_from(parent, parent.length)
            new.parent = None
        for old in (x for x in job.sequences if x not in sequences):
            old.drop_drafts()
            old.checkpoints.clear()
            if old.shares_prefixes and self.runner.is_plain(old) and not job.error:
                self.prefixes.keep(old)
            old.forget()
        job.sequences = sequences

    def _end(self, job: Job, error: Exception | None = None) -> None:
        job.error = error
        self._replace(job, [])
        job.is_done = True

    def _resume(self, job: Job) -> None:
        """Lets a job choose its next tokens for as long as it has scores."""
        try:
            while not job.is_cancelled and all(x.scores is not None for x in job.sequences):
                self._replace(job, next(job.decoding))
            if job.is_cancelled:
                self._end(job)
        except StopIteration:
            self._end(job)
        except Exception as error:
            self._end(job, error)
        except BaseException:
            self._end(job, TvmcastError("generation was interrupted"))
            raise

    def _resume_all(self) -> None:
        while self._submitted:
            self.jobs.append(self._submitted.popleft())
        for job in (job for job in self.jobs if not job.is_done):
            self._resume(job)
        self.jobs = [job for job in self.jobs if not job.is_done]

    def _need(self, sequences: list[Sequence]) -> int:
        return sum(self.runner.most_bytes(len(sequence.tokens)) for sequence in sequences)

    def _admitted(self) -> tuple[dict[Sequence, Job], int]:
        """The sequences of the oldest jobs that fit, and the bytes left. The others wait."""
        running: dict[Sequence, Job] = {}
        room, is_full = (budget := self.budget), False
        for job in self.jobs:
            need = 0 if is_full else self._need(job.sequences)
            if need > budget:
                message = (
                    f"the state of {max(len(x.tokens) for x in job.sequences):,} tokens needs "
                    f"{need:,} bytes, and the generator's memory_budget is {budget:,}"
                )
                self._end(job, AllocationError(message))
            elif is_full := is_full or need > room or len(running) >= _MOST_RUNNING:
                for sequence in job.sequences:
                    sequence.forget()
            else:
                running |= dict.fromkeys(job.sequences, job)
                room -= need
        return running, room

    @contextlib.contextmanager
    def _failing(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(job, error)

    def _read(self, sequence: Sequence, most: int, running: dict[Sequence, Job]) -> int:
        """Reads a run of a prompt, and returns how many tokens that was."""
        runner = self.runner
        if not sequence.state and sequence.shares_prefixes and runner.is_plain(sequence):
            others = (x for x in running if x.shares_prefixes and runner.is_plain(x))
            sequence.checkpoints.clear()
            self.prefixes.resume(sequence, others, runner.trims)
        start, scores = sequence.length, runner.read(sequence, most)
        if sequence.checkpoints[:1] == [sequence.length]:
            self.prefixes.keep(sequence)
            del sequence.checkpoints[0]
        if sequence.length == len(sequence.tokens):
            sequence.scores = scores[-1]
        return sequence.length - start

    def _batch_among(self, sequences: list[Sequence], room: int) -> tuple[list[Sequence], int]:
        """Those that take their token together, and the bytes left. Each row is as the longest."""
        members = [x for x in sequences if self.runner.can_batch(x) and not x.runs_alone]
        members.sort(key=lambda member: member.length)
        while len(members) > 1:
            rows = 2 * batch.rows_for(len(members))
            if (more := rows * self._need(members[-1:]) - self._need(members)) <= room:
                return members, room - more
            members.pop()
        return [], room

    def _extend_together(self, members: list[Sequence]) -> None:
        try:
            members = batch.arrange(members)
            for member, scores in zip(members, self.runner.extend_all(members)):
                member.scores = scores[-1]
        except Exception:
            # Each finds out by itself whether the fault is its own.
            for member in members:
                member.forget()
                member.runs_alone = True

    def _extend(self, sequence: Sequence, may_draft: bool) -> np.ndarray:
        runner = self.runner
        if may_draft and sequence.drafts and runner.has_only_keys:
            drafts = sequence.drafts.after(sequence.tokens)
            if drafts and runner.is_plain(sequence, len(drafts)):
                return runner.check(sequence, drafts)
        return runner.extend(sequence)

    def _step(self) -> None:
        running, room = self._admitted()
        unscored = [x for x in running if x.scores is None]
        decoding = [x for x in unscored if x.prompt <= x.length == len(x.tokens) - 1]
        members, room = self._batch_among(decoding, room)
        self.prefixes.fit(room)
        for sequence in (x for x in running if x.state and x.state.rows > 1 and x not in members):
            sequence.go_on_from(sequence, sequence.length)
        if members:
            self._extend_together(members)
        # Others' tokens wait for a prompt's run, so it is shorter then.
        allowance = RUN // 2 if decoding else RUN
        for sequence in (x for x in unscored if x not in members and not running[x].is_done):
            with self._failing(running[sequence]):
                if sequence in decoding:
                    sequence.scores = self._extend(sequence, len(running) == 1)[-1]
                elif allowance > 0:
                    allowance -= self._read(sequence, allowance, running)
        self._resume_all()
