"""Makes sure that the model sees every message. Templates skip roles that they do not know."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, Literal

from samestep._errors import InputError
from samestep._text.chats import Chat, Message, mark
from samestep._text.escaping import Escaper, unescaped
from samestep._text.template import ChatTemplate
from samestep._text.tool_messages import calls_of, text_of

Place = Literal["first", "later", "after_system"]
Treatment = Literal["shown", "dropped", "refused"]

_FIRST: Place = "first"
_USUAL = ("user", "assistant", "tool")  # tool_fitting.py handles the role "tool".
_SYNONYMS = {  # OpenAI's, ShareGPT's and Llama's.
    "developer": "system",
    "function_call": "assistant",
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}


class RoleAdapter:
    def __init__(self, template: ChatTemplate, escaper: Escaper) -> None:
        self._template = template
        self._escaper = escaper
        self._treatment = lru_cache(maxsize=256)(self._probe)

    def fit(self, messages: list[Message], earlier: Sequence[Message] = ()) -> list[Message]:
        """For escaped messages, which follow `earlier`."""
        if not self._template.sources:
            return messages
        fitted: list[Message] = []
        place = reduce(_place_after, earlier, _FIRST)
        awaits_question = False  # The last message is a system message, recast as the user's.
        for given in messages:
            message = self._renamed(self._with_tool_calls(given), place)
            role, last = message.get("role"), fitted[-1].get("role") if fitted else None
            is_lost = role == "system" and self._treatment(role, place) == "dropped"
            if (is_lost and last in ("system", "user")) or (awaits_question and role == "user"):
                fitted[-1] = _joined(fitted[-1], message)
                awaits_question &= is_lost
            else:
                fitted.append(message | {"role": "user"} if is_lost else message)
                awaits_question = is_lost
            place = _place_after(place, fitted[-1])
        return fitted

    def _renamed(self, message: Message, place: Place) -> Message:
        role = message.get("role")
        if not isinstance(role, str) or role in (*_USUAL, "system"):
            return message
        treatment = self._treatment(role, place)
        if treatment != "shown" and role in _SYNONYMS:
            call = _call_in(message) if role == "function_call" else None
            renamed = message | {"role": _SYNONYMS[role]}
            return self._calling(renamed | {"content": ""}, call) if call else renamed
        if treatment == "dropped":
            raise InputError(
                f"the chat template leaves out messages with the role {unescaped(role)!r:.60}. "
                "Use system, user, assistant or tool."
            )
        return message

    def _with_tool_calls(self, message: Message) -> Message:
        """OpenAI's older API, whose results have the role function, has a field for one call."""
        call = message.get("function_call")
        return self._calling(message, call) if call and not calls_of(message) else message

    def _calling(self, message: Message, call: Any) -> Message:
        """The call is escaped again, since JSON can spell a control token in other ways."""
        calls = self._escaper.message({"tool_calls": [{"type": "function", "function": call}]})
        return {"content": "", **message, **calls}

    def _probe(self, role: str, place: Place) -> Treatment:
        """Some templates write only a first system message, and some only the last."""
        asked, answered = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
        system = [{"role": "system", "content": mark(1)}] if place == "after_system" else []
        before = [] if place == "first" else [*system, asked, answered]
        text = self._template.attempt(Chat([*before, {"role": role, "content": mark(0)}, asked]))
        if not text:
            return "refused"
        return "shown" if mark(0) in text and (not system or mark(1) in text) else "dropped"


def _place_after(place: Place, message: Message) -> Place:
    has_system = place == "after_system" or message.get("role") in ("system", "developer")
    return "after_system" if has_system else "later"


def _call_in(message: Message) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        call = json.loads(text_of(message))
        if isinstance(call, dict) and call.keys() == {"name", "arguments"}:
            return call
    return None


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": "\n\n".join(filter(None, [text_of(first), text_of(second)]))}
