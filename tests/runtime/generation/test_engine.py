"""Many sequences at once: batches, remembered prefixes, drafts, beams and a budget of memory."""

import concurrent.futures
import functools
import os
import random

import numpy as np
import pytest
import torch
import transformers
from checks import assert_same, in_sweep, slow
from generators import CAUSAL, WORDS, assert_same_tokens, prompts, seeded

import tvmcast
from tvmcast.runtime.generation.runner import Runner

CONFIGS = {
    "full": lambda: transformers.LlamaConfig(**CAUSAL, max_position_embeddings=700),
    "window": lambda: transformers.MinistralConfig(
        **CAUSAL, sliding_window=6, layer_types=["sliding_attention", "full_attention"]
    ),
    "recurrent": lambda: transformers.Lfm2Config(**CAUSAL, layer_types=["conv", "full_attention"]),
}
KINDS = ["full", in_sweep("window"), "recurrent"]
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


@functools.cache
def built(kind):
    model = seeded(CONFIGS[kind]())
    return model, tvmcast.compile(model)


@pytest.fixture
def pair(request, no_grad):
    """A model, and its generator with a new engine."""
    model, generator = built(getattr(request, "param", "full"))
    vars(generator).pop("_engines", None)
    # Only the first test of a kind builds it, which draws numbers.
    torch.manual_seed(0)
    return model, generator


@pytest.fixture
def calls(monkeypatch):
    """The function and the shape of the tokens of each step."""
    found, stock = [], Runner._step

    def step(self, steps, sequence, count, *given, **options):
        name = next(x for x in ("main", "token", "batch") if getattr(self, f"_{x}") is steps)
        found.append((name, *given[0].shape))
        return stock(self, steps, sequence, count, *given, **options)

    monkeypatch.setattr(Runner, "_step", step)
    return found


def tokens(count):
    return torch.randint(3, WORDS, (count,)).tolist()


def expected(model, prompt, count):
    ids = torch.tensor([prompt])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
    return found[0, len(prompt) :].tolist()


@pytest.mark.parametrize("pair", KINDS, indirect=True)
def test_a_batch_takes_each_token_together(pair, calls):
    model, generator = pair
    given = prompts(4, 9, 3) | {"max_new_tokens": 6} | DETAILS
    ours, theirs = generator.generate(**given), model.generate(**given)
    assert_same((ours.sequences, ours.logits), (theirs.sequences, theirs.logits), slack=5)
    assert calls == [("main", 1, 6)] + [("main", 1, 9)] * 3 + [("batch", 4, 1)] * 5


@pytest.mark.parametrize("pair", KINDS, indirect=True)
def test_sequences_join_and_leave_at_any_step(pair, calls):
    (model, generator), draw = pair, random.Random(0)
    shared = tokens(40)
    waiting = [
        (shared[: draw.choice([0, 40])] + tokens(draw.choice([1, 2, 7, 30, 300])), count)
        for count in draw.choices([1, 3, 9, 25, 150], [2, 2, 3, 3, 1], k=16)
    ]
    running = []
    while waiting or running:
        if waiting and (not running or draw.random() < 0.2):
            prompt, count = waiting.pop()
            stream = generator.stream(prompt, max_new_tokens=count)
            running.append((stream, expected(model, prompt, count)))
        stream, rest = entry = draw.choice(running)
        assert next(stream) == rest.pop(0)
        if not rest or draw.random() < 0.02:
            stream.close()
            running.remove(entry)
    assert {rows for name, rows, _ in calls if name == "batch"} >= {2, 3, 4}
    assert not generator._engine.jobs


def test_a_long_prompt_is_read_between_the_tokens_of_others(pair, calls):
    _, generator = pair
    stream = generator.stream(tokens(4), max_new_tokens=50, drafts=False)
    calls.clear()
    generator.generate([tokens(600)], max_new_tokens=1)
    runs = [("main", 1, 256), ("main", 1, 256), ("main", 1, 88)]
    assert calls == [x for run in runs for x in (("token", 1, 1), run)]
    del stream
    assert not generator._engine.jobs


def test_threads_share_steps(pair, calls):
    model, generator = pair
    given = [tokens(n) for n in range(3, 15)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda x: list(generator.stream(x, max_new_tokens=40)), given))
    assert found == [expected(model, prompt, 40) for prompt in given]
    assert any(name == "batch" for name, *_ in calls)


@pytest.mark.parametrize("pair", KINDS, indirect=True)
def test_a_prefix_is_read_once(pair):
    (model, generator), system = pair, tokens(60)

    def reused(prompt, **options):
        # An answer may hold the padding token.
        options["attention_mask"] = [[1] * len(prompt)]
        found = generator.generate([prompt], max_new_tokens=5, **DETAILS, **options)
        assert found.sequences[0, len(prompt) :].tolist() == expected(model, prompt, 5)
        return found.reused_tokens[0], found.sequences[0].tolist()

    count, first = reused(system + tokens(30))
    assert count == 0
    assert reused(first + tokens(12))[0] == len(first) - 1
    assert reused(first[:88] + [1] * 12)[0] >= 80
    # A state that cannot be trimmed is kept where two callers' prompts have parted.
    assert [reused(system + [n] * 30)[0] for n in (1, 2)][1] == 60
    assert reused(first, cache_prompt=False)[0] == 0


@pytest.mark.parametrize("pair", ["full", in_sweep("window")], indirect=True)
@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.3, "seed": 1}])
def test_drafts_take_fewer_steps_to_the_same_tokens(pair, calls, sampling):
    _, generator = pair
    # The bias makes the model repeat a phrase, though not always.
    bias = [[[n, 3 + (n - 2) % 9], 11.0] for n in range(WORDS)]
    options = {"max_new_tokens": 200, "sequence_bias": bias, **sampling}
    plain = generator.generate([[3, 4]], drafts=False, **options)
    steps = len(calls)
    assert (generator.generate([[3, 4]], **options) == plain).all()
    assert len(calls) - steps < 0.8 * steps and len(set(plain[0].tolist())) > 9


def test_drafts_stop_at_the_models_limit(pair):
    _, generator = pair
    with pytest.warns(UserWarning, match="limit of 700 tokens"):
        found = generator.generate([[5] * 690], max_new_tokens=30, sequence_bias=[[[5], 99.0]])
    assert found.tolist() == [[5] * 700]


@pytest.mark.parametrize("pair", KINDS, indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 4, "eos_token_id": list(range(20, 30)), "length_penalty": 2.0},
        {"num_beams": 2, "eos_token_id": [7, 8, 9], "early_stopping": True, "min_new_tokens": 2},
        {"num_beams": 3, "eos_token_id": list(range(9)), "early_stopping": "never"},
        {"num_beams": 2, "no_repeat_ngram_size": 2, "repetition_penalty": 1.4},
    ],
    ids=lambda x: "-".join(x),
)
def test_beams_are_those_of_transformers(pair, options):
    model, generator = pair
    given = prompts(3, 6) | options | {"return_dict_in_generate": True, "output_scores": True}
    ours, theirs = (x.generate(**given, max_new_tokens=14) for x in (generator, model))
    assert_same(*((x.sequences, x.sequences_scores) for x in (ours, theirs)), slack=5)


@pytest.mark.parametrize("precision", ["int8", in_sweep("int4"), in_sweep("bfloat16")])
def test_in_a_narrow_tier_keys_have_16_bits_and_mates_and_drafts_change_nothing(precision, calls):
    model = seeded(transformers.LlamaConfig(**CAUSAL | {"num_hidden_layers": 1, "head_dim": 16}))
    generator, prompt = tvmcast.compile(model, precision=precision), tokens(12) * 3
    assert {spec.dtype for spec in generator._generation["cache"]} <= {"float16", "bfloat16"}
    # It goes on repeating itself.
    given = DETAILS | {"max_new_tokens": 20, "sequence_bias": [[prompt[:1], 99.0]]}
    alone = generator.generate([prompt], **given, drafts=False, cache_prompt=False).logits
    calls.clear()
    others = [generator.generate([prompt], **given).logits for _ in range(2)]
    assert {("main", 1, 10), ("main", 1, 9)} <= set(calls)
    padded = [[0] * 290 + prompt, tokens(326), [0] * 300 + tokens(26)]
    others.append([step[:1] for step in generator.generate(padded, **given).logits])
    for other in others:
        np.testing.assert_allclose(other, alone, atol=0 if "int" in precision else 1e-4, rtol=0)


@slow
def test_keys_that_overflow_float16_raise_and_an_override_cures_it():
    model = seeded(transformers.LlamaConfig(**CAUSAL | {"num_hidden_layers": 1}))
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e5
    policy = tvmcast.Policy.default("llvm", "int8")
    with pytest.raises(tvmcast.TvmcastError, match=r"override\(fp32=\['kv_cache'\]\)"):
        tvmcast.compile(model, precision=policy).generate([[3, 4]])
    wide = tvmcast.compile(model, precision=policy.override(fp32="kv_cache"))
    assert wide.generate([[3, 4]], max_new_tokens=2).shape == (1, 4)


def test_requests_wait_for_memory_or_are_refused(pair, calls):
    model, generator = pair
    generator.memory_budget = 2 * generator._runner.most_bytes(20)
    assert_same_tokens(generator, model, **prompts(5, 8), max_new_tokens=30)
    # The younger of two gave way as they grew, and was read again.
    assert max(count for _, _, count in calls) > 8 and not any(x[0] == "batch" for x in calls)
    with pytest.raises(tvmcast.TvmcastError, match=r"400 tokens needs .* memory_budget is"):
        generator.generate([tokens(400)])
    with pytest.raises(tvmcast.TvmcastError, match="expected a number of bytes"):
        generator.memory_budget = "1 GB"


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ValueError])
def test_a_fault_in_one_step_costs_the_others_nothing(pair, monkeypatch, fault):
    (model, generator), prompt, stock = pair, tokens(5), Runner.extend_all
    stream = generator.stream(prompt, max_new_tokens=20)
    with pytest.raises(tvmcast.TvmcastError, match="out of range"):
        generator.generate([[3, WORDS]])

    def failing(self, rows):
        monkeypatch.undo()
        stock(self, rows)
        raise fault

    monkeypatch.setattr(Runner, "extend_all", failing)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            generator.generate([tokens(3)], max_new_tokens=5)
    else:
        assert_same_tokens(generator, model, **prompts(1, 3))
    assert list(stream) == expected(model, prompt, 20)


def test_a_forked_child_does_not_wait_for_its_parents_step(pair):
    _, generator = pair
    answer = generator.generate([[3, 4]], max_new_tokens=3)
    generator._engine._is_busy = True
    if not (child := os.fork()):
        os._exit(int((generator.generate([[3, 4]], max_new_tokens=3) != answer).any()))
    assert os.waitpid(child, 0)[1] == 0


def test_a_row_draws_the_same_whatever_follows_it(pair):
    _, generator = pair
    options = {"do_sample": True, "seed": 3, "max_new_tokens": 20}
    alone = generator.generate([[3, 4, 5]], **options)
    many = generator.generate([[3, 4, 5]], num_return_sequences=3, **options)
    assert (many[0] == alone[0]).all() and len(np.unique(many, axis=0)) == 3


def test_log_probabilities_scores_and_reasons(pair):
    model, generator = pair
    given = prompts(1, 5) | DETAILS | {"max_new_tokens": 4, "output_scores": True}
    given |= {"do_sample": True, "top_k": 1, "temperature": 0.5, "repetition_penalty": 1.2}
    ours, theirs = generator.generate(**given, logprobs=2), model.generate(**given)
    assert_same(ours.scores, theirs.scores, slack=5)
    logprobs = torch.cat(theirs.logits).log_softmax(1)
    chosen = logprobs.gather(1, theirs.sequences[0, 5:, None]).T
    assert_same(torch.tensor(ours.logprobs), chosen, slack=20)
    assert [list(x) for x in ours.top_logprobs[0]] == logprobs.topk(2).indices.tolist()
    end = int(theirs.sequences[0, 6])
    stopped = generator.generate(**given, eos_token_id=end)
    assert (ours.finish_reasons, stopped.finish_reasons) == (["length"], ["eos"])


def test_presence_and_frequency_count_only_new_tokens(pair):
    _, generator = pair
    given = DETAILS | {"max_new_tokens": 30, "output_scores": True}
    found = generator.generate([[3, 4]], presence_penalty=0.5, frequency_penalty=-0.25, **given)
    counts = np.bincount(found.sequences[0, 2:-1], minlength=WORDS)
    penalties = found.logits[-1][0] - found.scores[-1][0]
    np.testing.assert_allclose(penalties, 0.5 * (counts > 0) - 0.25 * counts, atol=1e-5)
    assert counts.max() > 2
