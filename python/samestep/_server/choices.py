"""One sample, as an entry of a response's `choices`."""

import json
import secrets
from abc import ABC, abstractmethod
from typing import Any

from samestep._server.decoding import Decoder
from samestep._server.jobs import Update
from samestep._server.requests import ChatRequest, CompletionRequest, Sampling
from samestep._text import Text
from samestep._text.replies.formats.form import ToolCall
from samestep._text.replies.reader import Reader

Json = dict[str, Any]


class Choice(ABC):
    """Without streaming, the only update is the whole sample."""

    def __init__(self, request: Sampling, text: Text, *, continues_prompt: bool) -> None:
        self._sampling = request
        self._text = text
        self._decoder = Decoder(text, request.stop, continues_prompt=continues_prompt)

    def describe(self, update: Update) -> Json:
        offsets, pieces = [], []
        for token in update.token_ids:
            offsets.append(self._decoder.length)
            pieces.append(self._decoder.feed(token))
        finish_reason = update.finish_reason
        if finish_reason:
            pieces.append(self._decoder.finish())
            finish_reason = "stop" if self._decoder.stopped else finish_reason
        choice: Json = {"index": update.index, "logprobs": None, "finish_reason": finish_reason}
        if self._sampling.return_token_ids:
            choice["token_ids"] = update.token_ids
        self._fill(choice, update, "".join(pieces), offsets)
        return choice

    @abstractmethod
    def _fill(self, choice: Json, update: Update, text: str, offsets: list[int]) -> None:
        """Adds the route's own fields, given the new text and where each new token begins."""

    def _name(self, token: int) -> str:
        if self._sampling.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._text.token_bytes(token).decode(errors="replace")


class CompletionChoice(Choice):
    def __init__(self, request: CompletionRequest, text: Text) -> None:
        super().__init__(request, text, continues_prompt=True)
        self._request = request

    def _fill(self, choice: Json, update: Update, text: str, offsets: list[int]) -> None:
        choice["text"] = text
        if self._request.logprobs is not None:
            choice["logprobs"] = {
                "tokens": [self._name(token) for token in update.token_ids],
                "token_logprobs": update.logprobs,
                "text_offset": offsets,
                "top_logprobs": None,
            }


class ChatChoice(Choice):
    def __init__(self, request: ChatRequest, text: Text, prompt: list[int], reader: Reader) -> None:
        super().__init__(request, text, continues_prompt=False)
        self._request = request
        self._prompt = prompt
        self._reader = reader

    def _fill(self, choice: Json, update: Update, text: str, offsets: list[int]) -> None:
        request = self._request
        message = self._message(text, last=update.finish_reason is not None)
        if "tool_calls" in message and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if request.logprobs:
            entries = map(self._logprob, update.token_ids, update.logprobs)
            choice["logprobs"] = {"content": list(entries)}
        # Only on request: sent back, these ids would override a client's edits to its history.
        if request.return_tokens_as_token_ids and not request.stream:
            message["prompt_token_ids"] = self._prompt
            message["generation_token_ids"] = update.token_ids
            message["generation_log_probs"] = update.logprobs
        whole = {"role": "assistant", **message}
        choice |= {"delta": message} if request.stream else {"message": whole}

    def _message(self, text: str, *, last: bool) -> Json:
        reply = self._reader.read(text, last=last)
        message: Json = {"content": reply.content}
        if reply.reasoning:  # vLLM renamed this field, and clients read one name or the other.
            message |= {"reasoning": reply.reasoning, "reasoning_content": reply.reasoning}
        if calls := reply.calls if self._request.parallel_tool_calls else reply.calls[:1]:
            message["content"] = reply.content or None
            message["tool_calls"] = [self._call(at, call) for at, call in enumerate(calls)]
        return message

    def _call(self, index: int, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        fields = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return {"index": index, **fields} if self._request.stream else fields

    def _logprob(self, token: int, logprob: float) -> Json:
        spelling = list(self._text.token_bytes(token))
        return {
            "token": self._name(token),
            "logprob": logprob,
            "bytes": spelling,
            "top_logprobs": [],
        }
