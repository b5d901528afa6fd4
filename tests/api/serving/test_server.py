"""The server, as OpenAI's client and as careless ones meet it."""

import concurrent.futures
import http.client
import json
import socket
import threading
import time
import urllib.parse

import chat_model
import openai
import pytest
import uvicorn
from chat_model import answer, asked
from serving import served

import tvmcast
from tvmcast.cli.commands import main
from tvmcast.serving import server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
SIDES = {"type": "object", "properties": {"sides": {"enum": [4, 6]}}, "required": ["sides"]}
SIDES |= {"additionalProperties": False}
ROLL = {"type": "function", "function": {"name": "roll", "parameters": SIDES}}


@pytest.fixture(scope="module")
def url():
    with served(chat_model.built()[2]) as (_, url):
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def call(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        return response.status, json.load(response)


def test_a_chat_whole_and_streamed(client):
    given = {"model": "tiny", "messages": asked("hello there, and how are you"), "max_tokens": 12}
    whole = client.chat.completions.create(**given, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == answer(given["messages"], 12)
    assert "".join(x.token for x in choice.logprobs.content) == choice.message.content
    assert all(x.logprob <= x.top_logprobs[0].logprob < 0 for x in choice.logprobs.content)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (46, 12)

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**given, stream=True, stream_options=usage)
    assert "".join(x.choices[0].delta.content for x in chunks) == choice.message.content
    assert [x.choices[0].finish_reason for x in chunks] == [None] * 12 + ["length"]
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (58, 36)
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_completions_of_several_prompts_end_before_a_stop_string(client):
    whole = answer("one", 16)
    given = {"model": "tiny", "prompt": ["one", "two"], "stop": [whole[5:8], whole[1:3] + "§"]}
    choices = client.completions.create(**given).choices
    assert [x.text for x in choices] == [whole[:5], answer("two", 16)]
    assert [x.finish_reason for x in choices] == ["stop", "length"]
    parts = [x.choices[0] for x in client.completions.create(**given, stream=True)]
    assert "".join(x.text for x in parts if x.index == 0) == whole[:5]
    tokens = chat_model.built()[1].encode("one")
    assert client.completions.create(model="tiny", prompt=tokens).choices[0].text == whole


def test_sampling_is_seeded(client):
    given = {"model": "tiny", "prompt": "one", "temperature": 1.5, "n": 3}
    first, again, other = (
        [x.text for x in client.completions.create(**given, seed=n).choices] for n in (1, 1, -1)
    )
    assert first == again != other and len(set(first)) == 3


def test_schemas_and_tools(client):
    given = {"model": "tiny", "messages": asked("a die"), "max_tokens": 99}
    form = {"type": "json_schema", "json_schema": {"name": "die", "schema": SIDES}}
    choice = client.chat.completions.create(**given, response_format=form).choices[0]
    assert json.loads(choice.message.content)["sides"] in (4, 6) and choice.finish_reason == "stop"

    choice = client.chat.completions.create(**given, tools=[ROLL], tool_choice="required").choices[
        0
    ]
    (made,) = choice.message.tool_calls
    assert (made.function.name, choice.finish_reason) == ("roll", "tool_calls")
    result = {"role": "tool", "tool_call_id": made.id, "content": "3"}
    history = [*given["messages"], choice.message, result]
    reply = client.chat.completions.create(model="tiny", messages=history, max_tokens=6)
    function = {"arguments": json.loads(made.function.arguments)}
    history[1] = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    assert reply.choices[0].message.content == answer(history, 6)


def test_many_clients_each_get_their_own_answer(client):
    def ask(text):
        return client.completions.create(model="tiny", prompt=text, max_tokens=40).choices[0].text

    texts = [f"client {n}" * (1 + n % 5) for n in range(24)]
    with concurrent.futures.ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, texts)) == [answer(text, 40) for text in texts]


NO_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages.0.role"),
        ({"messages": asked([IMAGE])}, "messages.0.content.0.type"),
        ({"messages": asked("x" * 2000)}, "messages"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 10**9}, "n"),
        ({"stop": [""]}, "stop.0"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": NO_SCHEMA}, "response_format"),
        ({"temperatur": 1}, "temperatur"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_names_its_field(url, changes, field, stream):
    body = {"messages": asked("hi"), "stream": stream} | changes
    status, reply = call(url, "/v1/chat/completions", body)
    assert (status, reply["error"]["param"]) == (400, field), reply


def test_what_is_no_request_is_turned_away(url):
    for body in (b"", b"{", b"[" * 100_000, b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"1"):
        assert call(url, "/v1/completions", body)[0] == 400
    for prompt in ("", [], [[]], [999]):
        assert call(url, "/v1/completions", {"prompt": prompt})[1]["error"]["param"] == "prompt"
    assert call(url, "/v1/completions", {"prompt": "x" * server.MOST_BYTES})[0] == 413
    assert call(url, "/v1/embeddings", {"input": "x"})[0] == call(url, "/v2")[0] == 404
    assert call(url, "/v1/models", Host="attacker.invalid")[0] == 403
    assert call(url, "/v1/completions", {"prompt": "x"}, Origin="http://page.invalid")[0] == 415
    assert call(url, "/health") == (200, {"status": "ok"})


def test_a_key_is_needed_beyond_loopback_and_is_checked(capsys, monkeypatch):
    path = chat_model.built()[2]
    monkeypatch.delenv("TVMCAST_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it opened a port"))
    assert main(["serve", str(path), "--host", "0.0.0.0"]) == 1
    assert "TVMCAST_API_KEY" in capsys.readouterr().err
    with served(path, TVMCAST_API_KEY="secret") as (_, url):
        statuses = [
            call(url, "/v1/models", Authorization=f"Bearer {x}")[0] for x in ("", "é", "secret")
        ]
        assert (statuses, call(url, "/health")[0]) == ([401, 401, 200], 200)


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_for_a_client_that_has_left(stream, monkeypatch):
    generator, has_left, steps = tvmcast.load(chat_model.built()[2]), threading.Event(), []
    stock = generator._runner.extend

    def slowly(sequence):
        steps.append(None)
        has_left.wait()
        time.sleep(0.02)
        return stock(sequence)

    monkeypatch.setattr(generator._runner, "extend", slowly)
    with server.listen("127.0.0.1", 0, False) as listener:
        app = server.Server(generator, "tiny", None, True)
        running = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning"))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            connection = http.client.HTTPConnection(*listener.getsockname())
            body = {"prompt": "x", "max_tokens": 900, "stream": stream, "logit_bias": {"256": -99}}
            connection.request("POST", "/v1/completions", json.dumps(body | {"temperature": 9}))
            while not steps:
                time.sleep(0.01)
            connection.close()
            has_left.set()
            while app._busy or generator._engine.jobs:
                time.sleep(0.01)
            assert len(steps) < 450
        finally:
            has_left.set()
            running.should_exit = True
            thread.join()
