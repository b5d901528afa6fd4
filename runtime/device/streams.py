"""Streams and events. The device has one queue, so they only wait for its work, and time it."""

import time
from typing import Any, Self

import torch

from tvmcast.runtime.device import trace
from tvmcast.runtime.device.schemas import the_device
from tvmcast.runtime.errors import DeviceError
from tvmcast.runtime.torch_compat import native_types


class Stream:
    # As `torch.Stream` has them. 20 is PyTorch's number for the custom device.
    stream_id, device_index, device_type = 0, 0, 20

    def __init__(self, device: object = None, priority: int = 0) -> None:
        """Every stream is the device's one queue."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: "Event") -> None:
        pass

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record()
        return event

    def synchronize(self) -> None:
        trace.sync("a stream was synchronised")


class Event(torch.Event):
    """An event on the device's one queue. Recording a timed one runs the work before it."""

    _is_timed: bool
    _seconds: float | None = None

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Self:
        self = super().__new__(cls, the_device(), enable_timing=enable_timing, blocking=blocking)
        self._is_timed = enable_timing
        return self

    def record(self, stream: object = None) -> None:
        if self._is_timed:
            trace.sync("a timed event was recorded")
            self._seconds = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        trace.sync("an event was synchronised")

    def query(self) -> bool:
        """Runs what is pending, or a loop that polls would never end."""
        self.synchronize()
        return True

    def elapsed_time(self, end: torch.Event) -> float:
        """In milliseconds."""
        if self._seconds is None or not isinstance(end, Event) or end._seconds is None:
            raise DeviceError("both events must be made with enable_timing=True, and recorded")
        return 1000 * (end._seconds - self._seconds)


def serve_generic_types() -> None:
    """Makes `torch.Event` and `torch.Stream` act on the queue, which their C++ cannot reach."""
    construct = native_types.constructor(torch.Event)
    stock_record, stock_synchronize = torch.Stream.record_event, torch.Stream.synchronize

    def is_ours(owner: torch.Event | torch.Stream) -> bool:
        return owner.device.type == the_device().type

    def create(cls: type, *args: Any, **options: Any) -> torch.Event:
        stock = construct(cls, args, options)
        if cls is not torch.Event or not is_ours(stock):
            return stock
        return Event(options.get("enable_timing", False), options.get("blocking", False))

    def record_event(self: torch.Stream, event: Any = None) -> torch.Event:
        return Stream().record_event(event) if is_ours(self) else stock_record(self, event)

    def synchronize(self: torch.Stream) -> None:
        return Stream().synchronize() if is_ours(self) else stock_synchronize(self)

    native_types.set_methods(torch.Event, __new__=staticmethod(create))
    native_types.set_methods(torch.Stream, record_event=record_event, synchronize=synchronize)
