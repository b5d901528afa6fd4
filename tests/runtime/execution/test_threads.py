"""The thread team, beside PyTorch's, other callers and forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_same, run_script
from torch import nn, randn

import tvmcast


@pytest.fixture(scope="module")
def pair():
    model = nn.Sequential(nn.Linear(96, 256), nn.GELU(), nn.Linear(256, 64)).eval()
    rows = ({0: torch.export.Dim("rows")},)
    return model, tvmcast.compile(model, (randn(64, 96),), dynamic_shapes=rows)


def test_the_count_follows_torch_until_it_is_set(pair):
    model, compiled = pair
    x = randn(200, 96)
    assert tvmcast.get_num_threads() == torch.get_num_threads()
    try:
        for count in (1, 3, 5):
            tvmcast.set_num_threads(count)
            assert tvmcast.get_num_threads() == count
            assert_same(compiled(x), model(x))
    finally:
        tvmcast.set_num_threads(None)
    with pytest.raises(tvmcast.TvmcastError, match="thread count"):
        tvmcast.set_num_threads(0)


def test_calls_from_several_threads(pair):
    model, compiled = pair
    inputs = [randn(30 + number, 96) for number in range(200)]
    with ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(model, inputs)))


SETUP = """
        import os, threading, torch, tvmcast
        torch.set_num_threads(2)
        model, x = torch.nn.Linear(256, 256).eval(), torch.randn(256, 256)
        compiled = tvmcast.compile(model, (x,))
        expected = compiled(x).numpy()
"""


def test_affinity_is_left_alone():
    # In its own process, because libraries that other tests load may pin their own threads.
    script = """
        tasks = map(int, os.listdir("/proc/self/task"))
        print({frozenset(os.sched_getaffinity(task)) for task in tasks})
    """
    assert run_script(SETUP + script) == str({frozenset(os.sched_getaffinity(0))})


def test_threads_do_not_multiply_with_callers():
    script = """
        called, counted = threading.Barrier(9), threading.Event()

        def call():
            for _ in range(20):
                compiled(x)
            called.wait()
            counted.wait()

        before = len(os.listdir("/proc/self/task"))
        for _ in range(8):
            threading.Thread(target=call).start()
        called.wait()
        print(len(os.listdir("/proc/self/task")) - before - 8)
        counted.set()
    """
    assert int(run_script(SETUP + script)) <= 1


def test_a_forked_child_can_call():
    script = """
        if os.fork() == 0:
            strided = x.numpy().repeat(2, 1)[:, ::2]
            same = [(compiled(y).numpy() == expected).all() for y in (x, torch.from_numpy(strided))]
            os._exit(0 if all(same) else 1)
        print(os.wait()[1], (compiled(x).numpy() == expected).all())
    """
    assert run_script(SETUP + script, timeout=90) == "0 True"
