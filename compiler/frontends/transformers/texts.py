"""Finds a generator's tokenizer, and describes it for `runtime/generation/text.py`."""

import json
import zlib
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from transformers import PreTrainedModel

from tvmcast.runtime.errors import ArgumentError

_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")
_ROWS = 256


def _packed(tokenizer: Any, template: Any) -> bytes:
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    cleans = not is_bpe or getattr(tokenizer, insists, False)
    sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
    document = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "clean_up_tokenization_spaces": bool(cleans and tokenizer.clean_up_tokenization_spaces),
        "control_tokens": [x for x in tokenizer.get_added_vocab() if sanitizes and x.strip()],
    }
    return zlib.compress(json.dumps(document).encode())


def of_processor(processor: Any) -> bytes:
    """The `tokenizer` section for a tokenizer, or for a processor that holds one."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ArgumentError(
            "processor: expected one of transformers' tokenizers that the tokenizers package "
            f"runs, or a processor with one, got {type(processor).__name__}"
        )
    return _packed(tokenizer, getattr(processor, "chat_template", None) or tokenizer.chat_template)


def _has_embedding_of(model: PreTrainedModel, folder: Path) -> bool:
    """Whether the folder's weights hold the first rows of the model's embedding."""
    table = (model.get_output_embeddings() or model.get_input_embeddings()).weight
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for stored in map(file.get_slice, file.keys()):
                if stored.get_shape() == list(table.shape) and torch.equal(
                    stored[:_ROWS].to(table), table[:_ROWS]
                ):
                    return True
    return False


def _folders(model: PreTrainedModel) -> list[Path]:
    """The folders that the model may have been loaded from.

    A model does not record its revision, but loading it left a snapshot in the hub's cache.
    """
    if Path(name := model.name_or_path).is_dir():
        return [Path(name)]
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    snapshots = cache / f"models--{name.replace('/', '--')}" / "snapshots"
    folders = sorted(config.parent for config in snapshots.glob("*/config.json"))
    folders = [x for x in folders if any(any(x.glob(kind)) for kind in _WEIGHTS)] or folders
    return [x for x in folders if folders[1:] and _has_embedding_of(model, x)] or folders


def _vocabulary_size(config: Any) -> int | None:
    return getattr(config.get_text_config(decoder=True), "vocab_size", None)


def _saved_size(folder: Path, model: PreTrainedModel) -> int | None:
    try:
        return _vocabulary_size(type(model.config).from_json_file(folder / "config.json"))
    except Exception:
        return None


def _saved_in(folder: Path, model: PreTrainedModel) -> bytes | str:
    """The `tokenizer` section, or why there is none."""
    name = model.name_or_path
    revision = {} if Path(name).is_dir() else {"revision": folder.name}
    try:
        found = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, **revision
        )
    except (OSError, ValueError, TypeError, ImportError):
        return "the model came with no tokenizer that loads without running its repository's code"
    # From a folder without its files, transformers makes a tokenizer of special tokens alone.
    if not hasattr(found, "backend_tokenizer") or len(found) <= len(found.all_special_tokens):
        return "the model came with no tokenizer"
    size = _vocabulary_size(model.config)
    if size != len(found) and _saved_size(folder, model) not in (None, size):
        return "the model's vocabulary was resized after its tokenizer was saved"
    return of_processor(found)


def saved_with(model: PreTrainedModel) -> bytes | str:
    """The `tokenizer` section for the one saved with the model, or why there is none."""
    if not model.name_or_path:
        return "the model came with no tokenizer"
    found = {_saved_in(folder, model) for folder in _folders(model)}
    if not found:
        return "neither a folder nor the hub's cache holds the model's files"
    if len(found) > 1:
        return "the model does not say which revision it is, and so which tokenizer is its own"
    return found.pop()
