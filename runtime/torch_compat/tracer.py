"""The inside of export's tracer, for adding ops to a trace without running them on fake tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakIdKeyDictionary

from tvmcast.runtime.core import versions

with versions.private_names("torch"):
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
    from torch.fx._lazy_graph_module import _use_lazy_graph_module
    from torch.fx.experimental.proxy_tensor import _ProxyTensor
    from torch.utils._python_dispatch import _disable_current_modes

    # Reading a tensor's shape would otherwise go through each of export's modes.
    without_function_modes = torch._C.DisableTorchFunction
    _set_nbytes = torch.ops.inductor.resize_storage_bytes_.default

_TRACER_FIELDS = "tensor_tracker enable_thunkify module_stack"
versions.require("torch", torch.fx, "config.do_not_emit_stack_traces")
versions.require("torch", proxy_tensor, "_extract_tensor_metadata")


class Metadata(NamedTuple):
    """All that an op's result can depend on in a fake tensor."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: object) -> "Metadata | None":
        """None unless `x` is a dense fake tensor with no known value."""
        if type(x) is not FakeTensor or x.constant is not None or x.layout is not torch.strided:
            return None
        if x.is_conj() or x.is_neg() or x.is_nested:
            return None
        return cls(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype, x.device)


def unprofiled(function: Callable[..., Any], /, *args: object) -> Any:
    """Calls a function that runs none of the model's code, with no profile hook to slow it."""
    # cProfile's hook is in C, and could not be put back.
    if not callable(hook := sys.getprofile()):
        return function(*args)
    try:
        sys.setprofile(None)
        return function(*args)
    finally:
        sys.setprofile(hook)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside, this thread's ops run on real tensors, and the running trace sees none of them."""
    with without_function_modes(), _disable_current_modes():
        yield


class _Tracker(WeakIdKeyDictionary):
    """The tracer's table of each tensor's node, which says when it is consulted."""

    before: Callable[[torch.Tensor], None]

    def get(self, key: Any, default: Any = None) -> Any:
        self.before(key)
        return super().get(key, default)

    def __getitem__(self, key: Any) -> Any:
        self.before(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.before(key)
        return super().__contains__(key)


class Tracer:
    """The running trace. It calls `before_lookup` with each tensor whose node it needs,
    `before_node` with each new node's target, and `catch_up` before its graph is read.
    """

    def __init__(
        self,
        before_lookup: Callable[[torch.Tensor], None],
        before_node: Callable[[object], None],
        catch_up: Callable[[], None],
        stack_trace: Callable[[], str],
    ) -> None:
        self._mode: Any = cast(Any, get_proxy_mode())
        self._tracer = tracer = self._mode.tracer
        versions.require("torch", tracer, _TRACER_FIELDS)
        self.graph: torch.fx.Graph = tracer.graph
        self._fake_mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        self._depth = torch._C._len_torch_dispatch_stack()
        tracer.tensor_tracker = _Tracker(tracer.tensor_tracker)
        tracer.tensor_tracker.before = before_lookup
        stock = tracer.create_node

        def create_node(kind: str, target: object, *args: Any, **kwargs: Any) -> Node:
            before_node(target)
            node = stock(kind, target, *args, **kwargs)
            if kind != "output" and not node.stack_trace:
                node.stack_trace = stack_trace()
            return node

        tracer.create_node, tracer.tvmcast_catch_up = create_node, catch_up
        self._mode.__sym_dispatch__ = functools.partial(unprofiled, self._mode.__sym_dispatch__)

    def is_plain(self) -> bool:
        """Whether an op would reach this tracer as it is, and not a subgraph's or a transform."""
        return (
            get_proxy_mode() is self._mode
            and torch._C._len_torch_dispatch_stack() == self._depth
            and torch._C._functorch.peek_interpreter_stack() is None
            and not torch.fx.traceback.has_preserved_node_meta()
            and not torch.is_grad_enabled()
            and not torch.is_inference_mode_enabled()
            and not torch._C._is_any_autocast_enabled()
        )

    def module(self) -> str:
        """The path of the module that is running."""
        path, _ = next(reversed(self._tracer.module_stack.values()), ("", None))
        return str(path).removeprefix("_export_root").removeprefix(".")

    def node_of(self, tensor: torch.Tensor) -> Node | None:
        """None if the tracer does not know the tensor, or knows its value."""
        found = self._tracer.tensor_tracker.get(tensor)
        return found.proxy.node if found and found.constant is None else None

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        self._tracer.tensor_tracker[tensor] = _ProxyTensor(Proxy(node, self._tracer), None)

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Inside, ops run as on meta tensors, and arithmetic on sizes adds no nodes."""
        before, self._tracer.enable_thunkify = self._tracer.enable_thunkify, True
        try:
            with in_kernel_invocation_manager(self._fake_mode), torch._C._DisablePythonDispatcher():
                yield
        finally:
            self._tracer.enable_thunkify = before

    def fakes(self, like: Metadata, memory: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Two equal views of `memory`: a tensor, or a number of new bytes. Call `unseen`."""
        if not isinstance(memory, torch.Tensor):
            # `empty` would multiply symbolic sizes, which takes longer than all the rest.
            nbytes, memory = memory, torch.empty(0, dtype=like.dtype, device="meta")
            _set_nbytes(memory, nbytes)
        view, mode = memory.as_strided(like.shape, like.strides, like.offset), self._fake_mode
        return FakeTensor(mode, view, like.device), FakeTensor(mode, view, like.device)


@contextlib.contextmanager
def without_bookkeeping() -> Iterator[None]:
    """Has export leave out what nothing here reads: its own stack traces, which take as long as
    tracing an op, a second copy of each tensor's metadata, and Python code for each graph."""
    with (
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None),
        _use_lazy_graph_module(True),
    ):
        yield


def traced_nodes() -> Iterator[Node]:
    """The running trace's nodes, from the last one back."""
    if mode := get_proxy_mode():
        getattr(mode.tracer, "tvmcast_catch_up", bool)()
        yield from reversed(mode.tracer.graph.nodes)
