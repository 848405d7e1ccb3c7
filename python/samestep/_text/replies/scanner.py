"""Finds a marker in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """Passes text on up to the first marker, and holds back whatever may be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.held = ""

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text that is now certain, and if a marker came, the text from the marker onwards."""
        text, self.held = self.held + piece, ""
        # The first to end wins, as it does when the text comes a character at a time.
        spans = [(at + len(mark), at) for mark in self._markers if (at := text.find(mark)) >= 0]
        if spans:
            _, start = min(spans)
            return text[:start], text[start:]
        certain = min((_start_of_partial(text, mark) for mark in self._markers), default=len(text))
        self.held = text[certain:]
        return text[:certain], None


def _start_of_partial(text: str, marker: str) -> int:
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))
