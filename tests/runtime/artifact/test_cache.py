"""The disk cache."""

import os
import stat
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import check, run_script
from torch import nn, randn

import tvmcast
from tvmcast.compiler import code_cache
from tvmcast.compiler.backends import cpu, llvm
from tvmcast.runtime.artifact import cache

KEY = "0" * 64


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMCAST_CACHE_DIR", str(tmp_path / "a cäche"))
    return tmp_path / "a cäche"


def compiles(size=5, **options):
    """Each call has new weights, and checks the result."""
    tvmcast.metrics(reset=True)
    check(nn.Linear(size, 4).half().float(), randn(2, size), **options)
    return tvmcast.metrics().compiles


def test_a_second_process_builds_nothing_for_any_entrance():
    script = """
        import torch, tvmcast
        model, x = torch.nn.Linear(5, 4).eval().requires_grad_(False), torch.randn(2, 5)
        expected = model(x)
        results = [tvmcast.compile(model, (x,))(x), torch.compile(model, backend="tvmcast")(x)]
        results.append(model.to(tvmcast.device())(x.to("tvm")).cpu())
        assert all(torch.allclose(result, expected, atol=1e-6) for result in results)
        print(tvmcast.metrics().compiles, tvmcast.metrics().cache_hits)
    """
    with ThreadPoolExecutor(2) as racing:
        assert any(output != "0 3" for output in list(racing.map(run_script, [script] * 2)))
    assert run_script(script) == "0 3"


def test_the_key_covers_graph_policy_target_and_versions(monkeypatch):
    assert [compiles(), compiles()] == [1, 0]
    assert [compiles(6), compiles(precision="float16"), compiles(target="llvm:x86-64-v2")] == [
        1
    ] * 3
    monkeypatch.setattr(torch, "__version__", "9.9")
    monkeypatch.setattr(code_cache, "_versions", code_cache._versions.__wrapped__)
    assert compiles() == 1


@pytest.fixture
def scheduled(monkeypatch):
    """Compiles some layers as a new process would, and gives the kernels that were not on disk."""
    names, schedule = [], cpu.schedule
    monkeypatch.setattr(cpu, "schedule", lambda *args: names.append(args[0]) or schedule(*args))

    def compiled(*layers, **options):
        names.clear()
        monkeypatch.setattr(llvm, "_built", OrderedDict())
        check(nn.Sequential(*layers), randn(300, 64), **options)
        return sorted(name.split("_")[0] for name in names)

    return compiled


def test_graphs_share_kernels_on_disk(scheduled, monkeypatch):
    layer, kernels = nn.Linear(64, 64, bias=False), ["copy", "gemm", "reduce"]
    assert scheduled(layer, nn.Softmax(-1)) == kernels
    built = llvm._built
    assert scheduled(layer, nn.LogSoftmax(-1)) == ["reduce"]
    loaded = [(unit, built[key]) for key, unit in llvm._built.items() if key in built]
    assert all(ours == theirs for ours, theirs in loaded) and any(x.parallel for x, _ in loaded)
    assert scheduled(layer, nn.Softmax(-1), target="llvm:x86-64-v2") == kernels
    monkeypatch.setattr(code_cache, "_versions", lambda: "another")
    assert scheduled(layer, nn.Softmax(-1)) == kernels


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-99] + b"?" * 99),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_exposed_entry_costs_one_recompile(folder, scheduled, damage):
    kernels = scheduled(nn.Linear(64, 4))
    for entry in folder.iterdir():
        damage(entry)
    assert scheduled(nn.Linear(64, 4)) == kernels
    tvmcast.metrics(reset=True)
    assert scheduled(nn.Linear(64, 4)) == [] and tvmcast.metrics().compiles == 0


def test_a_folder_that_cannot_be_written_costs_only_recompiles(folder):
    folder.write_text("a file in its place")
    assert [compiles(), compiles()] == [1, 1]


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, 4321, -1)


EXPOSURES = {
    "group": lambda path: path.chmod(0o770),
    "others": lambda path: path.chmod(0o707),
    "owner": give_away,
}


@pytest.mark.parametrize("how", EXPOSURES)
@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_folder_that_others_could_write_is_not_used(folder, monkeypatch, recwarn, how, level):
    (folder.parent / "link").symlink_to(folder / "a" / "b")
    monkeypatch.setenv("TVMCAST_CACHE_DIR", str(folder.parent / "link"))
    cache.store(KEY, {}, {"code": [b"first"]})
    assert cache.load(KEY) and not cache.obstacle()
    EXPOSURES[how](exposed := folder.joinpath(*"ab"[:level]))
    cache.store("1" * 64, {}, {"code": [b"second"]})
    assert cache.load(KEY) is None and len(cache.entries()) == 1
    assert [str(each.message) for each in recwarn] == [f"the disk cache is off: {cache.obstacle()}"]
    assert str(exposed) in cache.obstacle()


def test_a_sticky_folder_may_hold_the_cache_but_not_be_it(folder):
    folder.parent.chmod(0o1777)
    assert [compiles(), compiles()] == [1, 0]
    folder.chmod(0o1777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert compiles() == 1


@pytest.mark.parametrize("how", [*EXPOSURES, "link"])
def test_an_entry_that_others_could_write_is_replaced(folder, how):
    cache.store(KEY, {}, {"code": [b"theirs"]})
    (entry,) = folder.iterdir()
    (elsewhere := folder.parent / "elsewhere").write_bytes(before := entry.read_bytes())
    if how == "link":
        entry.unlink()
        entry.symlink_to(elsewhere)
    else:
        EXPOSURES[how](entry)
    assert cache.load(KEY) is None
    cache.store(KEY, {}, {"code": [b"ours"]})
    assert cache.load(KEY).sections["code"] == b"ours" and elsewhere.read_bytes() == before


def test_what_the_cache_makes_is_private_under_any_umask(folder, monkeypatch):
    monkeypatch.setenv("TVMCAST_CACHE_DIR", str(folder / "below"))
    before = os.umask(0)
    try:
        cache.store(KEY, {}, {"code": [b"ours"]})
    finally:
        os.umask(before)
    made = [folder, *folder.rglob("*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in made] == [0o700, 0o700, 0o600]


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    # Once their kernels are in memory, each graph makes one entry.
    assert [compiles(size) for size in (5, 6, 7)] == [1, 1, 1]
    cache.shrink(0)
    compiles(5)
    (folder / "notes.txt").write_text("not ours")
    monkeypatch.setenv("TVMCAST_CACHE_MB", str(2.5 * cache.entries()[0].nbytes / 2**20))
    assert [compiles(size) for size in (6, 5, 7, 5, 6)] == [1, 0, 1, 0, 1]
    assert sum(entry.nbytes for entry in cache.entries()) <= cache.capacity()
    assert (folder / "notes.txt").exists()
