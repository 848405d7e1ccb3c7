"""Output in a notebook. IPython is imported only where it is already running."""

import html
import sys
import time
from typing import Any

_SECONDS_BETWEEN_UPDATES = 0.5


def is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def show_page(page: str) -> None:
    """In a frame, so that its scripts and styles cannot reach the notebook."""
    frame = (
        f'<iframe sandbox="allow-scripts" title="Samestep report" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 48rem; border: 0"></iframe>'
    )
    _display({"text/html": frame, "text/plain": "Samestep report"}, raw=True)


class LiveOutput:
    """One of a cell's outputs, which is drawn again and again."""

    def __init__(self, first: object) -> None:
        self._handle, self._shown_at = _display(first, display_id=True), 0.0

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES

    def show(self, value: object) -> None:
        self._handle.update(value)
        self._shown_at = time.monotonic()


def _display(value: object, **options: Any) -> Any:
    return sys.modules["IPython"].display.display(value, **options)
