"""A tiny chat model whose tokens are bytes, so that it can write any text, and its artifact."""

import functools
import tempfile
from pathlib import Path

import tokenizers
import transformers
from generators import CAUSAL, seeded

import tvmcast

TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}"
    "{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}</s>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
_folder = tempfile.TemporaryDirectory()


@functools.cache
def built():
    """The model, its tokenizer, and the artifact's path."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, eos_token="</s>"
    )
    tokens = {"vocab_size": 260, "eos_token_id": 256, "pad_token_id": None}
    model = seeded(transformers.LlamaConfig(**CAUSAL | tokens, max_position_embeddings=1000))
    # Plain letters, digits and punctuation, which tests can cut anywhere.
    model.generation_config.suppress_tokens = [*range(94, 220), *range(221, 256), 257, 258, 259]
    path = Path(_folder.name) / "tiny.tvmcast"
    tvmcast.compile(model, processor=tokenizer).save(path)
    return model, tokenizer, path


def answer(prompt, count, template=None, **options):
    """What transformers adds to a text, or answers to messages."""
    model, tokenizer, _ = built()
    if not isinstance(prompt, str):
        template = template or {"add_generation_prompt": True}
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, **template)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    new = model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def asked(text):
    return [{"role": "user", "content": text}]
