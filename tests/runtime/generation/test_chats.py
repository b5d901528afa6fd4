"""What callers ask of text: lists, stop strings, template variables, schemas and a chat."""

import io
import json

import chat_model
import pydantic
import pytest
from chat_model import answer, asked

import tvmcast
from tvmcast.cli.commands import main

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def chat():
    return tvmcast.load(chat_model.built()[2])


def test_texts_and_chats_run_together(chat):
    given = ["one", asked("two and more"), "3"]
    assert chat.generate(given, max_new_tokens=9) == [answer(x, 9) for x in given]
    assert chat.generate(["one"], max_new_tokens=9) == [answer("one", 9)]
    assert chat.generate("one", max_new_tokens=9, num_beams=3) == answer("one", 9, num_beams=3)
    assert len(set(chat.generate("one", do_sample=True, num_return_sequences=3, seed=0))) == 3


def test_a_stop_string_ends_the_text_where_transformers_does(chat):
    whole = answer("one", 30)
    stops = ["never", whole[11:14]]
    theirs = answer("one", 30, stop_strings=stops, tokenizer=chat_model.built()[1])
    found = chat.generate(
        "one", max_new_tokens=30, stop_strings=stops, return_dict_in_generate=True
    )
    assert found.texts == [theirs] != [whole] and found.finish_reasons == ["stop_string"]
    assert "".join(chat.stream("one", max_new_tokens=30, stop_strings=stops[1])) == theirs


@pytest.mark.parametrize(
    "variables",
    [{"tools": TOOLS}, {"mood": "calm"}, {"continue_final_message": True}],
    ids=lambda x: next(iter(x)),
)
def test_a_template_gets_its_variables(chat, variables):
    messages = [*asked("hi"), {"role": "assistant", "content": "Well, "}]
    opens = {"add_generation_prompt": "continue_final_message" not in variables}
    ours = chat.generate(messages, max_new_tokens=9, **variables)
    assert ours == answer(messages, 9, variables | opens) != answer(messages, 9)


@pytest.mark.parametrize("seed", range(3))
def test_an_answer_follows_a_schema(chat, seed):
    class Pet(pydantic.BaseModel, extra="forbid"):
        name: str = pydantic.Field(max_length=6)
        legs: int = pydantic.Field(ge=0, le=9)

    options = {"do_sample": True, "seed": seed, "max_new_tokens": 200}
    Pet.model_validate_json(chat.generate(asked("a pet"), json_schema=Pet, **options))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (["one", [3]], {}, "also holds"),
        ("one", {"stop_strings": [""]}, "stop_strings: expected"),
        ("one", {"json_schema": {"type": "colour"}}, "json_schema: .*colour"),
        ("one", {"json_schema": "object"}, "json_schema: expected a dict"),
        ("one", {"logprobs": 1}, "only with return_dict_in_generate"),
        ("one", {"num_beams": 2, "do_sample": True}, "cannot apply do_sample"),
        (asked("one"), {"tools": [print]}, "tools: expected a list of dicts"),
        (asked("one"), {"moods": 1}, "unknown setting 'moods'"),
        (asked(None), {"continue_final_message": True}, "does not end with text"),
    ],
)
def test_a_bad_call_is_refused_by_name(chat, prompt, options, message):
    with pytest.raises(tvmcast.TvmcastError, match=message):
        chat.generate(prompt, **options)


def test_the_command_line_keeps_a_conversation(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("lost\n/clear\nhi\n\nand then\n"))
    assert main(["chat", str(chat_model.built()[2]), "--max-new-tokens", "7", "--json"]) == 0
    messages = json.loads(capsys.readouterr().out)["messages"]
    assert [x["content"] for x in messages[::2]] == ["hi", "and then"]
    assert [x["content"] for x in messages[1::2]] == [answer(messages[:n], 7) for n in (1, 3)]
