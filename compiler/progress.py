"""The span of one compile, and its progress bar."""

import gc
import sys
import threading
import time
from datetime import timedelta
from typing import Self

_QUIET_SECONDS = 2.0
_RARELY = 1 << 14
"""Collections of young objects between full ones, each of which walks every library's objects."""


def _is_watched() -> bool:
    in_notebook = "ipykernel" in sys.modules
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Appears on a terminal or in Jupyter once the compile has taken a while, and then clears."""

    def __init__(self) -> None:
        self.prefix, self._step, self._done = "", "", 0
        self._total: int | None = None
        self._began: float | None = None
        self._finished = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def start(self, step: str, total: int | None = None, is_long: bool = False) -> None:
        """A step that `is_long` shows its share and the time left, in place of a count."""
        self._step, self._done, self._total = step, 0, total
        self._began = time.monotonic() if is_long else None

    def text(self) -> str:
        done, total, began, step = self._done, self._total, self._began, self.prefix + self._step
        if not total or (began and not done):
            return step
        if not began:
            return f"{step} {done}/{total}"
        left = (time.monotonic() - began) * (total - done) / done
        return f"{step} {done / total:.0%}, about {timedelta(seconds=round(left))} left"

    def advance(self, count: int = 1) -> None:
        self._done += count

    def _paint(self) -> None:
        if self._finished.wait(_QUIET_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(leave=False, bar_format="tvmcast: {desc} [{elapsed}]") as bar:
            bar.start_t -= _QUIET_SECONDS
            while True:
                bar.set_description_str(self.text())
                if self._finished.wait(0.2):
                    return

    def __enter__(self) -> Self:
        # A compile makes so many objects that full collections would take a sixth of its time.
        young, middle, self._full = gc.get_threshold()
        gc.set_threshold(young, middle, _RARELY)
        if _is_watched():
            self._painter.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._full != _RARELY:
            young, middle, _ = gc.get_threshold()
            gc.set_threshold(young, middle, self._full)
        self._finished.set()
        if self._painter.is_alive():
            self._painter.join()
