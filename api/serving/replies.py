"""Writes a generator's answers as OpenAI's completions, whole or in chunks."""

import contextlib
import json
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tvmcast.runtime.generation.answers import Request
from tvmcast.runtime.generation.generator import Generator
from tvmcast.serving.bodies import Chat, Completion

Json = dict[str, Any]
_USUAL_LIMIT, _LEAST_LOGPROB = 4096, -9999.0


def _before_stop(chunks: Iterable[str], stops: list[str]) -> Iterator[str]:
    """Ends the text before its first stop string, and holds back what may be the start of one."""
    held, longest = "", max(map(len, stops), default=0)
    for chunk in chunks:
        held += chunk
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        starts = range(max(len(held) - longest, 0), len(held))
        unsure = (at for at in starts if any(stop.startswith(held[at:]) for stop in stops))
        sure = next(unsure, len(held))
        yield held[:sure]
        held = held[sure:]
    yield held


def _calls_in(text: str, tools: Collection[str]) -> list[Json]:
    """The JSON objects that name a tool and its arguments, whatever marks a model puts around."""
    calls, at = [], 0
    while (start := text.find("{", at)) >= 0:
        found, at = Json(), start + 1
        with contextlib.suppress(ValueError, RecursionError):
            found, at = json.JSONDecoder().raw_decode(text, start)
        name, arguments = found.get("name"), found.get("arguments", found.get("parameters"))
        if isinstance(name, str) and name in tools and isinstance(arguments, dict):
            function = {"name": name, "arguments": json.dumps(arguments)}
            calls.append(
                {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
            )
    return calls


class Reply:
    """Making one checks the request and submits it. Its methods wait for the engine."""

    def __init__(self, generator: Generator, name: str, body: Chat | Completion) -> None:
        self._text, self._body, self._is_chat = generator._text, body, isinstance(body, Chat)
        self._tools = body.callable_tools() if isinstance(body, Chat) else {}
        settings = body.settings(generator._generation["longest"] or _USUAL_LIMIT)
        self._has_logprobs = "logprobs" in settings
        # A prompt's tokens are never padding, and transformers' top_k of 50 is not OpenAI's.
        defaults = {"pad_token_id": None, "top_k": generator._generation["settings"].get("top_k")}
        self._requests = [generator._submit(x, defaults | settings)[0] for x in body.prompts()]
        self._choices = [(x, at) for x in self._requests for at in range(len(x.answers))]
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }

    def close(self) -> None:
        for request in self._requests:
            request.close()

    def wait_for_prompts(self) -> None:
        """Raises any error of a prompt, while a status can still be sent."""
        for request in self._requests:
            request.before(0)

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._text.spelling(token)
        raw = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": raw}

    def _logprobs(self, request: Request, at: int, span: slice) -> Json | None:
        if not self._has_logprobs:
            return None
        answer = request.answers[at]
        chosen = list(map(self._entry, answer.tokens[span], answer.logprobs[span]))
        best = [[self._entry(*x) for x in each.items()] for each in answer.top_logprobs[span]]
        if self._is_chat:
            return {"content": [x | {"top_logprobs": top} for x, top in zip(chosen, best)]}
        return {
            "tokens": [x["token"] for x in chosen],
            "token_logprobs": [x["logprob"] for x in chosen],
            "top_logprobs": [{x["token"]: x["logprob"] for x in top[::-1]} for top in best],
        }

    def _parts(self, index: int, is_whole: bool) -> Iterator[Json]:
        """One choice, as its text comes. The last part says why it ended."""
        (request, at), sent = self._choices[index], 0
        answer, tokens, read = request.answers[at], request.tokens(at), list[int]()

        def noted() -> Iterator[int]:
            for token in tokens:
                read.append(token)
                yield token

        def part(text: str, reason: str | None, calls: list[Json]) -> Json:
            logprobs = self._logprobs(request, at, slice(sent, len(read)))
            choice = {"index": index, "logprobs": logprobs, "finish_reason": reason}
            if not self._is_chat:
                return choice | {"text": text}
            message: Json = {"content": None if calls else text}
            message |= {} if sent else {"role": "assistant"}
            if calls:
                message["tool_calls"] = [call | {"index": n} for n, call in enumerate(calls)]
            return choice | {"message" if is_whole else "delta": message}

        chunks = _before_stop(self._text.chunks(request.before(at), noted()), self._body.stops())
        # Only a whole answer shows whether it calls a tool.
        for chunk in () if is_whole or self._tools else filter(None, chunks):
            yield part(chunk, None, [])
            sent = len(read)
        text = "".join(chunks)
        read += tokens
        calls = _calls_in(text, self._tools) if self._tools else []
        has_ended = answer.finish_reason in ("eos", "stop_string")
        yield part(text, ("tool_calls" if calls else "stop") if has_ended else "length", calls)

    def _usage(self) -> Json:
        firsts = [request.answers[0] for request in self._requests]
        prompt = sum(len(answer.before) for answer in firsts)
        new = sum(len(request.answers[at].tokens) for request, at in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(answer.reused for answer in firsts)},
        }

    def whole(self) -> Json:
        choices = [x for at in range(len(self._choices)) for x in self._parts(at, True)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        head = self._head | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion"
        }
        for at in range(len(self._choices)):
            yield from (head | {"choices": [part]} for part in self._parts(at, False))
        if (options := self._body.stream_options) and options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}
