"""A template or a prefill may open a thought, so that the reply holds only the closing tag."""

THINK, END_THINK = "<think>", "</think>"
# The thoughts that are read as reasoning: the usual, Mistral's and Gemma's.
REASONING_TAGS = {THINK: END_THINK, "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_CLOSERS = {
    **REASONING_TAGS,
    **{f"<{name}>": f"</{name}>" for name in ("thinking", "thought", "reasoning", "seed:think")},
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}


def open_tag(prompt: str, prefill: str = "") -> str:
    """The tag of the thought that the prompt leaves open, or "". `prefill` ends the prompt.

    A tag any earlier does not count, since a question may only mention it.
    """
    before = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
    for opener, closer in _CLOSERS.items():
        said = opener + prefill if before.endswith(opener) else prefill
        if said.rfind(opener) > said.rfind(closer):
            return opener
    return ""


def opens_thought(prompt: str, prefill: str = "") -> bool:
    return open_tag(prompt, prefill) in REASONING_TAGS


def with_open_tag(reply: str, tag: str) -> str:
    """Without either of its tags, a thought that was cut off would pass for an answer."""
    if not tag or _CLOSERS[tag] in reply or reply.lstrip().startswith(tag):
        return reply
    return tag + reply
