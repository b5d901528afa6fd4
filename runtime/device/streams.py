"""Streams and events, which `fully_shard` asks for. The device runs its work in order anyway."""

from typing import Self

from tvmcast.runtime.device import trace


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
        return event or Event()

    def synchronize(self) -> None:
        trace.sync("a stream was synchronised")


class Event:
    """An event on the device's one queue. It cannot be timed."""

    def record(self, stream: Stream | None = None) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        trace.sync("an event was synchronised")
