"""Vision-language models give transformers' tokens, under `optimize` and from artifacts."""

import functools
import json

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from checks import assert_same, graphs_needed, in_sweep, run_script, slow
from image_models import IMAGE, SIDE, prompts, seeded
from models import pretrained

import tvmcast
from tvmcast.runtime.errors import ArgumentError, CaptureError
from tvmcast.runtime.generation import engine

pytestmark = [
    pytest.mark.filterwarnings("error::tvmcast.FallbackWarning"),
    pytest.mark.usefixtures("no_grad"),
]
OTHERS = ["llava", "smolvlm", "gemma3", "idefics2", "vipllava", "aya_vision", "internvl"]
OTHERS += ["cohere2_vision"]
ONLY_OPTIMIZE = ["llava_next", "mistral3", "qwen3_vl"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def path_of(family):
        tvmcast.compile(seeded(family)).save(path := tmp_path_factory.mktemp(family) / "chat")
        return path

    return path_of


def assert_same_tokens(fast, family, *counts, **options):
    given = prompts(family, *counts, **options)
    assert_same(fast.generate(**given), seeded(family).generate(**given))


@pytest.mark.parametrize(
    "family",
    ["qwen2_5_vl", *map(in_sweep, ["idefics3", "paligemma", *OTHERS, *ONLY_OPTIMIZE])],
)
def test_optimize_gives_eagers_tokens_alone_and_in_a_padded_batch(family):
    tvmcast.metrics(reset=True)
    fast = tvmcast.optimize(seeded(family))
    assert_same_tokens(fast, family, 1)
    assert_same_tokens(fast, family, 2, 0, 1)


@slow
@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_optimize_takes_pixels_in_a_plain_call(family):
    fast, given = tvmcast.optimize(seeded(family)), prompts(family, 2, 2) | {"use_cache": False}
    ours, theirs = fast(**given), seeded(family)(**given)
    seen = given["attention_mask"].bool()
    assert_same(ours.logits[seen], theirs.logits[seen], slack=10)
    assert_same(ours.image_outputs, theirs.image_outputs, slack=10)


@slow
def test_optimize_needs_no_further_graph_for_more_images_and_returns_their_features():
    fast, given = tvmcast.optimize(seeded("llava")), prompts("llava", 3)
    assert_same_tokens(fast, "llava", 1)
    tvmcast.metrics(reset=True)
    assert_same_tokens(fast, "llava", 3)
    encoded = {"image": fast.get_image_features(given.pop("pixel_values"), return_dict=True)}
    assert graphs_needed() == 0
    cache = transformers.DynamicCache(config=fast.config)
    result = fast(**given, mm_encoder_outputs=encoded, cache=cache, return_dict=True)
    assert result.image_outputs is encoded["image"]


@pytest.mark.parametrize("family", ["idefics3", "paligemma", *map(in_sweep, OTHERS)])
def test_an_artifact_gives_eagers_tokens_for_any_number_of_images(family, saved, monkeypatch):
    chat = tvmcast.load(saved(family))
    for counts in [(1,), (2, 0, 1)]:
        assert_same_tokens(chat, family, *counts)
    given = prompts(family, 3)
    assert_same(chat(**given).logits, seeded(family)(**given).logits, slack=10)
    # Runs of a long prompt then end inside an image.
    monkeypatch.setattr(engine, "RUN", 5)
    assert_same_tokens(chat, family, 3, 1)


@pytest.mark.parametrize("family", ["idefics3", in_sweep("llava"), in_sweep("gemma3")])
def test_an_artifact_needs_no_image(family, saved):
    chat = tvmcast.load(saved(family))
    assert_same_tokens(chat, family, 0, 0)
    assert_same_tokens(chat, family, 0, words=1)


def test_types_are_required_where_no_type_stands_for_none(saved):
    with pytest.raises(ArgumentError, match="needs token_type_ids"):
        tvmcast.load(saved("paligemma")).generate(**prompts("paligemma", 0))


@slow
def test_optimize_leaves_a_prompt_to_pytorch_if_its_mask_decides_what_tokens_see():
    with pytest.warns(tvmcast.FallbackWarning) as caught:
        assert_same_tokens(tvmcast.optimize(seeded("paligemma")), "paligemma", 0)
    # The others are about its pieces.
    assert "no token_type_ids" in str(caught.pop(tvmcast.FallbackWarning).message)


def test_each_sequence_for_a_prompt_sees_its_images_with_no_pixel_mask(saved):
    given = prompts("idefics3", 1, 2)
    del given["pixel_attention_mask"]
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    expected = seeded("idefics3").generate(**given).repeat_interleave(2, 0)
    assert_same(tvmcast.load(saved("idefics3")).generate(**given, **options), expected)


def test_images_need_no_pytorch(saved, tmp_path):
    given = prompts("idefics3", 2, 1)
    np.savez(tmp_path / "given.npz", **{name: x.numpy() for name, x in given.items()})
    printed = run_script(f"""
        import sys, numpy, tvmcast
        given = numpy.load("{tmp_path}/given.npz")
        print(tvmcast.load("{saved("idefics3")}").generate(**given).tolist())
        assert not {{"torch", "transformers"}} & sys.modules.keys()
    """)
    assert json.loads(printed) == seeded("idefics3").generate(**given).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_values": None}, "8 image tokens, and pixel_values gives features for 0"),
        ({"input_ids": [[3, IMAGE]], "attention_mask": None}, "1 image tokens, .* for 8"),
        ({"pixel_values": torch.ones(2, 3, SIDE, SIDE)}, r"'pixel_values': expected floats of"),
        ({"pixel_values": torch.ones(1, 2, 3, SIDE, 8)}, r"shape \('batch', tiles, 3, 16, 16\)"),
        ({"pixel_values": np.ones((1, 2, 3, SIDE, SIDE), np.uint8)}, "got uint8"),
        ({"pixel_attention_mask": torch.ones(2, 2, SIDE, SIDE)}, "expected a mask of shape"),
        ({"pixel_values_videos": torch.ones(1)}, "pixel_values_videos"),
    ],
)
def test_bad_images_are_refused_by_name(change, message, saved):
    with pytest.raises(ArgumentError, match=message):
        tvmcast.load(saved("idefics3")).generate(**prompts("idefics3", 2) | change)


@pytest.mark.parametrize(
    ("family", "reason"), [("qwen2_5_vl", "positions of their own"), ("llava_next", "image_sizes")]
)
def test_what_an_artifact_cannot_do_is_refused_when_compiling(family, reason):
    with pytest.raises(CaptureError, match=f"{reason}.*Use tvmcast.optimize"):
        tvmcast.compile(seeded(family))


def test_a_processor_that_keeps_an_images_shape_is_refused_when_compiling(tmp_path):
    sides = {"shortest_edge": 8, "longest_edge": SIDE}
    transformers.Idefics2ImageProcessorPil(size=sides).save_pretrained(tmp_path)
    model = seeded("idefics2")
    model.name_or_path = str(tmp_path)
    with pytest.raises(CaptureError, match="its processor gives them many sizes"):
        tvmcast.compile(model)


@slow
def test_a_model_in_16_bits_takes_pixels_in_32():
    model, given = seeded("llava").bfloat16(), prompts("llava", 2)
    ours, theirs = tvmcast.compile(model)(**given).logits, model(**given).logits
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@slow
def test_a_pretrained_model_describes_a_photograph_as_eager_does(download):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = download(pretrained, transformers.AutoModelForImageTextToText, name)
    processor = download(transformers.AutoProcessor.from_pretrained, name)
    text = "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"
    given = {"images": skimage.data.chelsea(), "text": text, "do_image_splitting": False}
    expected = model.generate(**processor(**given, return_tensors="pt"), max_new_tokens=12)
    found = tvmcast.compile(model).generate(**processor(**given), max_new_tokens=12)
    assert found.tolist() == expected.tolist() and "cat" in processor.decode(found[0]).lower()
