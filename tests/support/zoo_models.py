"""The zoo's families, and how each is made tiny and given inputs."""

import dataclasses
import inspect
import re

import torch
import transformers

WORDS, WIDTH, SIDE, PATCH, PAD = 96, 32, 32, 8, 1
FIRST_PLAIN, FIRST_SPECIAL = 3, 80
"""Prompts take their tokens from between these."""

GROUPS = {
    "Causal": """llama mistral qwen2 qwen3 gemma2 gemma3_text gemma4_text phi3 gpt2 gpt_neox opt
        bloom falcon olmo3 smollm3 cohere2 apertus""",
    "Mixtures of experts": """mixtral qwen3_moe gpt_oss deepseek_v3 deepseek_v4 granitemoe olmoe
        glm4_moe llama4_text minimax_m2""",
    "Hybrids": """lfm2 lfm3 qwen3_5_text qwen3_next mamba mamba2 falcon_h1 jamba nemotron_h
        granitemoehybrid kimi_linear""",
    "Encoders": "bert xlm-roberta distilbert deberta-v2 modernbert mpnet longformer eurobert",
    "Encoder-decoders": "t5 bart marian t5gemma",
    "Vision": """vit swin convnext resnet dinov2 dinov3_vit mobilenet_v2 segformer
        depth_anything""",
    "Detection": "detr rt_detr yolos owlv2",
    "Speech": "whisper moonshine wav2vec2 parakeet_ctc audio-spectrogram-transformer",
    "Multimodal": "clip siglip llava idefics3 paligemma gemma3 qwen2_5_vl qwen3_vl",
    "Diffusion": "UNet2DConditionModel AutoencoderKL FluxTransformer2DModel",
}
FAMILIES = {name: group for group, names in GROUPS.items() for name in names.split()}

_HEADS = {
    "Causal": "CausalLM",
    "Mixtures of experts": "CausalLM",
    "Hybrids": "CausalLM",
    "Encoders": "MaskedLM",
    "Encoder-decoders": "Seq2SeqLM",
    "Vision": "DepthEstimation SemanticSegmentation ImageClassification",
    "Detection": "ObjectDetection ZeroShotObjectDetection",
    "Speech": "SpeechSeq2Seq CTC AudioClassification",
    "Multimodal": "ImageTextToText",
}
"""The first of these auto classes that knows a family builds it, or else AutoModel."""

_LAYERS = r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_(num_hidden_)?layers|depth"
_LIMITS = {
    r".*vocab_size.*": WORDS,
    _LAYERS: 2,
    r".*(key_value|kv|key)_heads": 2,
    r".*heads?": 4,
    r"qk_(rope|nope)_head_dim|.*head_dim|d_kv|.*state_size|mamba_d_state|query_pre_attn_scalar": 8,
    r".*(intermediate_size|ffn_dim|d_ff|mlp_dim).*|mamba_d_ssm": 2 * WIDTH,
    r".*_rank|mamba_d_head": 16,
    r".*(hidden_(size|dim)|embed(ding)?_(size|dim)|proj(ection)?_(size|dim)).*": WIDTH,
    r"d_model|dim|n_embd|pooler_output_size|.*conv_(dim|channels)|.*coder_in_channels": WIDTH,
    r"num_experts_per_tok(en)?|n_groups?|topk_group|o_groups": 2,
    r"(num|n)_(local_|routed_)?experts": 8,
    r"first_k_dense_replace|depths": 1,
    r"sliding_window|local_attention|attention_window|.*chunk_size|index_topk": 4,
    r"image_size": SIDE,
    r"patch_size": PATCH,
    r"num_(queries|detection_tokens)|num_mel_bins|num_conv_pos_embeddings": 16,
    r"max_(source|target)_positions": 32,
}
"""By a setting's name, the most that it may be. The first pattern that matches counts."""

_NOT_ALWAYS_DERIVED = ("num_key_value_heads", "head_dim", "pad_token_id")
"""Any other setting whose default is None is left for the class to work out."""

_RESNET = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [WIDTH] * 4}
_RESNET |= {"depths": [1] * 4, "out_indices": [4]}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_OVERRIDES = {
    "deepseek_v3": {"num_key_value_heads": 4},
    "kimi_linear": {"num_key_value_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_d_head": 16},
    "falcon_h1": {"mamba_d_head": 16},
    "t5": {"decoder_start_token_id": 0},
    "rt_detr": {"backbone_config": {"out_indices": [2, 3, 4]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 16},
    "nemotron_h": {"mamba_head_dim": 16},
    "swin": {"num_heads": [2] * 4, "embed_dim": 8, "window_size": 2, "patch_size": 2},
    "segformer": {"num_attention_heads": [2] * 4},
    "detr": {"backbone_config": _RESNET},
    "depth_anything": {"backbone_config": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}},
    "audio-spectrogram-transformer": {"max_length": 64},
    "gemma3": {"mm_tokens_per_image": 4},
    "qwen2_5_vl": {"text_config": _ROPE, "vision_config": {"fullatt_block_indexes": [1]}},
    "qwen3_vl": {"text_config": _ROPE, "vision_config": {"deepstack_visual_indexes": [0]}},
}
_BLOCKS = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
_DIFFUSERS = {
    "UNet2DConditionModel": _BLOCKS
    | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 2}
    | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": WIDTH},
    "AutoencoderKL": _BLOCKS
    | {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    },
    "FluxTransformer2DModel": {"num_layers": 1, "num_single_layers": 1, "in_channels": 4}
    | {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 8)}
    | {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH},
}


def _limited(name, value):
    if isinstance(value, list | tuple):
        return type(value)(_limited(name, x) for x in value)
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$", name):
        ends = {"pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
        return ends.get(name, value if value < FIRST_PLAIN else FIRST_SPECIAL + value % 16)
    return min([value, *[most for key, most in _LIMITS.items() if re.fullmatch(key, name)][:1]])


def shrunk(config, overrides):
    """A tiny configuration with the features of `config`, and one layer of each of its kinds."""
    settings, whole = {}, config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for field in dataclasses.fields(config):
        name, value = field.name, whole.get(config.attribute_map.get(field.name, field.name))
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            if "model_type" not in (given := overrides.get(name, {})):
                overrides = overrides | {name: shrunk(inner, given)}
        elif name.endswith("layer_types") and value and len(value) == layers:
            settings[name] = list(dict.fromkeys(value))
        elif value is not None and (field.default is not None or name in _NOT_ALWAYS_DERIVED):
            settings[name] = _limited(name, value)
    if kinds := [name for name in settings if name.endswith("layer_types")]:
        settings["num_hidden_layers"] = count = max(2, *(len(settings[name]) for name in kinds))
        settings |= {name: (settings[name] * count)[:count] for name in kinds}
    return type(config)(**settings | overrides)


def _randomised(model):
    """Gives each layer a gain near one, so that every weight shows in the results."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Some families start these near zero. The image then fades, and a top-k has only ties.
            module.reset_parameters()
        for weight in module.parameters(recurse=False):
            if weight.ndim < 2:
                weight.data += 0.1 * torch.randn_like(weight)
            else:
                terms = weight[0].numel() if hasattr(module, "kernel_size") else weight.shape[-1]
                weight.data.normal_(std=terms**-0.5)
    return model.eval()


def new_model(name):
    torch.manual_seed(0)
    if name in _DIFFUSERS:
        import diffusers

        return _randomised(getattr(diffusers, name)(**_DIFFUSERS[name]))
    overrides = _OVERRIDES.get(name, {})
    config = shrunk(transformers.AutoConfig.for_model(name), overrides)
    config.num_labels = 10
    kinds = (getattr(transformers, f"AutoModelFor{x}") for x in _HEADS[FAMILIES[name]].split())
    kind = next((x for x in kinds if type(config) in x._model_mapping), transformers.AutoModel)
    return _randomised(kind.from_config(config))


def _diffusion_inputs(name, rows, side):
    text, time = torch.randn(rows, side // 2, WIDTH), torch.rand(rows)
    if name == "AutoencoderKL":
        return {"sample": torch.randn(rows, 3, side, side)}
    if name == "UNet2DConditionModel":
        sample = torch.randn(rows, 4, side, side)
        return {"sample": sample, "timestep": 100 * time, "encoder_hidden_states": text}
    return {
        "hidden_states": torch.randn(rows, side, 4),
        "encoder_hidden_states": text,
        "pooled_projections": torch.randn(rows, WIDTH),
        "timestep": time,
        "img_ids": torch.randint(4, (side, 3)).float(),
        "txt_ids": torch.zeros(side // 2, 3),
    }


def _with_images(model, inputs, takes):
    """Adds an image to each prompt, as the family's processor would."""
    ids, vision = inputs["input_ids"], model.config.vision_config
    images = {"pixel_values": torch.randn(len(ids), 3, SIDE, SIDE)}
    if "pixel_attention_mask" in takes:
        images["pixel_values"] = images["pixel_values"][:, None]
    if "image_grid_thw" in takes:
        grid = torch.tensor([[1, 4, 2 + 2 * len(ids)]] * len(ids))
        patches = int(grid.prod(1).sum()), 3 * vision.temporal_patch_size * PATCH**2
        images = {"pixel_values": torch.randn(patches), "image_grid_thw": grid}
    count = model.get_image_features(**images, return_dict=True).pooler_output[0].shape[-2]
    marks = torch.full((len(ids), count), model.config.image_token_id)
    ids = torch.cat([ids[:, :-2], marks, ids[:, -2:]], 1)
    types = {x: (ids == marks[0, 0]).long() for x in ("token_type_ids", "mm_token_type_ids")}
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    return inputs | images | {key: x for key, x in types.items() if key in takes}


def inputs_for(name, model, is_second):
    """One short row, or three longer ones with padding. An image grows if the model lets it."""
    rows, length = (3, 11) if is_second else (1, 6)
    if name in _DIFFUSERS:
        return _diffusion_inputs(name, rows, 12 if is_second else 8)
    takes, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    if "input_ids" in takes:
        ids = torch.randint(FIRST_PLAIN, FIRST_SPECIAL, (rows, length))
        is_left = model.can_generate() and not config.is_encoder_decoder
        ids[1:2, slice(3) if is_left else slice(-3, None)] = PAD
        inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
        if "pixel_values" in takes and model.can_generate():
            return _with_images(model, inputs, takes)
    if "pixel_values" in takes:
        is_fixed = "interpolate_pos_encoding" in takes and FAMILIES[name] != "Detection"
        side = 3 * SIDE if is_second and not (is_fixed or inputs) else SIDE
        side *= 1 + (name == "rt_detr" and not is_second)
        inputs["pixel_values"] = torch.randn(rows, 3, side, side)
    elif name == "whisper":
        inputs["input_features"] = torch.randn(rows, 16, 2 * config.max_source_positions)
    elif "input_features" in takes:
        inputs["input_features"] = torch.randn(rows, 8 * length, 16)
    elif "input_values" in takes:
        shape = (config.max_length, 16) if hasattr(config, "num_mel_bins") else (500 * length,)
        inputs["input_values"] = torch.randn(rows, *shape)
    return inputs
