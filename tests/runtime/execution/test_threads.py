"""The thread team, beside PyTorch's, other callers and forks."""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import FIXTURES, assert_same, run_script
from torch import nn, randn

import tvmcast
from tvmcast.compiler import limits
from tvmcast.compiler.backends import support
from tvmcast.runtime.core import cores
from tvmcast.runtime.execution import threads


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
        for count in (1, 3, 5, 40):
            tvmcast.set_num_threads(count)
            assert tvmcast.get_num_threads() == count
            assert_same(compiled(x), model(x))
    finally:
        tvmcast.set_num_threads(None)
    with pytest.raises(tvmcast.TvmcastError, match="thread count"):
        tvmcast.set_num_threads(0)


@pytest.mark.parametrize(
    ("variable", "count"), [("", 2), ("3", 3), (" 5,2", 5), ("0", 2), ("-1", 2), ("many", 2)]
)
def test_without_pytorch_the_count_is_of_physical_cores(variable, count, tmp_path, monkeypatch):
    for cpu in (10, 11, 12, 13):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{10 + cpu % 2},{12 + cpu % 2}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(cores, "within_quota", int)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {10, 11, 12, 13})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with monkeypatch.context() as without:
        without.delitem(sys.modules, "torch")
        assert tvmcast.get_num_threads() == count


@pytest.fixture
def teams(monkeypatch):
    """The threads and the chunks of each call, with 64 threads to share."""
    support.install_thread_pool()
    seen, run = [], threads._native["run"]

    def noting(address, *args):
        (team,) = (x for x in threads._pool.teams if x.address == address)
        seen.append((team.words[threads._THREADS], team.words[threads._CHUNKS]))
        run(address, *args)

    monkeypatch.setitem(threads._native, "run", noting)
    monkeypatch.setattr(threads, "_pool", pool := threads._Pool())
    monkeypatch.setattr(threads, "_requested", 64)
    pool._openmp = [0, 0]
    yield seen
    pool.close()


def test_callers_that_overlap_share_the_threads(pair, teams):
    (model, compiled), x = pair, randn(900, 96)
    with contextlib.ExitStack() as running:
        for _ in range(4):
            assert_same(compiled(x), model(x))
            running.enter_context(threads._pool.teams[-1].lock)
    assert teams == [(64, 1024), (32, 512), (21, 512), (16, 256)]


def test_a_stored_artifacts_kernels_get_the_chunks_that_they_have():
    plan = tvmcast.load(FIXTURES / "v2.tvmcast")._instance.program.functions["main"].plan
    assert plan.most_chunks == 256


def test_the_kernel_that_measures_the_peak_runs_on_a_team(teams, monkeypatch):
    monkeypatch.setattr(limits, "_STEPS", 100)
    limits.flops_a_second()
    assert set(teams) == {(64, 256)}


@pytest.mark.parametrize("count", [2, 12])
def test_calls_from_several_threads(pair, count, monkeypatch):
    monkeypatch.setattr(threads, "_requested", count)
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
