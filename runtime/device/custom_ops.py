"""Has the device record the ops that users taught tvmcast to compile, and not run their bodies."""

import functools

import torch

from tvmcast.runtime.device import backend, recording, trace
from tvmcast.runtime.device.schemas import Op, schema_of
from tvmcast.runtime.torch_compat import dispatcher

_libraries: dict[Op, torch.library.Library | None] = {}


def record_whole(op: Op) -> None:
    if op.namespace != "aten":
        _libraries.setdefault(op, None)
    if backend.is_set():
        register()


def register() -> None:
    with trace.lock:
        for op in [op for op, library in _libraries.items() if library is None]:
            _libraries[op] = library = torch.library.Library(op.namespace, "IMPL")
            kernel = functools.partial(recording.record, schema_of(op))
            library.impl(op, dispatcher.hidden_from_dynamo(kernel), "PrivateUse1")
