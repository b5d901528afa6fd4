"""The process stays alive, and leaves nothing behind, when the machine or the model is awkward."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_same, check, run_script, slow
from torch import nn, randn

import tvmcast
from tvmcast.runtime.core import atomic, cores
from tvmcast.runtime.execution import threads


def test_helper_threads_end_before_python_does(tmp_path):
    tvmcast.compile(nn.Linear(200, 200).eval(), (randn(90, 200),)).save(path := tmp_path / "model")
    script = f"""
        import atexit, sys, threading
        sys.modules["torch"] = None
        # Registered first, so it runs last.
        atexit.register(lambda: print(threading.active_count(), model(x).shape))
        import numpy, tvmcast
        tvmcast.set_num_threads(6)
        model, x = tvmcast.load({str(path)!r}), numpy.ones((90, 200), "float32")
        model(x)
        print(threading.active_count())
    """
    assert run_script(script).splitlines() == ["6", "1 (90, 200)"]


def test_with_no_room_for_files_the_code_is_built_in_memory():
    script = """
        import resource, torch, tvmcast, warnings
        tvmcast.compile(torch.neg, (torch.ones(1),))
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
        with warnings.catch_warnings(record=True) as caught:
            x = torch.ones(2)
            print(tvmcast.compile(lambda x: x.cumsum(0) * 3, (x,))(x).tolist())
        print(*(warning.message for warning in caught))
    """
    result, warning = run_script(script).splitlines()
    assert result == "[3.0, 6.0]" and "built in memory" in warning and "512 bytes" in warning


def test_a_linker_that_fails_is_reported(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.warns(RuntimeWarning, match="linking with false failed"):
        compiled = check(lambda x: x.tan() * 1.125, randn(3))
    with (
        pytest.raises(tvmcast.TvmcastError, match="cannot be linked"),
        pytest.warns(RuntimeWarning),
    ):
        compiled.save("never written")


def test_several_threads_compile_at_once():
    def compile_and_call(size):
        model, x = nn.Sequential(nn.Linear(5, size), nn.Softmax(1)).eval(), randn(4, 5)
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        return tvmcast.compile(model, (x,), dynamic_shapes=shapes)(x[:3]), model, x[:3]

    with ThreadPoolExecutor(4) as pool:
        for actual, model, x in list(pool.map(compile_and_call, range(3, 9))):
            assert_same(actual, model(x).detach())


def test_ctrl_c_anywhere_in_a_call_leaves_the_team_free():
    model, x = nn.Linear(128, 128).eval(), randn(128, 128)
    compiled, interrupted = tvmcast.compile(model, (x,)), 0

    def interrupt_at(step):
        steps = iter(range(step))

        def trace(frame, event, _):
            # Python handles a signal as a function starts, and when one of C's has returned.
            is_ours = frame.f_code.co_filename == threads.__file__
            if is_ours and event in ("call", "c_return") and next(steps, None) is None:
                raise KeyboardInterrupt

        return trace

    tvmcast.set_num_threads(2)
    for step in range(30):
        sys.setprofile(interrupt_at(step))
        try:
            compiled(x)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.setprofile(None)
        assert not any(team.lock.locked() for team in threads._pool.teams)
    tvmcast.set_num_threads(None)
    assert 3 < interrupted < 30
    assert_same(compiled(x), model(x).detach())


@pytest.mark.parametrize(
    "between", [lambda x: x, lambda x: x.flip(0) + 1, lambda x: torch.cat([x[1:], x[:1]])]
)
def test_a_long_chain_of_views(between):
    def model(x):
        for _ in range(40):
            x = between(x.permute(2, 0, 1).reshape(6, 5, 7))
        return x, x[0] @ x[1].t()

    check(model, randn(6, 5, 7))


@slow
def test_a_deep_model_with_three_dynamic_sizes_is_saved(tmp_path):
    def model(*sequences):
        for _ in range(12):
            a, b, c = sequences
            sequences = [(x @ y.T).softmax(-1) @ y + x / 2 for x, y in ((a, b), (b, c), (c, a))]
        return sequences

    shapes = ({0: torch.export.Dim.DYNAMIC},) * 3
    tvmcast.compile(model, (randn(4, 6), randn(5, 6), randn(7, 6)), dynamic_shapes=shapes).save(
        tmp_path / "model"
    )
    given = randn(9, 6), randn(2, 6), randn(30, 6)
    assert_same(tvmcast.load(tmp_path / "model")(*given), model(*given), slack=20)


def test_a_save_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    (tmp_path / f".{'a' * 16}.partial").write_text("abandoned")
    (tmp_path / f".{'b' * 16}.partial" / "lib").mkdir(parents=True)
    (tmp_path / "mine.partial").write_text("the user's")
    with atomic.replacing(tmp_path / "slow") as in_progress:
        tvmcast.Policy.default().save(tmp_path / "quick")
        in_progress.write_text("done")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.partial", "quick", "slow"]


@pytest.mark.parametrize(
    ("memberships", "files", "count"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/hidden",
            {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_keep_to_a_containers_quota(memberships, files, count, tmp_path, monkeypatch):
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(threads, "within_quota", cores.within_quota.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert tvmcast.get_num_threads() == count
