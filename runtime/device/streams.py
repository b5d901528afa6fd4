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


def replace_generic_events() -> None:
    """Makes `torch.Event` give the device's events. Its own would need a C++ device to time."""
    construct, stock_record = native_types.constructor(torch.Event), torch.Stream.record_event

    def create(cls: type, *args: Any, **options: Any) -> torch.Event:
        stock = construct(cls, args, options)
        if cls is not torch.Event or stock.device.type != the_device().type:
            return stock
        return Event(options.get("enable_timing", False), options.get("blocking", False))

    def record_event(self: torch.Stream, event: Any = None) -> torch.Event:
        is_ours = self.device.type == the_device().type
        return Stream().record_event(event) if is_ours else stock_record(self, event)

    native_types.set_methods(torch.Event, __new__=staticmethod(create))
    native_types.set_methods(torch.Stream, record_event=record_event)
