"""Progress events, and their display on stderr or in a notebook."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from html import escape
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from keras_rwnn.formatting import escape_control_characters

UPDATE_INTERVAL_SECONDS = 0.2
_HEAD_LINE_COUNT = 4
_TAIL_LINE_COUNT = 8
_BAR_WIDTH = 30


@dataclass(frozen=True)
class EpochStatus:
    """Training progress, with one-based counters. `logs` has validation metrics if `epoch_done`."""

    round: int
    rounds: int
    member: int
    members: int
    epoch: int
    epochs: int
    logs: dict[str, float]
    seconds_left: float
    epoch_done: bool

    def __str__(self) -> str:
        remaining_time = timedelta(seconds=round(self.seconds_left))
        return f"round {self.round}/{self.rounds}  {self.format_summary()}  {remaining_time} left"

    def format_summary(self) -> str:
        """Return the member, epoch and metrics, without the time estimate."""
        metrics = {
            k: v for k, v in self.logs.items() if k != "learning_rate" and isinstance(v, float)
        }
        return "  ".join(
            [
                f"member {self.member}/{self.members}",
                f"epoch {self.epoch}/{self.epochs}",
                *(f"{name} {value:.4f}" for name, value in metrics.items()),
            ]
        )


@dataclass(frozen=True)
class ItemCount:
    """The progress of a job other than training."""

    description: str
    done: int
    total: int

    def __str__(self) -> str:
        filled_width = _BAR_WIDTH * self.done // max(self.total, self.done, 1)
        return (
            f"{self.description}  {'━' * filled_width:·<{_BAR_WIDTH}}  {self.done:,}/{self.total:,}"
        )


Event = EpochStatus | ItemCount | str
ProgressCallback = Callable[[Event], None]
"""Receives each `EpochStatus`, `ItemCount` and message for the user."""


def create_reader_progress(progress: ProgressCallback) -> Callable[[str, int, int], None]:
    """Return a progress function for the readers that sends `ItemCount` events to `progress`."""
    return lambda action, done, total: progress(ItemCount(action, done, total))


def should_log_event(event: Event) -> bool:
    """Return whether `event` belongs in a log: a message, or the end of an epoch."""
    return isinstance(event, str) or (isinstance(event, EpochStatus) and event.epoch_done)


def format_event(event: Event) -> str:
    """Return `event` as text for a terminal or log. A message may contain users' file names."""
    return escape_control_characters(str(event), keep="\n")


@contextmanager
def suppress_retracing_warnings() -> Iterator[None]:
    """Filter TensorFlow's retracing warning, which each member's first trace would trigger."""

    def should_keep_record(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    logger.addFilter(should_keep_record)
    try:
        yield
    finally:
        logger.removeFilter(should_keep_record)


@contextmanager
def open_progress(
    progress: ProgressCallback | None, verbose: int | str = 1
) -> Iterator[ProgressCallback]:
    """Yield `progress` or, if it is `None`, a callback that displays the events.

    On stderr, each epoch prints a line. A notebook shows one output with each member's latest
    epoch. Notebooks and terminals also show a transient status line for the current batch. As in
    Keras, `verbose=2` omits the status line and `verbose=0` omits all output.
    """
    if progress or not verbose:
        yield progress or (lambda event: None)
        return
    open_display = _open_notebook_display if _is_notebook() else _open_stderr_display
    with open_display(show_status_line=verbose != 2) as show_event:
        yield show_event


def _is_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. IPython in a terminal is not."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


@contextmanager
def _open_stderr_display(show_status_line: bool) -> Iterator[ProgressCallback]:
    console = Console(stderr=True, highlight=False, markup=False, force_jupyter=False)
    status_line = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)

    def show_event(event: Event) -> None:
        if should_log_event(event):
            status_line.update(Text())
            console.print(format_event(event), soft_wrap=True, emoji=False)
        elif status_line.is_started:
            status_line.update(Text(format_event(event)), refresh=True)

    if show_status_line and console.is_terminal:
        status_line.start()
    try:
        yield show_event
    finally:
        status_line.stop()


@contextmanager
def _open_notebook_display(show_status_line: bool) -> Iterator[ProgressCallback]:
    display = _NotebookDisplay(show_status_line)
    try:
        yield display.show_event
    finally:
        display.update_output()  # Removes the status line from the saved notebook.


class _NotebookDisplay:
    """One updatable cell output.

    Rich's `Live` requires ipywidgets in Jupyter, and a widget's content is not saved as output.
    """

    def __init__(self, show_status_line: bool) -> None:
        self._show_status_line = show_status_line
        self._lines: list[str] = []
        self._member_line_indices: dict[int, int] = {}
        self._display_handle: Any = None
        self._last_update_time = -math.inf

    def show_event(self, event: Event) -> None:
        if isinstance(event, str):
            self._lines += format_event(event).splitlines()
            self._member_line_indices.clear()  # Lines above a message are final.
            self.update_output()
            return
        if isinstance(event, EpochStatus) and event.epoch_done:
            index = self._member_line_indices.setdefault(event.member, len(self._lines))
            self._lines[index : index + 1] = [format_event(event.format_summary())]
        # Jupyter drops messages above its rate limit.
        if time.monotonic() - self._last_update_time >= UPDATE_INTERVAL_SECONDS:
            self.update_output(format_event(event) if self._show_status_line else "")

    def update_output(self, status_line: str = "") -> None:
        from IPython.display import display  # IPython is not a dependency of this package.

        self._last_update_time = time.monotonic()
        lines = [*self._lines, status_line] if status_line else self._lines
        if self._display_handle is not None:
            self._display_handle.update(_create_mime_bundle(lines), raw=True)
        elif lines:
            self._display_handle = display(_create_mime_bundle(lines), raw=True, display_id=True)


def _create_mime_bundle(lines: list[str]) -> dict[str, str]:
    """Return `lines` as text and HTML, with the middle of a long log collapsed."""
    collapsed_lines = lines[_HEAD_LINE_COUNT:-_TAIL_LINE_COUNT]
    if len(collapsed_lines) < 2:
        return {"text/plain": "\n".join(lines), "text/html": _render_lines(lines)}
    head, tail = lines[:_HEAD_LINE_COUNT], lines[-_TAIL_LINE_COUNT:]
    summary = f"{len(collapsed_lines):,} more lines"
    details = f"<details><summary>{summary}</summary>{_render_lines(collapsed_lines)}</details>"
    return {
        "text/plain": "\n".join([*head, f"… {summary}", *tail]),
        "text/html": _render_lines(head) + details + _render_lines(tail),
    }


def _render_lines(lines: list[str]) -> str:
    text = escape("\n".join(lines))
    return f'<pre style="margin: 0; white-space: pre-wrap">{text}</pre>'
