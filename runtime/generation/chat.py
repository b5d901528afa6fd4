"""Renders chat messages with a model's template, as transformers' `apply_chat_template` does."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tvmcast.runtime.errors import ArgumentError, ArtifactError

Messages = Sequence[Any]
_REASONING = ("reasoning_content", "thinking", "reasoning")


def is_message(value: object) -> bool:
    """Whether it is a mapping, a dataclass or a pydantic model."""
    is_object = dataclasses.is_dataclass(value) or hasattr(value, "model_dump")
    return isinstance(value, Mapping) or (is_object and not isinstance(value, type))


def _plain(value: Any) -> Any:
    """Only data reaches a template, and no object whose methods it could call."""
    if value is None or isinstance(value, bool):
        return value
    # An enum's member counts as its value.
    for kind, convert in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, kind):
            return convert(value)  # type: ignore[arg-type]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if not is_message(value):
        return f"<{type(value).__name__}>"
    if dataclasses.is_dataclass(value):
        return {x.name: _plain(getattr(value, x.name)) for x in dataclasses.fields(value)}
    return _plain(value.model_dump())


def normalised(message: object) -> dict[str, Any]:
    """A plain message without null fields, and with reasoning under the names templates read."""
    if not is_message(message):
        raise ArgumentError(f"a message is a dict with a role and content, got {message!r:.80}")
    fields = {name: value for name, value in _plain(message).items() if value is not None}
    if found := [fields[name] for name in _REASONING if name in fields]:
        return {"thinking": found[0], **fields, "reasoning_content": found[0]}
    return fields


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, *more: Any, **how: Any) -> str:
    how |= dict(zip(("indent", "separators", "sort_keys"), more))
    return json.dumps(value, ensure_ascii=ensure_ascii, **how)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """A template comes with a model, so it runs in a sandbox, with transformers' few helpers."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """A block that only marks the assistant's text for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return jinja2.nodes.Scope(body, lineno=line)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return sandbox.from_string(template)


def rendered(template: str, messages: Messages, special_tokens: Mapping[str, object]) -> str:
    """The prompt that asks for an answer to `normalised` messages."""
    variables = {"tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return _compiled(template).render({**special_tokens, **variables, "messages": messages})
    except ArgumentError:
        raise
    except Exception as error:
        raise ArtifactError(f"the chat template failed: {type(error).__name__}: {error}") from None
