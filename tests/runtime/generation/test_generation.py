"""Generation through `optimize` and from artifacts, and transformers' models with no example."""

import copy
import functools
import json
import pickle

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import tvm
import tvm_ffi
from checks import assert_same, graphs_needed, run_script, slow
from generators import CAUSAL, SMALL, WORDS, assert_same_tokens, prompts, seeded
from models import image, pretrained

import tvmcast
from tvmcast.cli.commands import main
from tvmcast.runtime.generation import sampling
from tvmcast.runtime.generation.settings import resolve

pytestmark = pytest.mark.filterwarnings("error::tvmcast.FallbackWarning")
TEMPLATE = (
    "{% for m in messages %}w1 {{ m.content }} {% endfor %}{{ 'w2' if add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def inference():
    tvmcast.metrics(reset=True)
    with torch.no_grad():
        yield


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=WORDS,
        decoder_start_token_id=0,
        eos_token_id=None,
        initializer_factor=3.0,
        **sizes,
    )
    return seeded(config, transformers.AutoModelForSeq2SeqLM)


class Collected:
    def __init__(self):
        self.parts = []

    def put(self, tokens):
        self.parts.append(tokens.tolist())

    def end(self):
        self.parts.append("end")


def assert_same_stream(ours, theirs, **options):
    streamers = Collected(), Collected()
    for model, streamer in zip((ours, theirs), streamers):
        model.generate(max_new_tokens=5, streamer=streamer, **options)
    assert streamers[0].parts == streamers[1].parts


def test_generate_keeps_its_options_with_grouped_heads_and_a_sliding_window():
    kinds = ["sliding_attention", "full_attention"]
    eager = seeded(transformers.Gemma3TextConfig(**CAUSAL, sliding_window=6, layer_types=kinds))
    fast = tvmcast.optimize(copy.deepcopy(eager))
    same = functools.partial(assert_same_tokens, fast, eager)
    for sizes in [(1, 5), (1, 1), (3, 9, 2), (2, 20)]:
        same(**prompts(*sizes))
    same(**prompts(1, 4), max_new_tokens=200)
    same(**prompts(2, 4), do_sample=True, top_k=20, temperature=3.0)
    same(**prompts(2, 4, 1), num_beams=3, num_return_sequences=2)
    same(**prompts(1, 20), prefill_chunk_size=8)
    same(**prompts(1, 4), stopping_criteria=[lambda ids, _: ids[:, -1] % 5 == 0])
    assert_same_stream(fast, eager, **prompts(1, 4))

    # A conversation goes on from a cache, or a copy of one, whoever filled it.
    first = prompts(1, 9)
    for starter in (fast, eager):
        turn = starter.generate(**first, max_new_tokens=4, return_dict_in_generate=True)
        ids = torch.cat([turn.sequences, prompts(1, 3)["input_ids"]], 1)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6}
        expected = eager.generate(ids, cache=copy.deepcopy(turn.cache), **options)
        assert_same(fast.generate(ids, cache=turn.cache, **options), expected)

    other = seeded(eager.config).state_dict()
    for model in (fast, eager):
        model.load_state_dict({name: x.flip(0) for name, x in other.items()})
    same(**first)
    assert graphs_needed() == 3
    functions = [
        variant.model()._instance.program.functions["main"]
        for variant in fast.forward._states.current().all
    ]
    assert [len(function.plan.in_place) for function in functions] == [4] * 3
    constants = [
        {c for spec, c in zip(f.plan.constants, f.constants) if spec.nbytes > 1000}
        for f in functions
    ]
    assert constants[0] == constants[1] == constants[2]


@slow
def test_drafts_of_any_length_share_a_graph():
    eager = seeded(transformers.Qwen3Config(**CAUSAL))
    fast, ids = tvmcast.optimize(copy.deepcopy(eager)), torch.randint(3, WORDS, (1, 90))
    options = {"prompt_lookup_num_tokens": 5, "max_new_tokens": 30}
    assert_same_tokens(fast, eager, input_ids=ids, **options)
    assert graphs_needed() <= 3


def test_generate_with_an_encoder():
    eager = t5()
    fast = tvmcast.optimize(copy.deepcopy(eager))
    for sizes in [(1, 5), (3, 9, 2), (2, 2)]:
        assert_same_tokens(fast, eager, **prompts(*sizes))
    assert_same_tokens(fast, eager, **prompts(2, 4), num_beams=2)
    assert graphs_needed() == 4


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A tiny Qwen, and the artifact that the command line makes of its folder."""
    folder = tmp_path_factory.mktemp("qwen")
    config = transformers.Qwen3Config(
        **CAUSAL, max_position_embeddings=600, tie_word_embeddings=True
    )
    (model := seeded(config)).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE
    ).save_pretrained(folder)
    assert main(["compile", str(folder), "-o", str(folder / "chat.tvmcast")]) == 0
    return model, folder / "chat.tvmcast"


def test_an_artifact_generates_what_transformers_does(chat):
    model, loaded = chat[0], tvmcast.load(chat[1])
    same = functools.partial(assert_same_tokens, loaded, model)
    for sizes in [(1, 1), (1, 2), (3, 9, 2), (1, 513), (1, 540)]:
        same(**prompts(*sizes))
    same(**prompts(1, 3), max_new_tokens=300, repetition_penalty=1.3, no_repeat_ngram_size=3)
    same(**prompts(4, 3), eos_token_id=list(range(10, 40)), min_new_tokens=2)
    same(**prompts(1, 3), suppress_tokens=list(range(30)), forced_eos_token_id=37)
    assert_same_stream(loaded, model, **prompts(1, 4))
    ids = prompts(2, 7)["input_ids"]
    assert_same(loaded(ids).logits, model(ids).logits)
    expected = model.generate(ids[:1], max_new_tokens=5)[0, 7:].tolist()
    assert (
        list(pickle.loads(pickle.dumps(loaded)).stream(ids[0].tolist(), max_new_tokens=5))
        == expected
    )
    assert "attention" in str(loaded.profile(ids))


def test_a_step_takes_its_length_as_a_scalar_under_stock_tvm_too():
    model = seeded(transformers.LlamaConfig(**CAUSAL | {"num_hidden_layers": 1}))
    generator, ids = tvmcast.compile(model), prompts(1, 5)["input_ids"]
    length = generator._instance.program.functions["main"].plan.inputs[2]
    assert (length.shape, length.dtype) == ((), "int64")
    module, weights = generator.to_tvm()
    step = tvm.relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())["main"]
    given = [ids, torch.arange(5), *torch.zeros(2, 1, 2, 30, 8)]
    tokens, kept, *buffers = (tvm.runtime.tensor(x.numpy()) for x in given)
    logits = step(tokens, kept, tvm_ffi.Shape([5]), *buffers, *weights)[0]
    assert_same(torch.from_dlpack(logits), model(ids).logits)


def test_its_functions_and_a_tied_embedding_share_one_copy_of_the_weights(chat):
    manifest = tvmcast.load(chat[1]).manifest
    assert list(manifest["other_functions"]) == ["batch", "token"]
    stored = manifest["sections"]["weights"]["size"]
    assert stored < 4 * chat[0].num_parameters() + 4 * WORDS * 32


def test_sampling_is_seeded_and_needs_no_pytorch(chat):
    loaded, options = tvmcast.load(chat[1]), {"do_sample": True, "temperature": 5.0}
    first, again, other = (loaded.generate([[5, 6]], seed=n, **options).tolist() for n in (1, 1, 2))
    assert first == again != other
    script = f"""
        import sys, tvmcast
        print(tvmcast.load({str(chat[1])!r}).generate([[5, 6]], seed=1, **{options}).tolist())
        assert not {{"torch", "transformers", "tvm"}} & sys.modules.keys()
    """
    assert run_script(script) == str(first)


@pytest.mark.parametrize(
    "options", [{"top_k": 5}, {"top_k": 300, "top_p": 0.5}, {"top_k": 0, "min_p": 0.3}], ids=str
)
def test_sampling_follows_transformers_distribution(options):
    scores = 3 * torch.randn(1, 1000)
    warped = transformers.TemperatureLogitsWarper(1.5)(None, scores)
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if options.get(name):
            warped = getattr(transformers, f"{warper}LogitsWarper")(options[name])(None, warped)
    settings = resolve({}, {"do_sample": True, "temperature": 1.5, **options})
    random = np.random.default_rng(0)
    draws = [sampling.choose(scores[0].numpy(), settings, random) for _ in range(4000)]
    expected = warped.softmax(-1)[0].numpy()
    assert set(draws) == set(np.flatnonzero(expected))
    assert abs(np.bincount(draws, minlength=1000) / 4000 - expected).max() < 0.03


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([[3] * 601], {}, "601 tokens, and the model's limit is 600"),
        ([[3] * 600], {}, "leaves no room"),
        ([[]], {}, "at least one token"),
        ("", {}, "at least one token"),
        ([[1.5]], {}, "expected integers"),
        ([[1], [2, 3]], {}, "rows differ"),
        ([[WORDS]], {}, "out of range"),
        ([[3]], {"token_healing": True}, "cannot apply token_healing=True"),
        ([[3]], {"beams": 2}, "unknown setting 'beams'"),
        ([[3]], {"top_p": 2}, "top_p: expected a number from 0 to 1"),
        ([[3]], {"attention_mask": [[0]]}, "a token in every row"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_prompt_is_refused_by_name(chat, prompt, options, message):
    with pytest.raises(tvmcast.TvmcastError, match=message):
        tvmcast.load(chat[1]).generate(prompt, **options)


def test_the_command_takes_any_setting(chat, capsys):
    command = ["generate", str(chat[1]), "w5", "--raw", "--max-new-tokens", "1", "--set"]
    assert main([*command, "forced_eos_token_id=37"]) == 0
    assert capsys.readouterr().out.split() == ["w37"]
    assert main([*command, "token_healing=true"]) == 1
    assert "token_healing=False" in capsys.readouterr().err


def test_generation_ends_at_the_models_limit(chat):
    with pytest.warns(UserWarning, match="ended at the model's limit of 600"):
        assert tvmcast.load(chat[1]).generate([[3] * 595], max_new_tokens=8192).shape == (1, 600)


def test_text_and_chat_from_the_command_line_and_a_bundle(chat, capsys, tmp_path):
    def expected(*ids):
        tokens = chat[0].generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :]
        return "".join(f" w{token}" for token in tokens)

    command = ["generate", str(chat[1]), "w7 w8", "--max-new-tokens", "4"]
    capsys.readouterr()
    assert main(command) == 0 and capsys.readouterr().out == expected(1, 7, 8, 2) + "\n"
    assert main([*command, "--raw", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"text": expected(7, 8)}
    assert main(["run", str(chat[1])]) == 1 and "use generate" in capsys.readouterr().err
    assert main(["bench", str(chat[1]), "--runs", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens_per_second"] > 0
    assert main(["bundle", str(chat[1]), "-o", str(tmp_path / "bundle")]) == 0
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path / "bundle")!r})
        import tvmcast
        generator = tvmcast.load(tvmcast.__path__[0] + "/../model.tvmcast")
        print(generator.generate("w7 w8", max_new_tokens=4))
    """
    assert run_script(script) == expected(7, 8).strip()


def test_a_chat_template_runs_in_a_sandbox_and_messages_stay_text(chat):
    text = tvmcast.load(chat[1])._text
    assert 49 not in text.encode([{"role": "user", "content": "w{{ 7 * 7 }}"}])
    text._template = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(tvmcast.TvmcastError, match="SecurityError"):
        text.encode([{"role": "user", "content": "w3"}])


def test_a_compiled_encoder_decoder():
    model = t5()
    compiled = tvmcast.compile(model)
    for sizes in [(1, 1), (3, 9, 2)]:
        assert_same_tokens(compiled, model, **prompts(*sizes))


@slow
def test_an_int8_generator_scales_its_channels():
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=WORDS)
    model, ids = seeded(config), prompts(1, 9)["input_ids"]
    model.transformer.h[0].ln_2.weight[0] = 30
    compiled = tvmcast.compile(model, precision="int8")
    scales = compiled._stages["main"].precision.policy.scales
    # The four layers of the block, and the head.
    assert len(scales) == 5 and scales["transformer.h.0.mlp.c_fc:64"][0] > 4
    expected = model(ids).logits
    assert 1e-4 < (compiled(ids).logits - expected).norm() / expected.norm() < 3e-2


def test_a_text_encoder_needs_no_example(tmp_path):
    config = transformers.BertConfig(**SMALL | {"num_hidden_layers": 1})
    model = seeded(config, transformers.AutoModel)
    tvmcast.compile(model).save(tmp_path / "bert")
    loaded = tvmcast.load(tmp_path / "bert")
    for given in (prompts(3, 9, 2), {"input_ids": prompts(1, 1)["input_ids"]}):
        assert_same(loaded(**given).last_hidden_state, model(**given).last_hidden_state, slack=4)
    with pytest.raises(ValueError, match="give example arguments"):
        tvmcast.compile(torch.nn.Linear(2, 2))


@slow
def test_image_and_speech_models_need_no_example():
    layers = SMALL | {"num_hidden_layers": 1, "initializer_range": 0.02}
    convolutions = {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [5]}
    for config, shapes in (
        (transformers.ViTConfig(**layers, image_size=32), [(1, 3, 32, 32), (3, 3, 32, 32)]),
        (
            transformers.Wav2Vec2Config(**layers, **convolutions, num_conv_pos_embeddings=4),
            [(2, 90), (1, 400)],
        ),
    ):
        compiled = tvmcast.compile(model := seeded(config, transformers.AutoModel))
        for x in map(torch.randn, shapes):
            assert_same(compiled(x).last_hidden_state, model(x).last_hidden_state)


@slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("CausalLM", "openai-community/gpt2"),
        ("CausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("Seq2SeqLM", "google/flan-t5-small"),
        ("SpeechSeq2Seq", "openai/whisper-tiny"),
    ],
)
def test_pretrained_models_give_eagers_greedy_tokens(kind, name, download):
    model = download(pretrained, getattr(transformers, f"AutoModelFor{kind}"), name)
    if kind == "SpeechSeq2Seq":
        given = {"input_features": torch.nn.functional.interpolate(image(80)[:, 0], size=3000) / 2}
    else:
        text = "Translate to German: A compiler sees the whole model at once, and so"
        given = dict(transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    options = {**given, "max_new_tokens": 40, "do_sample": False}
    expected = model.generate(**options, return_dict_in_generate=True).sequences
    assert_same(tvmcast.compile(model).generate(**options), expected)
    fast = tvmcast.optimize(model)
    assert_same(fast.generate(**options, return_dict_in_generate=True).sequences, expected)
