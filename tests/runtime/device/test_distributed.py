"""torch.distributed on the device, with two processes over loopback. ranks.py has the checks."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from checks import SUPPORT, SWEEP
from trainers import Tagger, fine_tune, fit, history

CHECKS = """collectives point_to_point distributed_tensors ddp ddp_with_unused_parameters fsdp
    hugging_face_ddp lightning_ddp""".split()  # noqa: SIM905
if SWEEP:
    CHECKS += ["ddp_accumulating", "ddp_options", "fsdp_in_bfloat16", "hugging_face_fsdp"]
# It comes last, because only one rank is left after it.
CHECKS.append("a_dead_rank")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_processes_match_one(tmp_path, monkeypatch):
    # An earlier Lightning run leaves this behind, and Accelerate would look for other ranks.
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    alone = fine_tune(Tagger(0.0), tmp_path / "alone", transformers)
    torch.save(history(alone), tmp_path / "one_process.pt")
    alone = fit(tmp_path / "alone", "auto", accelerator="cpu")
    torch.save(alone.state_dict(), tmp_path / "one_process.ckpt")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    finished = subprocess.run(
        [*torchrun, *loopback, SUPPORT / "ranks.py", tmp_path, *CHECKS],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    failed = [name for name in CHECKS if len(list(tmp_path.glob(f"{name}.[01]"))) < 2]
    assert not failed and finished.returncode == 0, finished.stdout + finished.stderr


def test_a_freed_storage_has_no_value(device):
    tensor = torch.ones(4, device=device)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage was freed"):
        tensor.cpu()
    tensor.untyped_storage().resize_(16)
    assert tensor.copy_(torch.arange(4.0)).tolist() == [0, 1, 2, 3]


def test_a_stream_has_the_numbers_that_fully_shard_reads(device):
    ours, theirs = torch.tvm.current_stream(), torch.Stream(device)
    for name in ("stream_id", "device_index", "device_type"):
        assert getattr(ours, name) == getattr(theirs, name)
