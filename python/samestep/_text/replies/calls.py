"""Finds the tool calls in a reply."""

import re

from samestep._text.replies.formats.deepseek import DEEPSEEK_V3
from samestep._text.replies.formats.form import Format, ToolCall
from samestep._text.replies.formats.gemma4 import GEMMA4
from samestep._text.replies.formats.glm47 import GLM47
from samestep._text.replies.formats.harmony import HARMONY
from samestep._text.replies.formats.mistral import MISTRAL
from samestep._text.replies.formats.olmo3 import OLMO3
from samestep._text.replies.formats.qwen3_coder import QWEN3_CODER
from samestep._text.replies.formats.tagged_json import HERMES, NEMOTRON_JSON
from samestep._text.replies.schemas import ToolSchemas

FORMATS = {
    "hermes": HERMES,
    "qwen3_coder": QWEN3_CODER,
    "nemotron_json": NEMOTRON_JSON,
    "mistral": MISTRAL,
    "olmo3": OLMO3,
    "gemma4": GEMMA4,
    "glm47": GLM47,
    "deepseek_v3": DEEPSEEK_V3,
    "harmony": HARMONY,
}
TOOL_FORMATS = tuple(FORMATS)


def format_taught_by(template: str) -> str:
    """The format that a chat template writes calls in. Hermes suits one that has none."""
    if "<function=" in template and "<parameter=" in template:
        return "qwen3_coder"
    if "<arg_key>" in template:
        return "glm47"
    tagged = (name for name, form in FORMATS.items() if form.opener in template)
    return next(tagged, "hermes")


def take_calls(text: str, form: Format, tools: ToolSchemas) -> tuple[str, list[ToolCall], bool]:
    """The text without its calls, the calls, and whether a broken one stayed in the text.

    The last call needs no closer, which a stop string may have taken. An opener that another
    follows is a broken call, and does not take the next call with it.
    """
    kept, calls, malformed = [], [], False
    tags = re.compile(rf"{re.escape(form.closer)}|{re.escape(form.opener)}|\Z")
    kept_from = at = 0
    while (opener := text.find(form.opener, at)) >= 0:
        start = opener + len(form.opener)
        tag = tags.search(text, form.end(text, start))
        assert tag
        end, at = tag.span()
        if tag[0] == form.opener:
            malformed, at = True, end
            continue
        try:
            calls += form.parse(text[start:end], tools)
        except ValueError:
            malformed = True
        else:
            kept.append(text[kept_from:opener])
            kept_from = at
    rest = text[kept_from:].removesuffix(form.ending if calls else "")
    return "".join([*kept, rest]), calls, malformed
