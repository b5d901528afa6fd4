"""Releases what kernels may still be using, once they have run.

It goes by events, because to wait for the whole GPU would break any thread's capture.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from tvmcast.runtime.execution.gpu.vendor import Vendor

Release = Callable[[], object]


class Garbage:
    """One GPU's, which must be the calling thread's for `fence` and `collect`."""

    def __init__(self, vendor: Vendor) -> None:
        self._vendor = vendor
        self._fences: dict[int, int] = {}
        """By stream, an event that follows our latest work there."""
        self.new = collections.deque[Release]()
        self._waiting = collections.deque[tuple[list[int], Release]]()
        """Each with the fences that it took, which count for all after it too."""
        self._lock, self._is_busy = threading.RLock(), False

    def __bool__(self) -> bool:
        return bool(self.new or self._waiting)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[bool]:
        """False for a finaliser that has interrupted this thread's own use."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield not was_busy
            finally:
                self._is_busy = was_busy

    def fence(self, stream: int) -> None:
        """Marks the end of work that may use anything of ours. The stream may then be destroyed."""
        with self._alone():
            if stream not in self._fences:
                untimed = self._vendor.constant("untimed")
                self._fences[stream] = self._vendor.made("new_event", untimed)
            self._vendor.record(self._fences[stream], stream)

    def collect(self, waits: bool = False) -> None:
        with self._alone() as may_go_on:
            while may_go_on and self.new:
                fences, self._fences = self._fences, {}
                self._waiting.append((list(fences.values()), self.new.popleft()))
            while may_go_on and self._waiting and self._have_happened(self._waiting[0][0], waits):
                self._waiting.popleft()[1]()

    def _have_happened(self, events: list[int], waits: bool) -> bool:
        while events:
            if waits:
                self._vendor.wait_for_event(events[-1])
            elif not self._vendor.has_happened(events[-1]):
                return False
            self._vendor.drop_event(events.pop())
        return True
