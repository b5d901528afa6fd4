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
_END = "<the end of the partial answer> "
_USUAL = ("tools", "documents", "add_generation_prompt", "continue_final_message")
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
def _compiled(template: str) -> tuple[Any, set[str]]:
    """A template comes with a model, so it runs in a sandbox, with transformers' few helpers.

    Also returns the names of the variables that it reads.
    """
    import jinja2.ext
    import jinja2.meta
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
    try:
        names = jinja2.meta.find_undeclared_variables(sandbox.parse(template))
        return sandbox.from_string(template), names - {"messages"}
    except jinja2.TemplateError as error:
        raise _failed(error) from None


def _failed(error: Exception) -> ArtifactError:
    return ArtifactError(f"the chat template failed: {type(error).__name__}: {error}")


def take_variables(template: str, options: dict[str, Any]) -> dict[str, Any]:
    """Takes the template's variables out of a call's options."""
    others = options.pop("chat_template_kwargs", None) or {}
    if not isinstance(others, Mapping):
        raise ArgumentError(f"chat_template_kwargs: expected a dict, got {others!r:.80}")
    named = [name for name in (*_USUAL, *_compiled(template)[1]) if name in options]
    variables = {**others, **{name: options.pop(name) for name in dict.fromkeys(named)}}
    for name in ("tools", "documents"):
        given = variables.get(name) or []
        if not isinstance(given, list | tuple) or not all(map(is_message, given)):
            raise ArgumentError(
                f"{name}: expected a list of dicts, got {given!r:.80}. transformers' "
                "get_json_schema describes a function as one"
            )
    return _plain(variables)


def _with_marked_end(messages: Messages) -> Messages:
    content = messages[-1].get("content") if messages else None
    if isinstance(content, str):
        return [*messages[:-1], {**messages[-1], "content": content + _END}]
    if content and isinstance(content[-1], dict) and isinstance(content[-1].get("text"), str):
        last = {**content[-1], "text": content[-1]["text"] + _END}
        return [*messages[:-1], {**messages[-1], "content": [*content[:-1], last]}]
    raise ArgumentError("continue_final_message: the last message does not end with text")


def rendered(template: str, messages: Messages, variables: Mapping[str, object]) -> str:
    """The prompt that asks for an answer to `normalised` messages, or for the rest of the last."""
    continues = variables.get("continue_final_message", False)
    if continues not in (None, False, True) or (
        continues and variables.get("add_generation_prompt")
    ):
        raise ArgumentError("continue_final_message: expected True with no add_generation_prompt")
    defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues}
    messages = _with_marked_end(messages) if continues else messages
    compiled = _compiled(template)[0]
    try:
        text = compiled.render({**defaults, **variables, "messages": messages})
    except ArgumentError:
        raise
    except Exception as error:
        raise _failed(error) from None
    if not continues:
        return text
    before, found, after = text.rpartition(_END.strip())
    if not found:
        raise ArgumentError("continue_final_message: the chat template leaves the last message out")
    # A template that trims the mark's space would have trimmed the message's.
    return before if after.startswith(" ") else before.rstrip()
