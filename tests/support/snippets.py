"""Runs one Python example of the docs as it is printed, in the current folder.

python snippets.py docs/api.md 0
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORTS = """
import numpy as np, torch, transformers, tvmcast
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers import AutoProcessor, AutoTokenizer
"""
DENSE = """
layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)
model, x = torch.nn.Sequential(*layers).eval(), torch.randn(8, 64)
args, kwargs, samples = (x,), {}, [(torch.randn(8, 64),) for _ in range(4)]
policy, shapes = tvmcast.Policy.default("llvm", "float16"), ({0: torch.export.Dim("rows")},)
"""
LOSS = """
class Loss(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()
model, x = Loss(8, 8), torch.randn(4, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
CHAT = """
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = language_model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
x = ids = tokenizer("A compiler is", return_tensors="pt").input_ids
messages = [{"role": "user", "content": "Name a cat."}]
partial_answer = {"role": "assistant", "content": "Its name is"}
tools = [{"type": "function", "function": {"name": "purr", "parameters": {"type": "object"}}}]
"""
COMPILED_CHAT = CHAT + "chat = tvmcast.compile(model, precision='int8')\n"
SERVER = """
import atexit, openai, subprocess, sys, time, urllib.request
chat.save("chat.tvmcast")
command = [sys.executable.rpartition("/")[0] + "/tvmcast", "serve", "chat.tvmcast"]
atexit.register(subprocess.Popen(command).terminate)
for _ in range(100):
    try:
        urllib.request.urlopen("http://127.0.0.1:8000/health")
        break
    except OSError:
        time.sleep(0.3)
"""
IMAGES = """
import PIL.Image
name = "HuggingFaceTB/SmolVLM-256M-Instruct"
processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
image, prompt = PIL.Image.new("RGB", (64, 64), "red"), "User:<image>Which colour?\\nAssistant:"
"""
SPEECH = """
name, samples = "openai/whisper-tiny", np.sin(np.arange(16_000, dtype="float32") / 9) / 4
speech = tvmcast.compile(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name))
features = AutoProcessor.from_pretrained(name)(samples, sampling_rate=16_000).input_features
"""
BERT = """
from transformers import BertConfig, BertForSequenceClassification, BertModel
config = BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8, vocab_size=50)
ids, mask = torch.randint(50, (2, 7)), torch.ones(2, 7, dtype=torch.int64)
"""
ONNX = """
inputs = {"input_ids": ids, "attention_mask": mask}
options = {"kwargs": inputs, "output_names": ["last_hidden_state"]}
torch.onnx.export(BertModel(config).eval(), (), "model.onnx", **options)
"""
TRAINER = """
model, collator = BertForSequenceClassification(config), transformers.default_data_collator
train_dataset = eval_dataset = [{"input_ids": row, "labels": 1} for row in ids]
"""
RANK = """
import os
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", RANK="0", WORLD_SIZE="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
"""
OP = """
@torch.library.custom_op("mine::ramp", mutates_args=())
def _(x: torch.Tensor, slope: float) -> torch.Tensor:
    return x + torch.arange(x.shape[-1]) * slope
_.register_fake(lambda x, slope: torch.empty_like(x))
"""
BACKEND = """
from tvmcast import extend
policy, Driver = lambda dtype: tvmcast.Policy.default("cuda", dtype), object
"""
SCORE = "accuracy = lambda run: -(run(x) - model(x)).abs().mean().item()\n"

SETUPS: dict[str, list[str | None]] = {
    "README.md": ["", ""],
    "docs/api.md": [
        DENSE,
        DENSE + "import tvm\nmy_pass = tvm.relax.transform.CanonicalizeBindings()",
    ],
    # Parts of tvmcast's own source.
    "docs/architecture.md": [None] * 4,
    "docs/artifacts.md": [DENSE],
    "docs/control-flow.md": [""],
    "docs/device.md": [LOSS, LOSS, DENSE],
    "docs/embeddings.md": ["from sentence_transformers import CrossEncoder, SentenceTransformer"],
    "docs/extending.md": [OP, DENSE + BACKEND],
    "docs/generation.md": [CHAT, CHAT, COMPILED_CHAT, IMAGES, SPEECH],
    # It needs a GPU.
    "docs/gpu.md": [None],
    "docs/onnx.md": [BERT + ONNX],
    "docs/optimize.md": [CHAT],
    "docs/precision.md": [DENSE, CHAT + DENSE, "", DENSE, DENSE + SCORE],
    "docs/reports.md": [DENSE],
    "docs/serving.md": [COMPILED_CHAT + SERVER],
    "docs/training.md": [BERT + TRAINER, "import lightning", LOSS + RANK],
}
"""For each example of a page, what it takes for granted. None is for one that cannot run."""


def examples(page: str) -> list[str]:
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


if __name__ == "__main__":
    page, number = sys.argv[1], int(sys.argv[2])
    imports = "" if page == "README.md" else IMPORTS
    exec(f"{imports}{SETUPS[page][number]}\n{examples(page)[number]}", {"__name__": "example"})
