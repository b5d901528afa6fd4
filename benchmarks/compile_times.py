"""Seconds from a model to its first result, each in a new process with an empty cache.

With `--against PYTHON`, the tvmcast of that interpreter takes turns with this one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import models
import results
import torch
import transformers
from timing import seconds

import tvmcast

Job = Callable[[], object]
SMALL = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
PROMPT = torch.arange(3, 11)[None]


def benchmark_model(name: str) -> Job:
    case = models.CASES[name]()
    return lambda: tvmcast.compile(case.model, case.args, dynamic_shapes=case.dynamic_shapes)(
        *case.args
    )


def generator(model: torch.nn.Module, precision: str = "float32") -> Job:
    return lambda: tvmcast.compile(model.eval(), precision=precision).generate(
        PROMPT, max_new_tokens=2, do_sample=False
    )


def smollm() -> Job:
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    return generator(models.pretrained(transformers.AutoModelForCausalLM, name), "int8")


def llama(layers: int) -> Job:
    config = transformers.LlamaConfig(**SMALL, **HEADS, num_hidden_layers=layers)
    return generator(transformers.LlamaForCausalLM(config))


def qwen3() -> Job:
    config = transformers.Qwen3Config(**SMALL, **HEADS, head_dim=16, num_hidden_layers=2)
    model = transformers.Qwen3ForCausalLM(config).eval()
    return lambda: tvmcast.optimize(model).generate(PROMPT, max_new_tokens=3, do_sample=False)


def two_sizes(model: torch.nn.Module, *sides: int) -> Job:
    def job() -> None:
        fast = tvmcast.optimize(model.eval())
        for side in sides:
            fast(pixel_values=torch.randn(1, 3, side, side))

    return job


def swin() -> Job:
    config = transformers.SwinConfig(
        image_size=64, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    )
    return two_sizes(transformers.SwinModel(config), 64, 96)


def rt_detr() -> Job:
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[32, 48, 64],
        decoder_in_channels=[32] * 3,
        decoder_layers=2,
        num_queries=20,
        **dict.fromkeys(["encoder_hidden_dim", "d_model"], 32),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 64),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    )
    return two_sizes(transformers.RTDetrForObjectDetection(config), 64, 96)


JOBS: dict[str, Callable[[], Job]] = {
    "smollm2-360m-int8": smollm,
    **{name: partial(benchmark_model, name) for name in models.PRETRAINED | models.WIDER},
    **{name: partial(benchmark_model, name) for name in models.STREAMS | models.SEEDED},
    "qwen3": qwen3,
    "swin": swin,
    "rt-detr": rt_detr,
}
DEPTHS = {f"llama-{layers}": partial(llama, layers) for layers in (2, 32)}
WARM = "minilm-128, warm"


def measure(name: str) -> float:
    """Compiling a small model first does the imports."""
    torch.manual_seed(0)
    job = (JOBS | DEPTHS)[name.removesuffix(", warm")]()
    tvmcast.compile(torch.nn.Linear(3, 3).eval(), (torch.ones(1, 3),))
    return seconds(job)


def in_new_process(python: str, name: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command, variables = [python, __file__, "--one", name], {"TVMCAST_CACHE_DIR": cache}
        for _ in range(1 + (name == WARM)):
            printed = subprocess.check_output(command, env=os.environ | variables)
    return float(printed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*JOBS, *DEPTHS, WARM])
    parser.add_argument("--against", metavar="PYTHON")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(measure(*options.names))
        return
    ratios = {}
    for name in options.names:
        figures = {"seconds": in_new_process(sys.executable, name)}
        if options.against:
            theirs = in_new_process(options.against, name)
            figures["speedup"] = ratios[name] = theirs / figures["seconds"]
        results.record("compiles", name, figures)
    if cold := [ratio for name, ratio in ratios.items() if name in JOBS]:
        print(
            f"geometric mean of the speeds from cold caches: {statistics.geometric_mean(cold):.2f}"
        )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main()
