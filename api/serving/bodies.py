"""The bodies of OpenAI's requests, and the prompts and settings that they stand for."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_MOST_SEQUENCES, _MOST_TEXTS = 128, 2048
_Count = Annotated[int, Field(ge=1, le=1 << 30)]
_Token = Annotated[int, Field(ge=0, lt=1 << 31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_AS_THEY_ARE = """temperature top_p top_k min_p presence_penalty frequency_penalty
    repetition_penalty cache_prompt"""


class BadRequest(Exception):
    def __init__(self, field: str | None, message: str, status: int = 400) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status = field, status


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Open(BaseModel):
    """Its other fields are for a chat template to read."""

    model_config = ConfigDict(extra="allow", strict=True)


class _StreamOptions(_Open):
    include_usage: bool | None = None


class _Named(_Open):
    name: str


class _Tool(_Open):
    type: Literal["function"]
    function: _Named


class _Schema(_Open):
    body: dict[str, Any] = Field({}, alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Part(_Open):
    type: Literal["text"]
    """So no image, file or URL is ever read."""
    text: str


class _Message(_Open):
    role: str
    content: list[_Part] | str | None = None
    tool_calls: list[_Tool] | None = None

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump()
        fields["role"] = "system" if self.role == "developer" else self.role
        if not isinstance(self.content, str):
            fields["content"] = "".join(part.text for part in self.content or ())
        # Templates take a call's arguments as data.
        for function in (call["function"] for call in fields["tool_calls"] or ()):
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
        return fields


class Body(_Strict):
    model: str | None = None
    user: str | None = None


class Embeddings(Body):
    input: Annotated[list[str], Field(min_length=1, max_length=_MOST_TEXTS)] | str
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None


class Generation(Body):
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_SEQUENCES)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=64)] | _Stop | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] | None = None
    response_format: _Format | None = None
    # These are not OpenAI's.
    top_k: _Token | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6)] | None = None
    cache_prompt: bool | None = None

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def _settings(self, most_tokens: int, logprobs: int | None) -> dict[str, Any]:
        """What the body sets. The model's saved settings fill in the rest."""
        given = {name: getattr(self, name) for name in _AS_THEY_ARE.split()}
        given |= {"stop_strings": self.stops() or None, "logprobs": logprobs}
        given["seed"] = self.seed and self.seed % (1 << 64)
        given["sequence_bias"] = {(int(k),): x for k, x in (self.logit_bias or {}).items()} or None
        cuts = (self.temperature, self.top_p, self.top_k, self.min_p)
        if (self.n or 1) > 1 or any(x is not None for x in cuts):
            given["do_sample"] = True
        if (form := self.response_format) and form.type != "text":
            if form.type == "json_schema" and not form.json_schema:
                raise BadRequest("response_format.json_schema", "it is required for this type")
            given["json_schema"] = form.json_schema.body if form.json_schema else {"type": "object"}
        counts = {
            "max_new_tokens": most_tokens,
            "num_return_sequences": self.n or 1,
            "num_beams": 1,
        }
        details = {"return_dict_in_generate": True, "output_scores": False, "output_logits": False}
        return {name: x for name, x in given.items() if x is not None} | counts | details


class Completion(Generation):
    prompt: str | list[str] | list[_Token] | list[list[_Token]]
    logprobs: _Alternatives | None = None
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Any]:
        prompt = self.prompt
        prompts = prompt if prompt and isinstance(prompt, list) else [prompt]
        prompts = [prompts] if isinstance(prompts[0], int) else prompts
        if len(prompts) * (self.n or 1) > _MOST_SEQUENCES:
            raise BadRequest("prompt", f"a request gets at most {_MOST_SEQUENCES} choices")
        return prompts

    def settings(self, _: int) -> dict[str, Any]:
        return self._settings(self.max_tokens or 16, self.logprobs)


class Chat(Generation):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    # These change nothing here.
    metadata: Any = None
    parallel_tool_calls: bool | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The schema of the arguments of each tool that the answer may call."""
        choice, tools = self.tool_choice, self.tools or ()
        functions = (tool.function.model_dump() for tool in tools if choice != "none")
        found = {x["name"]: x.get("parameters") or {"type": "object"} for x in functions}
        if isinstance(choice, _Tool):
            found = {name: x for name, x in found.items() if name == choice.function.name}
        if not found and choice not in (None, "none", "auto"):
            raise BadRequest("tool_choice", "it asks for a tool that is not among the tools")
        return found

    def settings(self, longest: int) -> dict[str, Any]:
        most = self.max_completion_tokens or self.max_tokens or longest
        given = self._settings(most, (self.top_logprobs or 0) if self.logprobs else None)
        if self.tool_choice not in (None, "none", "auto"):
            calls = (
                {"name": {"const": k}, "arguments": x} for k, x in self.callable_tools().items()
            )
            closed = {"type": "object", "additionalProperties": False}
            forms = [closed | {"properties": x, "required": list(x)} for x in calls]
            given["json_schema"] = {"anyOf": forms}
        variables: dict[str, Any] = {"tools": [x.model_dump() for x in self.tools or ()] or None}
        continues = {"continue_final_message": self.continue_final_message}
        variables |= {k: x for k, x in continues.items() if x} | (self.chat_template_kwargs or {})
        return given | {"chat_template_kwargs": variables}
