"""Greedy generation with a Hugging Face causal model, compiled ahead of time."""

import argparse
import time

import torch
import transformers

import tvmcast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first compiler was written by")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--precision", default="float16")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    generator = tvmcast.compile(model, precision=options.precision, processor=tokenizer)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    start = time.perf_counter()
    tokens = generator.generate(prompt, max_new_tokens=options.tokens, do_sample=False)
    pace = (tokens.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)
    print(f"{tokenizer.decode(tokens[0])}\n\n{pace:.0f} tokens a second")


if __name__ == "__main__":
    main()
