"""NVIDIA's driver, libcuda."""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from typing import ClassVar

from tvmcast.runtime.execution.gpu.vendor import (
    ADDRESS,
    HANDLE,
    INT,
    LAUNCH,
    SIZE,
    TEXT,
    TO,
    UINT,
    WORD,
    Vendor,
)

BUILT_BY = "// Built by CUDA "
"""With the version, this starts the source that follows a module's machine code."""


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("func", HANDLE),
        *((f"{part}Dim{axis}", UINT) for part in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", UINT),
        *((name, ADDRESS) for name in ("kernelParams", "extra", "kern", "ctx")),
    )


class Cuda(Vendor):
    kind, dlpack_type, most_threads = "cuda", 2, 2**31 * 256
    functions: ClassVar = {
        "initialise": ("cuInit", UINT),
        "version": ("cuDriverGetVersion", TO(INT)),
        "name_of_error": ("cuGetErrorName", INT, TO(TEXT)),
        "count": ("cuDeviceGetCount", TO(INT)),
        "device": ("cuDeviceGet", TO(INT), INT),
        "attribute": ("cuDeviceGetAttribute", TO(INT), INT, INT),
        "context": ("cuDevicePrimaryCtxRetain", TO(HANDLE), INT),
        "push": ("cuCtxPushCurrent_v2", HANDLE),
        "pop": ("cuCtxPopCurrent_v2", TO(HANDLE)),
        "wait_for_all": ("cuCtxSynchronize",),
        "load": ("cuModuleLoadData", TO(HANDLE), ADDRESS),
        "unload": ("cuModuleUnload", HANDLE),
        "kernel": ("cuModuleGetFunction", TO(HANDLE), HANDLE, TEXT),
        "launch": ("cuLaunchKernel", *LAUNCH),
        "memory": ("cuMemGetInfo_v2", TO(SIZE), TO(SIZE)),
        "allocate": ("cuMemAlloc_v2", TO(ADDRESS), SIZE),
        "free": ("cuMemFree_v2", ADDRESS),
        "allocate_on_host": ("cuMemHostAlloc", TO(ADDRESS), SIZE, UINT),
        "upload": ("cuMemcpyHtoDAsync_v2", ADDRESS, ADDRESS, SIZE, HANDLE),
        "download": ("cuMemcpyDtoHAsync_v2", ADDRESS, ADDRESS, SIZE, HANDLE),
        "copy": ("cuMemcpyDtoDAsync_v2", ADDRESS, ADDRESS, SIZE, HANDLE),
        "wait": ("cuStreamSynchronize", HANDLE),
        "capture_status": ("cuStreamIsCapturing", HANDLE, TO(INT)),
        "new_event": ("cuEventCreate", TO(HANDLE), UINT),
        "record": ("cuEventRecord", HANDLE, HANDLE),
        "follow": ("cuStreamWaitEvent", HANDLE, HANDLE, UINT),
        "query": ("cuEventQuery", HANDLE),
        "wait_for_event": ("cuEventSynchronize", HANDLE),
        "swap_capture_mode": ("cuThreadExchangeStreamCaptureMode", TO(INT)),
        "drop_event": ("cuEventDestroy_v2", HANDLE),
        "new_graph": ("cuGraphCreate", TO(HANDLE), UINT),
        "add_node": (
            "cuGraphAddKernelNode_v2",
            *(TO(HANDLE), HANDLE, TO(HANDLE), SIZE, TO(_KernelNode)),
        ),
        "instantiate": ("cuGraphInstantiateWithFlags", TO(HANDLE), HANDLE, WORD),
        "change_node": ("cuGraphExecKernelNodeSetParams_v2", HANDLE, HANDLE, TO(_KernelNode)),
        "replay": ("cuGraphLaunch", HANDLE, HANDLE),
        "drop_graph": ("cuGraphDestroy", HANDLE),
        "drop_instance": ("cuGraphExecDestroy", HANDLE),
    }
    constants: ClassVar = {
        "out of memory": ("CUDA_ERROR_OUT_OF_MEMORY", 2),
        "no device": ("CUDA_ERROR_NO_DEVICE", 100),
        "major": ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", 75),
        "minor": ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR", 76),
        "mapped": ("CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP", 3),
        "untimed": ("CU_EVENT_DISABLE_TIMING", 2),
        "relaxed": ("CU_STREAM_CAPTURE_MODE_RELAXED", 2),
        "not ready": ("CUDA_ERROR_NOT_READY", 600),
        "not capturing": ("CU_STREAM_CAPTURE_STATUS_NONE", 0),
    }
    structures: ClassVar = {"CUDA_KERNEL_NODE_PARAMS_v2": _KernelNode}

    def start(self) -> None:
        self._contexts: dict[int, int] = {}
        self.initialise(0)

    def libraries(self) -> list[str]:
        return ["libcuda.so.1"]

    def error_name(self, status: int) -> str:
        self.unchecked("name_of_error")(status, name := TEXT())
        return name.value.decode() if name.value else f"error {status}"

    def architecture(self, index: int) -> str:
        device = self.made("device", index)
        parts = (self.made("attribute", self.constant(x), device) for x in ("major", "minor"))
        return "sm_{}{}".format(*parts)

    @contextlib.contextmanager
    def using(self, index: int) -> Iterator[None]:
        """The primary context is PyTorch's too."""
        if index not in self._contexts:
            self._contexts[index] = self.made("context", self.made("device", index))
        self.push(self._contexts[index])
        try:
            yield
        finally:
            self.made("pop")

    def kernel_node(self, function: int, blocks: int, threads: int, parameters: int) -> _KernelNode:
        return _KernelNode(function, blocks, 1, 1, threads, 1, 1, 0, parameters)

    def needs_of(self, image: bytes) -> str:
        major, minor = divmod(self.made("version"), 1000)
        found = re.search(BUILT_BY.encode() + rb"(\d+\.\d+)", image)
        wanted = f"CUDA {found[1].decode()}" if found else "the CUDA that built it"
        return f"It needs a driver for {wanted}, and this one is for CUDA {major}.{minor // 10}"
