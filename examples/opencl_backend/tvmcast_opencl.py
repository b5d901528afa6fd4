"""A backend for any OpenCL device: TVM writes the kernels' source, and pyopencl runs it.

Once this package is installed, `compile`, torch.compile and the device take the target "ocl".
PyTorch keeps the name "opencl" for itself. PYOPENCL_CTX chooses among several devices.
"""

import importlib.metadata
from collections.abc import Sequence
from typing import Any

from tvmcast import Policy, extend


class OpenCL:
    """An `extend.Runtime`. One queue keeps copies and launches in order."""

    def __init__(self) -> None:
        # Every process that compiles loads this file, and most never open the device.
        import pyopencl

        self._cl = pyopencl
        self._context = pyopencl.create_some_context(interactive=False)
        self._queue = pyopencl.CommandQueue(self._context)

    def load(self, source: str) -> dict[str, Any]:
        program = self._cl.Program(self._context, source).build(["-w"])
        return {kernel.function_name: kernel for kernel in program.all_kernels()}

    def allocate(self, nbytes: int) -> Any:
        return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, nbytes)

    def upload(self, buffer: Any, data: memoryview) -> None:
        self._cl.enqueue_copy(self._queue, buffer, data, is_blocking=True)

    def download(self, buffer: Any, data: memoryview) -> None:
        self._cl.enqueue_copy(self._queue, data, buffer, is_blocking=True)

    def launch(
        self,
        program: dict[str, Any],
        name: str,
        arguments: Sequence[Any],
        grid: tuple[int, ...],
        block: tuple[int, ...],
    ) -> None:
        program[name].set_args(*arguments)
        threads = [blocks * each for blocks, each in zip(grid, block)]
        self._cl.enqueue_nd_range_kernel(self._queue, program[name], threads, block)


def policy(dtype: str) -> Policy:
    """Only linear layers take 16 bits. On CUDA, convolutions and attention would too."""
    return Policy(dtype, "activations", {"linear": "low", "*": "fp32"})


def register() -> None:
    extend.register_backend(
        extend.Backend(
            name="ocl",
            target="opencl",
            # float16 needs an extension that many drivers lack. TVM does bfloat16 with integers.
            amp_dtypes=("bfloat16",),
            policy=policy,
            runtime=OpenCL,
            version=importlib.metadata.version("tvmcast-opencl"),
        )
    )
