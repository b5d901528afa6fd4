"""A generator's text is that of its tokenizer in transformers."""

import dataclasses
import enum
import json
import pickle
import random
import types
import zlib

import differential_generation as differential
import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers

import tvmcast
from tvmcast.compiler.frontends.transformers import texts
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.generation.text import Text


def wrapped(model, splitter, decoder, **options):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", **options
    )


def of_words(words, decoder=None, **options):
    model = models.WordLevel({word: at for at, word in enumerate(words)}, words[0])
    return wrapped(model, pre_tokenizers.WhitespaceSplit(), decoder, **options)


def of_bytes(**options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    model = models.BPE({letter: at for at, letter in enumerate(alphabet)}, [])
    return wrapped(model, pre_tokenizers.ByteLevel(False), decoders.ByteLevel(), **options)


def text_of(section):
    return Text(json.loads(zlib.decompress(section)))


def with_byte_fallback():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    words = ["a", "▁", "▁b", *(f"<0x{byte:02X}>" for byte in "é中 \ufffd".encode())]
    return of_words(words, decoders.Sequence([*steps, decoders.Strip(" ", 1)]))


TOKENIZERS = {
    "byte fallback": with_byte_fallback,
    "byte level": lambda: of_words(
        ["a", "Ġb", "Ã", "©", "cä\u00b8", "Ń", "ï¿½", "dðŁ"], decoders.ByteLevel()
    ),
    "metaspace": lambda: of_words(["a", "▁", "▁b", "▁▁"], decoders.Metaspace()),
    "word pieces": lambda: of_words(["a", "##b", ".", "'", "n't"], decoders.WordPiece()),
    "spaces cleaned up": lambda: of_words(
        ["a", " ", "'", ".", "n", "t", "s", "ve", " ' "],
        decoders.Fuse(),
        clean_up_tokenization_spaces=True,
    ),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_streamed_pieces_join_to_what_transformers_decodes(kind):
    tokenizer, chance = TOKENIZERS[kind](), random.Random(0)
    text = text_of(texts.of_processor(tokenizer))
    for _ in range(1500):
        prompt = chance.choice([[], [0], [0, tokenizer.eos_token_id]])
        tokens = chance.choices(range(len(tokenizer) + 1), k=chance.randrange(9))
        whole = tokenizer.decode(prompt + tokens, skip_special_tokens=True)
        assert "a" * bool(prompt) + "".join(text.chunks(prompt, tokens)) == whole


def test_a_piece_comes_before_the_next_token_is_asked_for():
    tokenizer = of_bytes()
    tokens = iter(tokenizer.encode("é!"))
    assert next(text_of(texts.of_processor(tokenizer)).chunks([], tokens)) == "é"
    assert list(tokens) == tokenizer.encode("!")


def test_no_part_of_the_prompt_comes_back():
    tokenizer = of_bytes()
    chunks = text_of(texts.of_processor(tokenizer)).chunks
    assert list(chunks(tokenizer.encode("kept\ufffd"), tokenizer.encode("ok"))) == ["o", "k"]
    tokenizer = with_byte_fallback()
    ids = tokenizer.convert_tokens_to_ids(["a", "<0xC3>", "<0xA9>", "<0xE4>", "▁b"])
    chunks = text_of(texts.of_processor(tokenizer)).chunks
    assert "".join(chunks(ids[:3], ids[3:])) == "\ufffd b"
    assert "".join(chunks(ids[1:3], ids[1:3])) == "é"


@dataclasses.dataclass
class Message:
    role: object
    content: str
    tool_calls: object = None


Role = enum.Enum("Role", {"USER": "user"}, type=str)
MESSAGES = [
    Message(Role.USER, "é <b>"),
    {"role": "assistant", "content": None, "reasoning": "why", "more": {"x": None, "y": (1, 2)}},
    types.SimpleNamespace(model_dump=lambda: {"role": "tool", "content": object(), "name": None}),
]


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }} {{ eos_token }}",
        "{{ messages }}",
        "{% for m in messages %}{{ m.role }} {{ 'tool_calls' in m }} {{ m.thinking }}{% endfor %}",
        "{{ messages | tojson }} {{ messages | tojson(true, 1) }} {{ 1 | tojson(indent=2) }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "  {% for m in messages %}\n{{ strftime_now(format='%Y') }}{% break %}{% endfor %}\n",
        {"default": "usual", "tool_use": "other"},
    ],
    ids=lambda template: str(template)[:30],
)
def test_a_chat_is_rendered_as_transformers_renders_it(template):
    tokenizer = of_bytes(chat_template=template)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert text_of(texts.of_processor(tokenizer)).encode(MESSAGES) == expected


def test_special_tokens_in_a_prompt_are_treated_as_the_tokenizer_says():
    tokenizer = of_bytes(split_special_tokens=True)
    assert text_of(texts.of_processor(tokenizer)).encode("<end>") == tokenizer.encode("<end>")
    template = "{{ messages[0].content }}<end>"
    tokenizer = of_bytes(chat_template=template, sanitize_control_tokens=True)
    text, chat = text_of(texts.of_processor(tokenizer)), [{"role": "user", "content": "hi"}]
    assert text.encode(chat) == tokenizer.apply_chat_template(chat)["input_ids"]
    with pytest.raises(ArgumentError, match="control token '<end>'"):
        text.encode([{"role": "user", "content": "hi<end>"}])


WORDS = [f"w{at}" for at in range(differential.WORDS - 1)]


def saved(folder, words=WORDS, shift=0.0):
    model = differential.new_model("yarn")
    model.lm_head.weight.data += shift
    model.save_pretrained(folder)
    of_words(words).save_pretrained(folder)


def test_added_tokens_come_with_the_processor(tmp_path):
    saved(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert text_of(texts.saved_with(model)).encode("w5") == [5]
    tokenizer.add_tokens(["<call>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(ArgumentError, match=r"resized .* processor=tokenizer"):
        tvmcast.compile(model).generate("w5")
    processor = types.SimpleNamespace(tokenizer=tokenizer, chat_template="w3 <call>")
    loaded = pickle.loads(pickle.dumps(tvmcast.compile(model, processor=processor)))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "forced_eos_token_id": 24}
    expected = tokenizer.decode(model.generate(torch.tensor([[3, 24]]), **options)[0, 2:])
    assert loaded.generate([Message("user", "")], **options) == f" {expected}"
    assert expected.endswith("<call>")


def test_a_processor_is_checked_before_compiling():
    model = differential.new_model("yarn")
    with pytest.raises(ArgumentError, match=r"processor: expected .* got str"):
        tvmcast.compile(model, processor="gpt2")
    with pytest.raises(ArgumentError, match="processor: only a transformers model"):
        tvmcast.compile(model.model, processor=of_bytes())


def test_the_tokenizer_is_that_of_the_models_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "models--some--model", "a" * 40, "b" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(new)
    saved(repository / "snapshots" / old, WORDS[::-1], shift=1.0)
    saved(repository / "snapshots" / new)

    def found(revision):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return texts.saved_with(load("some/model", revision=revision, cache_dir=tmp_path))

    assert [text_of(found(revision)).encode("w0") for revision in (old, "main")] == [[22], [0]]
    saved(repository / "snapshots" / old, WORDS[::-1])
    assert "does not say which revision" in found(old)


def test_a_repositorys_tokenizer_code_is_neither_run_nor_asked_about(tmp_path, monkeypatch):
    saved(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    (tmp_path / "own.py").write_text("raise SystemExit")
    # For a kind of model that it knows, transformers would use a class of its own unasked.
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("it asked"))
    assert "without running its repository's code" in texts.saved_with(model)
