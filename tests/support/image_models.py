"""Tiny seeded vision-language models, and prompts as their processors would give them."""

import torch
import transformers

IMAGE, SIDE = 59, 16
TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "eos_token_id": None,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": 4,
    "initializer_range": 0.3,
}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
GRID = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
GRID |= {"out_hidden_size": 32, "initializer_range": 0.3}
PERCEIVER = {"hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1}
PERCEIVER |= {"resampler_n_heads": 4, "resampler_head_dim": 8, "initializer_range": 0.3}
CLIP = {"vision_config": VISION | {"model_type": "clip_vision_model"}}
SIGLIP = {"vision_config": VISION | {"model_type": "siglip_vision_model"}}
GEMMA = {"text_config": TEXT | {"model_type": "gemma"}, "projection_dim": 32, "hidden_size": 32}


def _plain(tokens):
    def inputs(counts):
        return [[tokens] * n for n in counts], {"pixel_values": torch.randn(sum(counts), 3, 16, 16)}

    return inputs


def _tiled(counts):
    """Rows with fewer tiles are padded with zeros, and one tile has a border of padding."""
    is_real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    mask = is_real[..., None, None].repeat(1, 1, SIDE, SIDE)
    mask[-1, 0, :, 12:] = False
    pixels = torch.randn(*is_real.shape, 3, SIDE, SIDE) * mask[:, :, None]
    return [[4] * n for n in counts], {"pixel_values": pixels, "pixel_attention_mask": mask.long()}


def _grids(counts):
    grids = torch.tensor([[1, 4 + 2 * (at % 2), 6] for at in range(sum(counts))])
    tokens = [x.tolist() for x in (grids.prod(1) // 4).split(counts)]
    return tokens, {"pixel_values": torch.randn(grids.prod(1).sum(), 24), "image_grid_thw": grids}


def _any_resolution(counts):
    pixels, sizes = torch.randn(sum(counts), 3, 3, SIDE, SIDE), [[16, 32]] * sum(counts)
    return [[52] * n for n in counts], {"pixel_values": pixels, "image_sizes": torch.tensor(sizes)}


def _sized(counts):
    pixels, sizes = torch.randn(sum(counts), 3, SIDE, SIDE), [[16, 8]] * sum(counts)
    return [[2] * n for n in counts], {"pixel_values": pixels, "image_sizes": torch.tensor(sizes)}


# Each family's configuration, its images, and the name of its tokens' types.
FAMILIES = {
    "llava": (CLIP, _plain(16), None),
    "idefics3": ({"vision_config": VISION, "scale_factor": 2}, _tiled, None),
    "smolvlm": ({"vision_config": VISION, "scale_factor": 2}, _tiled, None),
    "gemma3": (
        {"vision_config": VISION, "text_config": TEXT | WINDOWS, "mm_tokens_per_image": 4},
        _plain(4),
        "token_type_ids",
    ),
    "paligemma": (
        {"vision_config": SIGLIP["vision_config"] | {"projection_dim": 32}, **GEMMA},
        _plain(16),
        "token_type_ids",
    ),
    "llava_next": ({**CLIP, "image_grid_pinpoints": [[16, 32], [32, 16]]}, _any_resolution, None),
    "vipllava": ({**CLIP, "vision_feature_layers": [-2, -1]}, _plain(16), None),
    "aya_vision": ({**SIGLIP, "alignment_intermediate_size": 32}, _plain(4), None),
    "internvl": ({"vision_config": VISION}, _plain(4), None),
    "idefics2": ({"vision_config": VISION, "perceiver_config": PERCEIVER}, _tiled, None),
    "mistral3": ({"vision_config": VISION | {"head_dim": 8}}, _sized, None),
    "cohere2_vision": ({**SIGLIP, "alignment_intermediate_size": 32}, _plain(4), None),
    "qwen2_5_vl": (
        {
            "vision_config": GRID | {"window_size": 8, "fullatt_block_indexes": [1]},
            "text_config": TEXT | SECTIONS,
        },
        _grids,
        "mm_token_type_ids",
    ),
    "qwen3_vl": (
        {
            "vision_config": GRID
            | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            "text_config": TEXT | SECTIONS,
        },
        _grids,
        "mm_token_type_ids",
    ),
}


def seeded(family):
    options = {"text_config": TEXT, "image_token_id": IMAGE, **FAMILIES[family][0]}
    options = {key: dict(x) if isinstance(x, dict) else x for key, x in options.items()}
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        # Some projectors start at zero, which would hide the images.
        for weight in (x for x in model.parameters() if x.ndim > 1 and not x.any()):
            weight.normal_(0, 0.3)
    model.generation_config.update(eos_token_id=None, pad_token_id=0, max_new_tokens=8)
    return model


def prompts(family, *counts, words=3):
    """A left-padded batch whose rows have these numbers of images."""
    _, images, types = FAMILIES[family]
    tokens, inputs = images(counts) if any(counts) else ([[]] * len(counts), {})
    rows = []
    for at, lengths in enumerate(tokens):
        rows.append(torch.randint(3, 50, (words + at,)).tolist())
        for length in lengths:
            rows[-1] += [IMAGE] * length + torch.randint(3, 50, (2,)).tolist()
    ids = torch.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
    if types and any(counts):
        inputs[types] = (ids == IMAGE).long() * (family != "paligemma")
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), **inputs}
