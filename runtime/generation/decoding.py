"""Chooses the tokens that follow one prompt, one by one or by beam search, as the engine's jobs."""

import dataclasses
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.errors import ArgumentError, CheckError
from tvmcast.runtime.generation import processing, sampling
from tvmcast.runtime.generation.answers import Answer
from tvmcast.runtime.generation.drafts import SHORTEST_RUN, Drafts
from tvmcast.runtime.generation.images import Placed
from tvmcast.runtime.generation.prompts import Prompt
from tvmcast.runtime.generation.schemas import Schema
from tvmcast.runtime.generation.sequence import Sequence
from tvmcast.runtime.generation.settings import Settings

_USUAL_NEW_TOKENS = 20
Steps = Iterator[list[Sequence]]


class Row(NamedTuple):
    prompt: Prompt
    opening: list[list[int]]
    """The choices for each token that a decoder starts with. A causal model has none."""
    placed: Placed | None

    def sequence(self) -> Sequence:
        if self.opening:
            return Sequence(self.opening[0][:1], source=self.prompt.unpadded)
        return Sequence(self.prompt.unpadded.tolist(), self.placed)


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    """The new ones."""
    sequence: Sequence


@dataclasses.dataclass
class Decoder:
    """Making one checks the row's length. docs/artifacts.md describes `generation`."""

    row: Row
    settings: Settings
    generation: Mapping[str, Any]
    has_stop_string: Callable[[list[int]], bool] | None

    def __post_init__(self) -> None:
        prompt, limit = self.row.prompt, self.generation["longest"]
        length, self._start = (len(self.row.opening or x) for x in (prompt.unpadded, prompt.given))
        self._stop, seconds = self._usual_stop(), self.settings.max_time
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        if limit and length >= limit:
            raise ArgumentError(
                f"the prompt has {length:,} tokens, which leaves no room within the model's limit "
                f"of {limit:,}"
            )
        if self._stop <= self._start:
            raise ArgumentError(
                f"the prompt has {self._start:,} tokens, and max_length is {self._stop:,}; "
                "give max_new_tokens instead"
            )
        self._room = min(self._stop - self._start, limit - length if limit else math.inf)
        """How many tokens may follow."""

    def _usual_stop(self) -> int:
        """The length at which transformers ends the sequence."""
        settings, start, generation = self.settings, self._start, self.generation
        if settings.max_new_tokens:
            return start + settings.max_new_tokens
        if generation["speech"] is not None:
            limit = generation["longest"]
            stop = (settings.max_length or _USUAL_NEW_TOKENS) + min(start, limit // 2 - 1)
            return min(stop, limit)
        usual = start + _USUAL_NEW_TOKENS
        return settings.max_length or min(usual, generation["longest_by_default"] or usual)

    def _processor(self) -> processing.Processor:
        given, is_speech = self.row.prompt.given, self.generation["speech"] is not None
        is_forced = self._start == 1 and bool(self.settings.forced_bos_token_id) and not is_speech
        return processing.Processor(
            self.settings,
            source=given.tolist() if given.dtype.kind == "i" else [],
            padding=0 if self.row.opening else self.row.prompt.padding,
            start=self._start,
            stop=self._stop,
            first_free=self._start + is_forced,
        )

    def _begin(self, sequence: Sequence) -> Generator[list[Sequence], None, list[int]]:
        """Has the prompt read, and returns the tokens that come before the new ones."""
        sequence.shares_prefixes = self.settings.cache_prompt
        yield [sequence]
        for choices in self.row.opening[1:]:
            sequence.append(choices[sequence.next_scores[choices].argmax()])
            yield [sequence]
        processing.require_in_vocabulary(self.settings, len(sequence.next_scores))
        return list(sequence.tokens) if self.row.opening else self.row.prompt.given.tolist()

    def _require_one_table(self, length: int, padded: int) -> None:
        """Refuses a step at which transformers' rotary table depends on more than the row."""
        for switch in (x for x in self.generation["rope_switches"] if x < padded):
            if length <= switch:
                raise ArgumentError(
                    f"a padded prompt has grown past {switch:,} tokens, where the model's rotary "
                    "table switches for the whole batch; give each prompt alone, without padding"
                )
            self.settings.require_off(
                "prefill_chunk_size", "prompt_lookup_num_tokens", "guidance_scale"
            )

    def _append(self, sequence: Sequence, token: int) -> None:
        sequence.append(token)
        rereads = self.generation["rereads"] or not self.settings.use_cache
        is_switching = len(sequence.tokens) - 1 in self.generation["rope_switches"]
        if is_switching and rereads and not self.row.opening:
            sequence.forget()
            sequence.prompt = len(sequence.tokens)

    def _reason_to_end(self, tokens: list[int]) -> str | None:
        if tokens[-1] in self.settings.eos_token_id:
            return "eos"
        if self.has_stop_string and self.has_stop_string(tokens):
            return "stop_string"
        if len(tokens) - self._start >= self._room:
            return "length" if len(tokens) >= self._stop else "limit"
        return "time" if time.monotonic() > self._deadline else None

    def _renormalised(self, scores: np.ndarray) -> np.ndarray:
        return processing.log_softmax(scores) if self.settings.renormalize_logits else scores

    def _note(self, answer: Answer, logits: np.ndarray, scores: np.ndarray, token: int) -> None:
        settings = self.settings
        if settings.logprobs is not None:
            logprobs = processing.log_softmax(logits)
            best = sampling.best(logprobs, settings.logprobs)
            answer.logprobs.append(float(logprobs[token]))
            answer.top_logprobs.append(dict(zip(best.tolist(), logprobs[best].tolist())))
        if settings.return_dict_in_generate:
            answer.logits += [logits.astype(np.float32)] * settings.output_logits
            if settings.output_scores:
                answer.scores.append(self._renormalised(sampling.warped(scores, settings)))

    def one_by_one(
        self, answer: Answer, random: np.random.Generator, schema: Schema | None
    ) -> Steps:
        settings, sequence, process = self.settings, self.row.sequence(), self._processor()
        if settings.drafts and not self.row.opening:
            most = settings.prompt_lookup_num_tokens or SHORTEST_RUN
            sequence.drafts = Drafts(most, len(sequence.tokens) + int(self._room) - 1)
        tokens = yield from self._begin(sequence)
        answer.before, answer.reused = list(tokens), sequence.reused
        follower, sequence.wants_only_best = (
            schema and schema.follower(),
            settings.is_plain_greedy(),
        )
        unprompted = [Sequence(tokens[-1:])] if settings.guidance_scale != 1 else []
        while True:
            self._require_one_table(len(sequence.tokens), len(tokens))
            yield [sequence, *unprompted]
            scores = logits = sequence.next_scores
            for plain in unprompted:
                scores = processing.guided(logits, plain.next_scores, settings.guidance_scale)
            scores = process(scores, tokens)
            chosen = sampling.choose(follower(scores) if follower else scores, settings, random)
            tokens.append(sequence.first_scored + chosen)
            self._note(answer, logits, scores, tokens[-1])
            answer.finish_reason = self._reason_to_end(tokens)
            answer.tokens.append(tokens[-1])
            if answer.finish_reason:
                return
            self._append(sequence, tokens[-1])
            for plain in unprompted:
                plain.append(tokens[-1])
            if follower:
                follower.advance(tokens[-1])

    def _candidates(self, beams: list[_Beam], before: list[int]) -> Iterator[_Beam]:
        """The best ways to go on, in order. There are enough that all beams can."""
        settings, process = self.settings, self._processor()
        logprobs = (processing.log_softmax(beam.sequence.next_scores) for beam in beams)
        scores = (process(x, before + beam.tokens) for x, beam in zip(logprobs, beams))
        totals = np.stack([self._renormalised(x) + beam.score for x, beam in zip(scores, beams)])
        if not math.isfinite(totals.max()):
            raise CheckError(f"no token can be chosen, as the best score is {totals.max()}")
        count = max(2, 1 + len(settings.eos_token_id)) * settings.num_beams
        for at, token in zip(*np.divmod(sampling.best(totals.ravel(), count), totals.shape[1])):
            if math.isfinite(total := float(totals[at, token])):
                yield _Beam(total, [*beams[at].tokens, int(token)], beams[at].sequence)

    def _is_settled(self, best: _Beam, worst_finished: float) -> bool:
        """Whether transformers takes it that no beam can beat those that have ended."""
        early, penalty = self.settings.early_stopping, self.settings.length_penalty
        length = self._stop - self._start if early == "never" and penalty > 0 else len(best.tokens)
        return early is True or best.score / length**penalty <= worst_finished

    def by_beams(self, answers: list[Answer]) -> Steps:
        width, first = self.settings.num_beams, self.row.sequence()
        before = yield from self._begin(first)
        beams, finished = [_Beam(0.0, [], first)], list[tuple[float, list[int], str]]()
        while True:
            self._require_one_table(len(beams[0].sequence.tokens), len(before + beams[0].tokens))
            candidates, beams = list(self._candidates(beams, before)), []
            for rank, beam in enumerate(candidates):
                if not (reason := self._reason_to_end(before + beam.tokens)):
                    beams.append(beam)
                elif rank < width:
                    score = beam.score / len(beam.tokens) ** self.settings.length_penalty
                    finished.append((score, beam.tokens, reason))
            beams, finished = beams[:width], sorted(finished, key=lambda x: -x[0])[:width]
            if not beams or (
                len(finished) == width and self._is_settled(beams[0], finished[-1][0])
            ):
                break
            # Each sequence goes on as its best beam, and the others are forks of it.
            for at, beam in enumerate(beams):
                if any(beam.sequence is other.sequence for other in beams[:at]):
                    beams[at] = beam._replace(sequence=beam.sequence.fork())
            for beam in beams:
                beam.sequence.shares_prefixes = False
                self._append(beam.sequence, beam.tokens[-1])
            yield [beam.sequence for beam in beams]
        if len(finished) < len(answers):
            raise CheckError(f"only {len(finished)} sequences have a finite score")
        for answer, (score, tokens, reason) in zip(answers, finished):
            answer.beam_score, answer.finish_reason = score, reason
            answer.before, answer.tokens, answer.reused = before, tokens, first.reused
