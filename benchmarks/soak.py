"""Many clients of one server for minutes, of which some leave early and some send bad requests.

In an integer tier a sequence's tokens do not depend on the others, so each answer must be the one
that its prompt gets alone.
"""

import argparse
import collections
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

import tvmcast

SYSTEM = {"role": "system", "content": "You answer questions about nature in one paragraph. " * 6}
SUBJECTS = "rivers owls basalt moss tides comets ferns ants glaciers thunder kelp dunes".split()  # noqa: SIM905


def conversation(subject: str, has_system: bool) -> list[dict[str, str]]:
    return [SYSTEM] * has_system + [{"role": "user", "content": f"Tell me about {subject}."}]


def client(url: str, seed: int, answers: dict[tuple, str], end: float) -> collections.Counter:
    draw, outcomes = random.Random(seed), collections.Counter[str]()
    chats = openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions
    while time.monotonic() < end:
        (*asked, count), kind = (key := draw.choice(list(answers))), draw.random()
        given = {
            "model": "",
            "messages": conversation(*asked),
            "max_tokens": count,
            "temperature": 0,
        }
        if kind < 0.15:
            try:
                chats.create(
                    **given | draw.choice([{"max_tokens": -1}, {"logit_bias": {"999999": 1}}])
                )
                outcomes["wrong"] += 1
            except openai.BadRequestError:
                outcomes["refused"] += 1
        elif kind < 0.35:
            with chats.create(**given | {"max_tokens": 4000}, stream=True) as stream:
                next(iter(stream))
            outcomes["left"] += 1
        else:
            chunks = chats.create(**given, stream=True)
            text = "".join(chunk.choices[0].delta.content for chunk in chunks)
            outcomes["right" if text == answers[key] else "wrong"] += 1
    return outcomes


def own_megabytes(process: int) -> int:
    return (
        int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) // 1000
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", help="a chat model in int8 or int4")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    alone = {"do_sample": False, "cache_prompt": False, "drafts": False}
    generate, answers = tvmcast.load(options.artifact).generate, {}
    for at, (subject, has_system) in enumerate((x, y) for x in SUBJECTS for y in (False, True)):
        count, messages = 8 + 2 * at, conversation(subject, has_system)
        answers[subject, has_system, count] = generate(messages, max_new_tokens=count, **alone)
    command = [sys.executable, "-m", "tvmcast", "serve", options.artifact, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, end = server.stderr.readline().split()[-1], time.monotonic() + options.seconds
            with ThreadPoolExecutor(options.clients) as pool:
                runs = [pool.submit(client, url, n, answers, end) for n in range(options.clients)]
                for _ in range(10):
                    memory = [
                        time.sleep(options.seconds / 100) or own_megabytes(server.pid)
                        for _ in range(10)
                    ]
                    print(f"{min(memory)} to {max(memory)} MB", flush=True)
            print(dict(outcomes := sum((run.result() for run in runs), collections.Counter())))
        finally:
            server.terminate()
        sys.exit(server.stderr.read() or bool(outcomes["wrong"]))


if __name__ == "__main__":
    main()
