"""Splits what a model wrote into reasoning, text and tool calls."""

from samestep._text.replies.calls import TOOL_FORMATS, ToolCall
from samestep._text.replies.reader import Reply, ReplyReader, parse_reply
from samestep._text.replies.scanner import MarkerScanner
from samestep._text.replies.thoughts import opens_thought, with_open_tag

__all__ = [
    "TOOL_FORMATS",
    "MarkerScanner",
    "Reply",
    "ReplyReader",
    "ToolCall",
    "opens_thought",
    "parse_reply",
    "with_open_tag",
]
