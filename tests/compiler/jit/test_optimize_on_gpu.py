"""Models that live on a GPU, against their copies on the CPU. The emulator's device is global."""

import copy
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import emulator
import pytest
import torch
import transformers
from checks import HAS_GPU, assert_same, in_sweep
from generators import CAUSAL, SMALL, prompts, seeded
from gpu_cases import bert
from models import relative_error
from torch import nn, randn
from torch._subclasses import FakeTensorMode

import tvmcast
from tvmcast.compiler.backends.cuda import CudaTarget
from tvmcast.compiler.backends.rocm import RocmTarget
from tvmcast.compiler.jit import placing
from tvmcast.compiler.jit.kinds import ForPyTorch

DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_value_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_d_ssm": 64}
FAMILIES = {
    "llama": CAUSAL,
    "mixtral": CAUSAL | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": CAUSAL | DELTA,
    "falcon_h1": CAUSAL | MAMBA | {"mamba_chunk_size": 4},
    "mistral": CAUSAL | {"sliding_window": 4},
}


def start(target):
    if not HAS_GPU:
        from emulator import cuda_device

        cuda_device.install(target, pytest.MonkeyPatch())
    torch.set_grad_enabled(False)


@pytest.fixture(scope="module", params=["cuda:sm_80", in_sweep("rocm:gfx942")])
def with_a_gpu(request):
    """Calls a function of this file in a process that has one."""
    if bool(torch.version.cuda) != HAS_GPU or (HAS_GPU and "rocm" in request.param):
        pytest.skip("it needs PyTorch's CPU build and the emulator, or its CUDA build and a GPU")
    context = multiprocessing.get_context("spawn")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(os.path.dirname(__file__))
        with ProcessPoolExecutor(1, context, start, (request.param,)) as pool:
            yield lambda function, *args: pool.submit(function, *args).result()


def twins(model, **options):
    torch.manual_seed(0)
    tvmcast.metrics(reset=True)
    return tvmcast.optimize(copy.deepcopy(model).cuda(), **options), model


def encodes():
    model, (ids, mask) = bert()
    ours, theirs = twins(model)
    for length in (67, 40):
        args = ids[:, :length], mask[:, :length]
        result = ours(*(x.cuda() for x in args)).last_hidden_state
        assert result.is_cuda and relative_error(result.cpu(), theirs(*args)[0]) < 1e-5
    assert tvmcast.metrics().executions == 2 and not tvmcast.metrics().fallbacks


def generates(family):
    ours, theirs = twins(seeded(transformers.AutoConfig.for_model(family, **FAMILIES[family])))
    for given in (prompts(1, 7), prompts(2, 6, 2)):
        options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
        result = ours.generate(**{name: x.cuda() for name, x in given.items()}, **options)
        expected = theirs.generate(**given, **options)
        assert result.sequences.tolist() == expected.sequences.tolist()
        assert_same(torch.stack(result.logits).cpu(), torch.stack(expected.logits), 20)
        assert result.cache.layers[-1].keys.is_cuda
    assert tvmcast.metrics().executions == 16 and not tvmcast.metrics().fallbacks


def stays_on_the_gpu():
    ours, _ = twins(seeded(transformers.LlamaConfig(**CAUSAL)))
    token = torch.ones(1, 1, dtype=torch.int64).cuda()
    ours(token.repeat(1, 5), cache=(cache := transformers.DynamicCache()))
    for _ in range(3):
        with emulator.counting("copied_bytes", "graph_launches", "launches") as counted:
            ours(token, cache=cache)
    # The cache's length and its capacity.
    assert counted == {"copied_bytes": 16, "graph_launches": 1, "launches": 0}


class Scores(nn.Linear):
    def forward(self, x):
        scores = super().forward(x.to(self.weight.device))
        return scores, scores.argmax(-1).cpu()


def follows_changes():
    ours, theirs = twins(Scores(8, 5).eval())
    x = randn(3, 8)

    def assert_agree(given):
        scores, best = ours(given)
        assert scores.device == ours.weight.device and best.is_cpu
        assert_same((scores.cpu(), best), theirs(x))

    assert_agree(x.cuda())
    for model in (ours, theirs):
        model.weight.data.mul_(-2)
    assert_agree(x.cuda()), assert_agree(x)
    ours.cpu(), assert_agree(x)
    ours.cuda(), assert_agree(x.cuda())
    assert tvmcast.metrics().executions == 5 and not tvmcast.metrics().fallbacks
    tvmcast.set_strict(True)
    try:
        with torch.autocast("cuda"), pytest.raises(tvmcast.TvmcastError, match="autocast is on"):
            torch.set_autocast_enabled("cuda", True)
            ours(x.cuda())
    finally:
        tvmcast.set_strict(False)


def lacks_nvcc():
    ours, theirs = twins(nn.Linear(3, 3).eval())
    with pytest.MonkeyPatch.context() as patch, pytest.warns(match="install nvcc"):
        for kind in (CudaTarget, RocmTarget):
            patch.setattr(kind, "missing_tools", lambda _: "install nvcc")
        assert_same(ours(torch.ones(3).cuda()).cpu(), theirs(torch.ones(3)))
    assert tvmcast.metrics().fallbacks and not tvmcast.metrics().executions


def rounds_as_on_the_cpu(entrance):
    model = seeded(transformers.LlamaConfig(**SMALL | {"initializer_range": 0.1}))
    ids, options = prompts(1, 20)["input_ids"], {"precision": "int8", "calibration": None}
    ours, theirs = (entrance(x, **options) for x in (copy.deepcopy(model).cuda(), model))
    if entrance is tvmcast.compile:
        assert (
            ours.generate(ids.cuda(), max_new_tokens=3).tolist()
            == theirs.generate(ids, max_new_tokens=3).tolist()
        )
    else:
        assert relative_error(ours(ids.cuda()).logits.cpu(), theirs(ids).logits) < 0.01


def test_an_encoder(with_a_gpu):
    with_a_gpu(encodes)


@pytest.mark.parametrize("family", [*list(FAMILIES)[:3], *map(in_sweep, list(FAMILIES)[3:])])
def test_generation(family, with_a_gpu):
    with_a_gpu(generates, family)


@pytest.mark.skipif(HAS_GPU, reason="it needs the emulator's counts")
def test_a_step_is_one_graph_and_copies_no_tensor(with_a_gpu):
    with_a_gpu(stays_on_the_gpu)


def test_writes_moves_and_results_on_the_host(with_a_gpu):
    with_a_gpu(follows_changes)


def test_what_cannot_be_compiled_says_why(with_a_gpu):
    with_a_gpu(lacks_nvcc)
    with FakeTensorMode(), pytest.raises(ForPyTorch, match="on cuda:0 and cuda:1, and not"):
        placing.target_for([torch.empty(3, device=f"cuda:{at}") for at in (0, 1)], None)


@pytest.mark.parametrize("entrance", [tvmcast.optimize, in_sweep(tvmcast.compile)])
def test_a_language_model_is_rounded_as_on_the_cpu(entrance, with_a_gpu):
    with_a_gpu(rounds_as_on_the_cpu, entrance)
