"""AMD's runtime, libamdhip64, from ROCm 6 on."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from tvmcast.runtime.execution.gpu.vendor import (
    ADDRESS,
    BYTE,
    HANDLE,
    INT,
    LAUNCH,
    SIZE,
    TEXT,
    TO,
    UINT,
    WORD,
    Vendor,
    pytorch_library,
)


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("blockDim", UINT * 3),
        ("extra", ADDRESS),
        ("func", HANDLE),
        ("gridDim", UINT * 3),
        ("kernelParams", ADDRESS),
        ("sharedMemBytes", UINT),
    )


class _Properties(ctypes.Structure):
    _fields_ = (
        ("_before", WORD * 145),
        ("gcnArchName", ctypes.c_char * 256),
        ("_after", BYTE * 56),
    )


class Hip(Vendor):
    kind, dlpack_type, most_threads = "rocm", 10, 2**32
    # Each change of a node takes a new slot for its arguments, which only the graph's end frees.
    most_updates = 64
    functions: ClassVar = {
        "version": ("hipRuntimeGetVersion", TO(INT)),
        "name_of_error": ("hipGetErrorName", INT),
        "take_error": ("hipGetLastError",),
        "count": ("hipGetDeviceCount", TO(INT)),
        "properties": ("hipGetDevicePropertiesR0600", TO(_Properties), INT),
        "current": ("hipGetDevice", TO(INT)),
        "choose": ("hipSetDevice", INT),
        "wait_for_all": ("hipDeviceSynchronize",),
        "load": ("hipModuleLoadData", TO(HANDLE), ADDRESS),
        "unload": ("hipModuleUnload", HANDLE),
        "kernel": ("hipModuleGetFunction", TO(HANDLE), HANDLE, TEXT),
        "launch": ("hipModuleLaunchKernel", *LAUNCH),
        "memory": ("hipMemGetInfo", TO(SIZE), TO(SIZE)),
        "allocate": ("hipMalloc", TO(ADDRESS), SIZE),
        "free": ("hipFree", ADDRESS),
        "allocate_on_host": ("hipHostMalloc", TO(ADDRESS), SIZE, UINT),
        "upload": ("hipMemcpyHtoDAsync", ADDRESS, ADDRESS, SIZE, HANDLE),
        "download": ("hipMemcpyDtoHAsync", ADDRESS, ADDRESS, SIZE, HANDLE),
        "copy": ("hipMemcpyDtoDAsync", ADDRESS, ADDRESS, SIZE, HANDLE),
        "wait": ("hipStreamSynchronize", HANDLE),
        "capture_status": ("hipStreamIsCapturing", HANDLE, TO(INT)),
        "new_event": ("hipEventCreateWithFlags", TO(HANDLE), UINT),
        "record": ("hipEventRecord", HANDLE, HANDLE),
        "follow": ("hipStreamWaitEvent", HANDLE, HANDLE, UINT),
        "query": ("hipEventQuery", HANDLE),
        "wait_for_event": ("hipEventSynchronize", HANDLE),
        "swap_capture_mode": ("hipThreadExchangeStreamCaptureMode", TO(INT)),
        "drop_event": ("hipEventDestroy", HANDLE),
        "new_graph": ("hipGraphCreate", TO(HANDLE), UINT),
        "add_node": (
            "hipGraphAddKernelNode",
            TO(HANDLE),
            HANDLE,
            TO(HANDLE),
            SIZE,
            TO(_KernelNode),
        ),
        "instantiate": ("hipGraphInstantiateWithFlags", TO(HANDLE), HANDLE, WORD),
        "change_node": ("hipGraphExecKernelNodeSetParams", HANDLE, HANDLE, TO(_KernelNode)),
        "replay": ("hipGraphLaunch", HANDLE, HANDLE),
        "drop_graph": ("hipGraphDestroy", HANDLE),
        "drop_instance": ("hipGraphExecDestroy", HANDLE),
    }
    constants: ClassVar = {
        "out of memory": ("hipErrorOutOfMemory", 2),
        "mapped": (
            "hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent",
            2**30 + 3,
        ),
        "no device": ("hipErrorNoDevice", 100),
        "untimed": ("hipEventDisableTiming", 2),
        "relaxed": ("hipStreamCaptureModeRelaxed", 2),
        "not ready": ("hipErrorNotReady", 600),
        "not capturing": ("hipStreamCaptureStatusNone", 0),
    }
    structures: ClassVar = {"hipKernelNodeParams": _KernelNode, "hipDeviceProp_tR0600": _Properties}

    def start(self) -> None:
        """Starts HIP, with the call that has the clearest error."""
        self.made("count")

    def libraries(self) -> list[str | Path]:
        names = [f"libamdhip64.so{version}" for version in (".7", ".6")]
        installed = (Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", x) for x in names)
        return [*pytorch_library("libamdhip64.so"), *names, *installed]

    def error_name(self, status: int) -> str:
        # HIP also keeps the error, for whoever asks next.
        self.unchecked("take_error")()
        name = self.unchecked("name_of_error")
        name.restype = TEXT
        return name(status).decode()

    def architecture(self, index: int) -> str:
        self.properties(found := _Properties(), index)
        return found.gcnArchName.decode().partition(":")[0]

    @contextlib.contextmanager
    def using(self, index: int) -> Iterator[None]:
        before = self.made("current")
        self.choose(index)
        try:
            yield
        finally:
            self.choose(before)

    def kernel_node(self, function: int, blocks: int, threads: int, parameters: int) -> _KernelNode:
        return _KernelNode((threads, 1, 1), None, function, (blocks, 1, 1), parameters, 0)

    def needs_of(self, image: bytes) -> str:
        major, minor = divmod(self.made("version") // 100_000, 100)
        return f"It needs a ROCm that knows this GPU, and this is {major}.{minor}"
