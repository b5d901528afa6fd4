"""`compile` with no example takes all of a transformers model's inputs, or says which it needs."""

import pytest
import torch
import transformers
from checks import assert_same, in_sweep, slow

import tvmcast
from tvmcast.runtime.artifact import migrations
from tvmcast.runtime.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("no_grad")
LAYER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT, VISION = LAYER | {"vocab_size": 60}, LAYER | {"image_size": 16, "patch_size": 8}


def built(family, **options):
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.parametrize("family", ["clip", in_sweep("siglip")])
def test_texts_and_images_each_have_a_batch_of_their_own(family, tmp_path):
    model = built(family, text_config=dict(TEXT), vision_config=dict(VISION))
    tvmcast.compile(model).save(tmp_path / "model")
    loaded, mask = tvmcast.load(tmp_path / "model"), torch.tensor([[1, 1, 0], [1, 1, 1]])
    for texts, images, more in [((2, 3), 3, {"attention_mask": mask}), ((4, 7), 1, {})]:
        given = {"input_ids": torch.randint(60, texts), **more}
        given["pixel_values"] = torch.randn(images, 3, 16, 16)
        assert_same(loaded(**given).logits_per_image, model(**given).logits_per_image, slack=10)


@slow
def test_a_pixel_mask_is_taken_and_may_be_left_out():
    stage = {"hidden_sizes": [8], "depths": [1], "embedding_size": 8, "out_features": ["stage1"]}
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    model = built("detr", backbone_config=transformers.ResNetConfig(**stage), init_std=0.3, **sizes)
    compiled, mask = tvmcast.compile(model), torch.ones(2, 40, 48, dtype=torch.int64)
    mask[0, :, 30:] = 0
    for more in ({"pixel_mask": mask}, {}):
        given = {"pixel_values": torch.randn(2, 3, 40, 48), **more}
        assert_same(compiled(**given).last_hidden_state, model(**given).last_hidden_state, slack=50)


@slow
def test_padded_speech_is_masked():
    convolutions = {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [5]}
    model = built("wav2vec2", **LAYER, **convolutions, num_conv_pos_embeddings=4)
    x, mask = torch.randn(2, 90), (torch.arange(90) < torch.tensor([[50], [90]])).long()
    assert_same(tvmcast.compile(model)(x, mask).last_hidden_state, model(x, mask).last_hidden_state)


def test_an_input_that_cannot_be_worked_out_is_named():
    model = built("siglip2", text_config=dict(TEXT), vision_config=LAYER | {"patch_size": 8})
    with pytest.raises((ArgumentError, RuntimeError), match="spatial_shapes"):
        tvmcast.compile(model)


def test_a_stored_default_that_is_a_number_fills_a_tensor_like_the_first():
    old = {"format_version": 3, "inputs": [{"name": "ids"}], "defaults": {"attention_mask": 1}}
    assert migrations.migrated(old, {})["defaults"] == {"attention_mask": [1, "ids", [0, 1]]}
