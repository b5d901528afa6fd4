"""An artifact for RISC-V, whose kernels run under qemu. TVM publishes no runtime for it."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from checks import assert_same
from torch import nn
from tvm.target import Target

import tvmcast
from tvmcast.runtime.artifact import container, safetensors
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.execution.memory import lay_out
from tvmcast.runtime.execution.plan import Plan

GCC = "riscv64-linux-gnu-gcc"
DRIVER = """
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef int Kernel(void *, int64_t *, int, int64_t *);
static _Alignas(64) char memory[BYTES];
static int64_t words[256] = {3, -1}, places[] = PLACES;
static void *library;

static int one_thread(int (*task)(int, void *, void *), void *data, int count) {
  struct { void *barrier; int32_t tasks; } team = {0, 1};
  return task(0, &team, data);
}

static int call(const char *name, int count, int64_t *numbers) {
  int64_t given[64] = {1, (int64_t)(words + 2)}, result[2];
  for (int at = 0; at < count; at++) given[2 * at + 2] = 1, given[2 * at + 3] = numbers[at];
  return ((Kernel *)dlsym(library, name))(0, given, count + 1, result);
}

int main(void) {
  if (!(library = dlopen("./kernels.so", RTLD_LAZY))) return fputs(dlerror(), stderr), 1;
  *(void **)dlsym(library, "__TVMBackendParallelLaunch") = one_thread;
  if (fread(memory, 1, BYTES, stdin) != BYTES) return 2;
  for (int at = 0; at < sizeof places / 8; at++) words[at + 2] = (int64_t)(memory + places[at]);
  if (CALLS) return 3;
  return fwrite(memory, 1, BYTES, stdout) != BYTES;
}
"""


@pytest.fixture(autouse=True)
def tools():
    if not (shutil.which(GCC) and shutil.which("qemu-riscv64")):
        reason = "needs qemu-user, gcc-riscv64-linux-gnu and libc6-dev-riscv64-cross"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def under_qemu(path, x):
    """The first output, from a C program that makes the plan's calls."""
    manifest, sections, _ = container.read(path)
    plan, stored = Plan.from_json(manifest["plan"]), safetensors.parse(sections["weights"])
    tensors = (spec.nbytes for spec in (*plan.inputs, *plan.outputs, *plan.constants))
    places, total = lay_out([evaluate(size, {}) for size in (*tensors, *plan.slots)])
    memory, weights = bytearray(total), (stored[name].data for name in manifest["constants"])
    for at, data in ((places[0], x.numpy().tobytes()), *zip(places[2:], weights)):
        memory[at : at + len(data)] = data

    def listed(numbers):
        return "{" + ", ".join(map(str, numbers)) + "}"

    calls = (
        f'call("__tvm_ffi_{name}", {len(given) + 1}, (int64_t[]){listed([at, *given])})'
        for at, (name, given) in enumerate(plan.calls)
    )
    macros = [f"-DBYTES={total}", f"-DPLACES={listed(places)}", f"-DCALLS={' || '.join(calls)}"]
    (path.parent / "kernels.so").write_bytes(sections["kernels"])
    (path.parent / "driver.c").write_text(DRIVER)
    subprocess.run([GCC, *macros, "driver.c", "-o", "driver"], cwd=path.parent, check=True)
    command = ["qemu-riscv64", "-L", "/usr/riscv64-linux-gnu", "driver"]
    after = subprocess.check_output(command, input=memory, cwd=path.parent)
    shape = plan.outputs[0].shape
    return torch.tensor(np.frombuffer(after, "f4", np.prod(shape), places[1]).reshape(shape))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@torch.no_grad()
def test_the_kernels_of_a_risc_v_artifact_give_eagers_answer(precision, tmp_path):
    layers = nn.Conv2d(3, 9, 3), nn.GELU(), nn.Flatten(), nn.Linear(900, 70), nn.Softmax(1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(5, 3, 12, 12)
    for weight in model.parameters():
        weight.copy_(weight.half())
    tvmcast.compile(model, (x,), target="llvm:riscv64", precision=precision).save(tmp_path / "m")
    assert_same(under_qemu(tmp_path / "m", x), model(x))


def test_the_abi_of_a_users_target_is_kept_and_the_compiler_can_be_named(tmp_path, monkeypatch):
    options = {"mtriple": "riscv64-linux-gnu", "mattr": ["+m", "+f", "+d"], "mabi": "lp64d"}
    target, log = Target({"kind": "llvm", **options}), tmp_path / "log"
    (compiler := tmp_path / "my cc").write_text(f'#!/bin/sh\necho "$1" >> {log}\nexec {GCC} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("TVMCAST_CC_RISCV64", "absent-cc")
    with pytest.raises(tvmcast.TvmcastError, match="TVMCAST_CC_RISCV64 names 'absent-cc'"):
        tvmcast.compile(torch.sin, (torch.randn(3),), target=target).save(tmp_path / "m")
    monkeypatch.setenv("TVMCAST_CC_RISCV64", f"'{compiler}' -O1")
    tvmcast.compile(torch.sin, (torch.randn(3),), target=target).save(tmp_path / "m")
    assert set(log.read_text().split()) == {"-O1"}
    assert json.loads(container.read(tmp_path / "m").manifest["target"]["name"])["mabi"] == "lp64d"
