"""An untested library or operating system gets a clear error, before anything is patched."""

import pickle
import pkgutil
import re
import sys
import tomllib
from importlib import import_module, metadata, util
from pathlib import Path

import pytest
import torch
from checks import ROOT, run_script
from packaging.requirements import Requirement

import tvmcast
from tvmcast.runtime import torch_compat
from tvmcast.runtime.core import versions
from tvmcast.runtime.torch_compat import patches

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {k: v for k, v in PROJECT["optional-dependencies"].items() if k not in ("dev", "bench")}
NEEDED = (x for group in (PROJECT["dependencies"], *EXTRAS.values()) for x in group)
RANGES = [Requirement(x) for x in NEEDED if not x.startswith("tvmcast[")]


def import_again(name):
    """Runs a module's source, and leaves the imported module as it is."""
    spec = import_module(name).__spec__
    spec = util.spec_from_file_location(name, spec.origin)
    spec.loader.exec_module(util.module_from_spec(spec))


@pytest.mark.parametrize("wanted", RANGES, ids=lambda wanted: wanted.name)
def test_a_range_is_bounded_and_holds_what_is_tested(wanted):
    assert {"<", "=="} & {bound.operator for bound in wanted.specifier}
    assert metadata.version(wanted.name) in wanted.specifier
    if wanted.name in versions.TESTED:
        releases = (f"{major}.{minor}" for major in range(10) for minor in range(100))
        assert tuple(wanted.specifier.filter(releases)) == versions.TESTED[wanted.name]


def test_every_private_name_under_torch_is_checked():
    checked = [f"{name}." for name in torch_compat.CHECKED.split()]
    for path in (ROOT / "runtime" / "torch_compat").glob("*.py"):
        code = re.sub(r'(?m)^\s*(from|import) .*|"torch[\w.]*"', "", path.read_text())
        for name in re.findall(r"\btorch\.(?!ops\.)((?:\w+\.)*?_(?!_)[\w.]+)", code):
            is_checked = any(f"{name}.".startswith(x) or x.startswith(f"{name}.") for x in checked)
            assert is_checked, f"add {name} of {path.name} to torch_compat.CHECKED"


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [
        ("runtime.torch_compat", "torch._C", "_len_torch_dispatch_stack"),
        ("runtime.torch_compat.tracing", "torch._guards", "detect_fake_mode"),
        ("runtime.torch_compat.dispatcher", "torch._dynamo.types", "FrameAction"),
        ("compiler.frontends.transformers.internals", "transformers.cache_utils", "DummyLayer"),
        ("compiler.frontends.transformers.internals", "transformers.masking_utils", "is_tracing"),
        ("runtime.torch_compat.control_flow", "torch._higher_order_ops.scan", "scan_op"),
        ("huggingface.trainer", "transformers.Trainer", "_save_rng_state"),
        ("huggingface.trainer", "accelerate.state.AcceleratorState", "_reset_state"),
    ],
)
def test_a_missing_private_name_is_named_with_the_versions(ours, theirs, name, monkeypatch):
    import_module(f"tvmcast.{ours}")
    library = theirs.partition(".")[0]
    installed, tested = sys.modules[library].__version__, versions.TESTED[library][0]
    with monkeypatch.context() as patch, pytest.raises(tvmcast.TvmcastError) as raised:
        patch.delattr(sys.modules.get(theirs) or pkgutil.resolve_name(theirs), name)
        import_again(f"tvmcast.{ours}")
    assert name in str(raised.value)
    assert f"{library} {installed} is installed, and tvmcast supports {tested}" in str(raised.value)


def test_a_missing_private_name_of_lightning_is_named():
    trainer = import_module("lightning").Trainer(
        strategy=tvmcast.lightning.Strategy(), logger=False
    )
    del trainer._accelerator_connector._precision_flag
    with pytest.raises(ImportError, match=r"'_precision_flag'\. lightning [\d.]+ is installed"):
        trainer.strategy.setup(trainer)


def test_an_untested_pytorch_is_refused_before_the_device_changes_it():
    script = """
        import torch, tvmcast
        from tvmcast import device
        torch.__version__ = "2.130.0"
        try:
            device()
        except tvmcast.TvmcastError as error:
            print(error, hasattr(torch, "tvm"))
    """
    assert re.search(r"torch 2\.130\.0 is installed.* supports 2\.13.* False$", run_script(script))


def virtual_methods(header):
    """A class's slots under the Itanium ABI, where a destructor takes two."""
    text = (Path(torch.__file__).parent / "include" / header).read_text()
    names = re.findall(r"(?m)^  virtual [^(]*?(~?\w+)\(", text)
    return [name for name in names for _ in range(1 + name.startswith("~"))]


def test_the_patched_slots_are_those_of_pytorchs_headers():
    guard = virtual_methods("c10/core/impl/DeviceGuardImplInterface.h")
    hooks = virtual_methods("ATen/detail/AcceleratorHooksInterface.h")
    assert [guard[slot] for slot in patches._IDENTITY_METHODS] == [
        *("type", "exchangeDevice", "getDevice", "getStream", "getDefaultStream"),
        *("getStreamFromGlobalPool", "getNewStream", "exchangeStream"),
    ]
    assert hooks[patches._PINNED_ALLOCATOR_METHOD] == "getPinnedMemoryAllocator"
    added = set(virtual_methods("ATen/detail/PrivateUse1HooksInterface.h")) - set(hooks)
    assert max(len(guard), len(hooks) + len(added)) <= patches._TABLE_LENGTH


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_operating_system_gets_one_sentence(platform):
    script = f"""
        import os, sys
        sys.platform, sys.modules["fcntl"] = {platform!r}, None
        del os.register_at_fork
        try:
            import tvmcast
        except ImportError as error:
            print(error)
    """
    assert run_script(script) == f"tvmcast runs only on Linux, and this system is {platform!r}"


def test_the_arguments_in_a_released_checkpoint_find_their_class():
    for name in ("TrainingArguments", "Seq2SeqTrainingArguments"):
        found = pickle.loads(f"ctvmcast.huggingface.arguments\n{name}\n.".encode())
        assert found is getattr(tvmcast.huggingface, name)
