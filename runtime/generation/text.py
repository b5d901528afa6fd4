"""Turns text into a generator's tokens and back, with the tokenizer that it was saved with."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvmcast.runtime.errors import ArgumentError, ArtifactError
from tvmcast.runtime.generation import chat
from tvmcast.runtime.generation.chat import Messages

_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# What `clean_up_tokenization_spaces` takes the spaces out of, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def _cleaned(chunks: Iterable[str]) -> Iterator[str]:
    """Takes out spaces before punctuation, holding text back while one of them may yet go."""

    def clean(text: str) -> str:
        for spaced in _SPACED:
            text = text.replace(spaced, spaced.strip())
        return text

    held = ""
    for chunk in chunks:
        held += chunk
        if " " not in held[-3:]:
            yield clean(held)
            held = ""
    yield clean(held)


class Text:
    """docs/artifacts.md describes `document`."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ArtifactError("text needs the tokenizers package; pip install it") from None
        self.tokenizer_json = document["tokenizer"]
        self._tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = document.get("split_special_tokens", False)
        self._template, self._specials = document["chat_template"], document["special_tokens"]
        self._cleans_spaces = document.get("clean_up_tokenization_spaces", False)
        self._control_tokens = document.get("control_tokens", ())
        added = self._tokenizer.get_added_tokens_decoder()
        self._skipped = {number for number, token in added.items() if token.special}

    @property
    def is_for_chat(self) -> bool:
        return self._template is not None

    def take_variables(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes the chat template's variables out of a call's options."""
        return chat.take_variables(self._template, options) if self.is_for_chat else {}

    def _chat(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        if not self.is_for_chat:
            raise ArgumentError("the model has no chat template; give it text, not messages")
        messages = list(map(chat.normalised, messages))
        for token in self._control_tokens:
            if json.dumps(token)[1:-1] in json.dumps([messages, variables]):
                raise ArgumentError(
                    f"a message holds the control token {token!r}, which this tokenizer would "
                    "sanitize; take it out, or give the tokens from its apply_chat_template"
                )
        return chat.rendered(self._template, messages, {**self._specials, **variables})

    def encode(
        self, prompt: str | Messages, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Text is continued as it is, and messages are answered."""
        text = prompt if isinstance(prompt, str) else self._chat(prompt, variables or {})
        try:
            return self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids
        except TypeError:
            raise ArgumentError("the prompt is not valid Unicode; save it as UTF-8") from None

    def ends_with(self, strings: Sequence[str], tokens: list[int]) -> bool:
        """Whether the last token completes one of `strings`, as transformers asks."""
        # Each token has a byte at least, and the first may lose its space.
        tail = tokens[-max(len(x.encode(errors="replace")) for x in strings) - 2 :]
        before, after = (self._tokenizer.decode(x, False) for x in (tail[:-1], tail))
        # The last token may have completed a character.
        old = len(before.rstrip("\ufffd"))
        return any(x in after[max(old - len(x) + 1, 0) :] for x in strings)

    def spelling(self, token: int) -> str:
        """A token's text by itself, with any space that it starts with."""
        alone, twice = (self._tokenizer.decode([token] * n, False) for n in (1, 2))
        return twice[len(alone) :] if twice.startswith(alone) else alone

    def _is_shown(self, token: int) -> bool:
        return token not in self._skipped and self._tokenizer.id_to_token(token) is not None

    def _is_byte(self, token: int) -> bool:
        return bool(_BYTE.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def _added(self, context: list[int], tokens: list[int]) -> str:
        before, after = (self._tokenizer.decode(x) for x in (context, context + tokens))
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(tokens)

    def _decoded(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """A token's text depends on those before it, so each is decoded after the last chunk."""
        context, held = list(filter(self._is_shown, prompt)), []
        if context and self._is_byte(context[-1]):
            # A stray byte spoils its whole run of byte tokens, so another token ends the prompt's.
            shown = filter(self._is_shown, range(self._tokenizer.get_vocab_size()))
            context += itertools.islice(itertools.filterfalse(self._is_byte, shown), 1)
        for token in filter(self._is_shown, tokens):
            held.append(token)
            if not self._is_byte(token) and (text := self._added(context, held))[-1:] != "\ufffd":
                yield text
                context, held = held, []
        yield self._added(context, held)

    def chunks(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, as soon as no later token can change it."""
        chunks = self._decoded(prompt, tokens)
        return filter(None, _cleaned(chunks) if self._cleans_spaces else chunks)
