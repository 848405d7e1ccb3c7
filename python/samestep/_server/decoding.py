"""Turns a sample's ids into text as they come."""

import codecs
from collections.abc import Sequence

from samestep._text import Text
from samestep._text.replies.scanner import MarkerScanner


class Decoder:
    """Gives whole characters only, and nothing of a stop string or what follows it."""

    def __init__(self, text: Text, stops: Sequence[str], *, continues_prompt: bool) -> None:
        self._text = text
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stop = MarkerScanner(stops)
        self._at_start = not continues_prompt
        self.stopped = False
        self.length = 0  # Characters decoded so far, with those held back.

    def feed(self, token: int) -> str:
        return self._before_stop(self._utf8.decode(self._spell(token)))

    def finish(self) -> str:
        return self._before_stop(self._utf8.decode(b"", final=True)) + self._stop.held

    def _spell(self, token: int) -> bytes:
        spelling, alone = self._text.token_bytes(token), self._text.decode([token])
        if not alone and spelling.strip():  # A special token.
            return b""
        at_start, self._at_start = self._at_start, False
        # SentencePiece marks a text's first word with a space too, and drops it when decoding.
        return spelling.removeprefix(b" ") if at_start and alone[:1] != " " else spelling

    def _before_stop(self, piece: str) -> str:
        self.length += len(piece)
        if self.stopped:
            return ""
        certain, from_stop = self._stop.feed(piece)
        self.stopped = from_stop is not None
        return certain
