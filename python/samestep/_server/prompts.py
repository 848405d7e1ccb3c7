"""Turns a request into token ids, through the same Text as training."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from samestep._core.values import dig
from samestep._server.errors import ApiError, refuse
from samestep._server.requests import Conversation, Message
from samestep._text import NOT_VARIABLES, Text

# Encoding megabytes takes seconds, so text that cannot fit is refused by its size alone.
_MOST_BYTES_A_TOKEN, _ALWAYS_ENCODED_BYTES = 64, 1 << 18


def too_long(limit: int, size: str) -> ApiError:
    """Gym and other clients look for the words "context length"."""
    message = (
        f"This model's maximum context length is {limit} tokens, with at least one for the reply, "
        f"but the prompt has {size}. Shorten it."
    )
    return ApiError(400, message, code="context_length_exceeded")


def encode_plain(prompt: str | list[int], text: Text, limit: int) -> list[int]:
    if isinstance(prompt, list):
        return prompt
    _check_size(prompt, limit)
    return text.encode_prompts([prompt])[0]


def encode_conversation(
    request: Conversation, text: Text, limit: int, tool_format: str | None = None
) -> list[int]:
    messages = [_for_template(message) for message in request.messages]
    tools, variables = _checked_tools(request), _checked_variables(request)
    _check_size([messages, tools, variables], limit)
    earlier = _sampled_turn(request)
    if earlier is None:
        return text.encode_chat(
            messages, tools, variables, request.add_generation_prompt, tool_format
        )
    if not request.add_generation_prompt:
        raise refuse("add_generation_prompt", "it must be true when a message carries token ids.")
    at, prompt, sampled = earlier
    new_messages = _with_names(messages[at + 1 :], messages[at].get("tool_calls", []))
    new = text.encode_reply_to(messages[:at], sampled, new_messages, tools, variables, tool_format)
    return prompt + sampled + new


def _with_names(
    new_messages: list[dict[str, Any]], calls: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Some templates head a result with its tool's name, which the API gives only in the call."""
    names = {call.get("id"): call["function"]["name"] for call in calls}
    return [
        {"name": names[message.get("tool_call_id")], **message}
        if message["role"] == "tool" and message.get("tool_call_id") in names
        else message
        for message in new_messages
    ]


def _sampled_turn(request: Conversation) -> tuple[int, list[int], list[int]] | None:
    """The place of the latest turn whose ids are known, the ids before it, and its own.

    Its text is not encoded again, since that may give other ids than those that were sampled.
    """
    turns = [(at, m) for at, m in enumerate(request.messages) if m.role == "assistant"]
    if request.required_prefix_token_ids:
        if not turns:
            raise refuse("required_prefix_token_ids", "there is no assistant message to end at.")
        return turns[-1][0], [], request.required_prefix_token_ids
    for at, turn in reversed(turns):
        if turn.prompt_token_ids and turn.generation_token_ids is not None:
            return at, turn.prompt_token_ids, turn.generation_token_ids
        if turn.prompt_token_ids or turn.generation_token_ids:
            raise refuse(f"messages.{at}", "give both prompt_token_ids and generation_token_ids.")
    return None


def _for_template(message: Message) -> dict[str, Any]:
    ids = {"prompt_token_ids", "generation_token_ids"}
    fields = message.model_dump(exclude=ids, exclude_none=True)
    if message.role == "developer":  # OpenAI's newer name, which many templates would skip.
        fields["role"] = "system"
    if thought := message.reasoning_content or message.reasoning:
        fields |= {"reasoning": thought, "reasoning_content": thought}
    if not message.tool_calls:  # Some templates ask only whether the key is there.
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", []):
        with suppress(ValueError, TypeError):  # Templates expect an object, and the API sends text.
            call["function"]["arguments"] = from_json(call["function"]["arguments"] or "{}")
    return fields


def _checked_tools(request: Conversation) -> list[dict[str, Any]] | None:
    for at, tool in enumerate(request.tools):
        if not isinstance(dig(tool, "function", "name"), str):
            raise refuse(f"tools.{at}", 'a tool is {"type": "function", "function": {"name": …}}.')
        if tool["function"].get("strict"):
            reason = "sampling cannot be held to a schema. Leave it out, or give false."
            raise refuse(f"tools.{at}.function.strict", reason)
    return request.tools or None


def _checked_variables(request: Conversation) -> dict[str, Any]:
    if reserved := NOT_VARIABLES & request.chat_template_kwargs.keys():
        raise refuse(f"chat_template_kwargs.{min(reserved)}", "this is not a template's variable.")
    return request.chat_template_kwargs


def _check_size(prompt: Any, limit: int) -> None:
    size = len(to_json(prompt))
    if size > max(limit * _MOST_BYTES_A_TOKEN, _ALWAYS_ENCODED_BYTES):
        raise too_long(limit, f"{size} bytes")
