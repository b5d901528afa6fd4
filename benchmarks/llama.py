"""llama.cpp on transformers' Llama or Granite mixture, through its C interface and no sampler."""

import ctypes
import json
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import transformers

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)
_CONTEXT, _BATCH = 1024, 512


def _tensors(model: Any, architecture: gguf.MODEL_ARCH) -> Iterator[tuple[str, np.ndarray]]:
    """The weights, under llama.cpp's names and in its layouts."""
    config = model.config
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values, block = parameter.detach().numpy(), "blk.{}".format(*name.split(".")[2:3] or [""])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbouring features, where transformers pairs the halves of a head.
            halves = values.reshape(-1, 2, _head_size(config) // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if name.endswith("router.weight"):
            yield f"{block}.ffn_gate_inp.weight", values
        elif ".experts." in name:
            parts = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
            for part, stack in zip(parts, np.split(values, len(parts), 1)):
                yield f"{block}.ffn_{part}_exps.weight", stack.astype(np.float16)
        else:
            stored = values.astype(np.float16 if values.ndim == 2 else np.float32)
            yield names.get_name(name, try_suffixes=(".weight",)), stored


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    """Both families have byte-level BPE."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    writer.add_token_merges([" ".join(pair) for pair in merges])


def write_f16(model: Any, path: Path) -> None:
    config = model.config
    architecture = {name: x for x, name in gguf.MODEL_ARCH_NAMES.items()}[config.model_type]
    writer = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)
    if architecture == gguf.MODEL_ARCH.GRANITE_MOE:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_vocab_size(config.vocab_size)
    _add_vocabulary(writer, transformers.AutoTokenizer.from_pretrained(model.name_or_path))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for name, values in _tensors(model, architecture):
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(source: Path, path: Path, kind: str) -> None:
    llama_cpp.llama_log_set(_QUIET, None)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise to {kind}")


class Llama:
    def __init__(
        self,
        path: Path,
        threads: int,
        flash_attention: bool,
        context: int = _CONTEXT,
        sequences: int = 1,
    ) -> None:
        llama_cpp.llama_log_set(_QUIET, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = context * sequences, _BATCH, _BATCH
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        weakref.finalize(self, llama_cpp.llama_model_free, model)
        weakref.finalize(self, llama_cpp.llama_free, self._context)

    def decode(self, entries: list[tuple[int, int, int]], scored: int) -> np.ndarray:
        """Reads (token, position, sequence) entries, and gives the scores after the last few."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.token[at], batch.pos[at], batch.seq_id[at][0] = entry
            batch.n_seq_id[at], batch.logits[at] = 1, at >= len(entries) - scored
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (scored, self._vocabulary))

    def read(self, tokens: list[int], start: int, scored: int = 1, sequence: int = 0) -> np.ndarray:
        """Forgets a sequence from `start` on, and reads these tokens in their place."""
        llama_cpp.llama_memory_seq_rm(
            llama_cpp.llama_get_memory(self._context), sequence, start, -1
        )
        entries = [(token, at, sequence) for at, token in enumerate(tokens, start)]
        for first in range(0, len(entries), _BATCH):
            scores = self.decode(entries[first : first + _BATCH], scored)
        return scores

    def logits(self, prompt: list[int]) -> np.ndarray:
        return self.read(prompt, 0, len(prompt)).copy()

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = [int(self.read(prompt, 0).argmax())]
        for position in range(len(prompt), len(prompt) + count - 1):
            tokens.append(int(self.read(tokens[-1:], position).argmax()))
        return tokens
