"""The private APIs behind capturing and lowering a graph."""

# ruff: noqa: F401, I001

import concurrent.futures.thread
import contextlib
import copy
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from tvmcast.runtime.core import versions

with versions.private_names("torch"):
    from torch.export import _trace as export_trace
    from torch.fx.experimental.proxy_tensor import _ModuleStackTracer, get_proxy_mode

    # An op without a lowering is decomposed into simpler ones, on fake tensors.
    from torch._decomp import core_aten_decompositions, decomposition_table
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        FakeTensor,
        FakeTensorMode,
    )
    from torch.utils._python_dispatch import TorchDispatchMode

    # Only these give a torch.compile backend functional graphs, and say which inputs are weights.
    from torch._dynamo.backends.common import aot_autograd
    from torch._guards import TracingContext, tracing

    # Export patches PyTorch for the whole process, as torch.compile does under this lock.
    from torch._dynamo.convert_frame import compile_lock

    # Symbolic sizes: where a new one comes from, and what is known of each.
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimConstraints, DimDynamic, ShapeEnv

    # The division that symbolic sizes are written with.
    from torch.utils._sympy.functions import FloorDiv

    # The nodes that stand for a checkpointed random op, and for the ends of an autocast block.
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
    from torch.amp.autocast_mode import _enter_autocast as enter_autocast
    from torch.amp.autocast_mode import _exit_autocast as exit_autocast

_SHAPE_ENV_FIELDS = """backed_var_to_val create_symbol create_symintnode deferred_runtime_asserts
    guards replace replacements"""
versions.require("torch", ShapeEnv(), _SHAPE_ENV_FIELDS)
versions.require("torch", DimConstraints, "add solve")
versions.require("torch", _ModuleStackTracer, "call_module getattr")

# A child would inherit a trace's patches and locks, with no thread to undo them, so a fork waits.
# The lock of thread pools, which a compile needs meanwhile, is registered earlier and taken later.
os.register_at_fork(
    before=compile_lock.acquire,
    after_in_parent=compile_lock.release,
    after_in_child=compile_lock.release,
)

_WRAPPERS = ("torch.export.", "tvmcast.compiler.frontends.torch.")
_CHATTY_LOGGERS = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
)


@contextlib.contextmanager
def quiet_export() -> Iterator[None]:
    """Silences export, which logs each failure with its traceback and prints the graph twice."""
    with contextlib.ExitStack() as restore:
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        restore.enter_context(mock.patch.object(export_trace, "print", create=True))
        yield


@contextlib.contextmanager
def only_this_threads_modules() -> Iterator[None]:
    """Keeps export's tracer from recording the modules that other threads call meanwhile."""
    owner, kind = threading.get_ident(), _ModuleStackTracer
    stock_call, stock_getattr = kind.call_module, kind.getattr

    def call(tracer: Any, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != owner:
            return forward(*args, **kwargs)
        # Global hooks are for the model's modules, and not for those that are put around it.
        if type(module).__module__.startswith(_WRAPPERS):
            forward = module.forward
        return stock_call(tracer, module, forward, args, kwargs)

    def read(tracer: Any, name: str, value: Any, proxies: Any) -> Any:
        is_ours = threading.get_ident() == owner
        return stock_getattr(tracer, name, value, proxies) if is_ours else value

    with mock.patch.multiple(kind, call_module=call, getattr=read):
        yield


def with_own_graph(program: ExportedProgram) -> ExportedProgram:
    """A copy whose graph may be edited. `deepcopy` would copy the weights too."""
    own = copy.copy(program)
    own._graph_module = copy.copy(program.graph_module)
    own._graph_module.graph = copy.deepcopy(program.graph)
    return own


def compiled_callable() -> Callable[..., object] | None:
    """In a backend, the module or function that torch.compile was given. Dynamo does not say."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "compile_wrapper":
            function = frame.f_locals["fn"]
            inner = getattr(function, "__wrapped__", None)
            found = inner if isinstance(inner, torch.nn.Module) else function
            owner = getattr(found, "__self__", None)
            is_call = getattr(found, "__name__", "") in (
                "forward",
                "_call_impl",
                "_wrapped_call_impl",
            )
            return owner if is_call and isinstance(owner, torch.nn.Module) else found
    return None


@contextlib.contextmanager
def outside_dynamo() -> Iterator[None]:
    """Lets a backend run and trace a model by itself."""
    with tracing(None), torch.compiler.set_stance("force_eager"):
        yield
