"""`tvmcast exec`, and a device under another name. Each needs a process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
from checks import assert_same, run_script

from tvmcast.cli.commands import main

TRAINING = """
    import atexit, io, json, pickle, sys
    import torch
    from choice import device

    class Model(torch.nn.Linear):
        pass

    torch.manual_seed(0)
    model, x = Model(4, 2).to(device), torch.randn(3, 4)
    x = x.pin_memory().cuda(non_blocking=True) if device == "cuda" else x
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
    fast = torch.compile(
        lambda x: model(x) + torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
    )
    with torch.autocast(device_type=device, dtype=torch.bfloat16):
        y = fast(x)
    scaler.scale(y.float().sum()).backward()
    scaler.step(optimizer)
    torch.save(model.weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
    atexit.register(lambda: print(json.dumps({
        "process": [__name__, __file__, sys.argv, sys.path[0], len(pickle.dumps(Model))],
        "amp": [str(y.dtype), scaler.get_scale()],
        "weight": loaded.tolist(),
        "devices": [y.device.type, loaded.device.type, torch.device(device).type],
        "library": torch.cuda.amp.common.amp_definitely_not_available(),
    })))
    sys.exit(3)
"""


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the oracle is the script's CPU branch")
def test_a_script_for_cuda_trains_on_the_device_as_it_does_under_python(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(textwrap.dedent(TRAINING))
    (tmp_path / "job/choice.py").write_text(
        'import torch\ndevice = "cuda" if torch.cuda.is_available() else "cpu"'
    )
    line = ["job/train.py", "--name", "its own", "--", "-h"]
    ours = python(tmp_path, "-m", "tvmcast", "exec", "--name", "acme", *line)
    assert ours.returncode == 3, ours.stderr
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    actual, expected = json.loads(ours.stdout), json.loads(python(tmp_path, *line).stdout)
    assert (actual.pop("devices"), expected.pop("devices")) == (["acme"] * 3, ["cpu"] * 3)
    assert_same(torch.tensor(actual.pop("weight")), torch.tensor(expected.pop("weight")))
    assert actual == expected


def test_a_script_that_fails_shows_only_its_own_frames(tmp_path):
    (tmp_path / "fails.py").write_text(
        "import torch\n"
        "print(torch.accelerator.current_accelerator(), torch.device('cuda'))\n"
        "open('missing')"
    )
    finished = python(tmp_path, "-m", "tvmcast", "exec", "--keep-cuda", "fails.py")
    assert (finished.returncode, finished.stdout) == (1, "tvm cuda\n")
    assert finished.stderr.count('File "') == 1 and 'fails.py", line 3' in finished.stderr


def test_a_missing_script_is_an_error(tmp_path, capsys):
    assert main(["exec", str(tmp_path / "absent.py")]) == 2
    assert "absent.py" in capsys.readouterr().err


def test_a_device_takes_its_owners_name_and_its_targets_amp_dtypes():
    script = """
        import pytest, torch, tvmcast
        from tvmcast.compiler.backends.target import Target
        from tvmcast.runtime.device import backend

        for name in ("", "Acme", "npu2", "a:b", 1, "cuda", "hip", "nn", "eval", "leaf", "for"):
            with pytest.raises(ValueError, match="^name "):
                tvmcast.device(name=name)
        Target.amp_dtypes = ("bfloat16",)
        device = tvmcast.device("llvm", name="acme")
        assert device == tvmcast.device() == torch.device("acme:0") and not hasattr(torch, "tvm")
        assert torch.acme.get_amp_supported_dtype() == [torch.bfloat16]
        with pytest.warns(UserWarning, match="not supported"):
            torch.autocast("acme", torch.float16)
        with pytest.raises(RuntimeError, match="already named 'acme'"):
            tvmcast.device(name="tvm")
        x, layer = torch.ones(2, 2).acme(), torch.nn.Linear(2, 2).acme()
        for region in (torch.autocast("acme"), tvmcast.autocast(policy="bfloat16")):
            with region:
                assert layer(x).dtype is torch.bfloat16
        assert torch.rand(2, device="acme", generator=torch.Generator("acme")).is_acme
        # On other hardware than the host, the device itself runs torch.compile's graphs.
        backend.current().device = backend.BackendDevice("other")
        y = torch.compile(lambda x: x @ x)(x)
        assert "matmul" in str(tvmcast.pending(y))
        print(y, tvmcast.metrics().fallbacks)
    """
    assert run_script(script).endswith("[2., 2.]], device='acme:0') {}")
