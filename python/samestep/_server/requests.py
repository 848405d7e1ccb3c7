"""What a request may hold. Any field that is not named here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
)
from pydantic_core import from_json, to_json

from samestep._server.errors import ApiError, refuse

MAX_N, MAX_STOPS, MAX_STOP_LENGTH = 128, 16, 256
MAX_MESSAGES, MAX_CALLS = 16384, 1024  # Checking a million would hold the GIL for seconds.

# Labels, and hints about speed or billing. None changes a reply.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "conversation_params", "mm_processor_kwargs"),
}
# Unsupported options, each with the one value that is accepted because it has no effect.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "logit_bias": {},
    "best_of": 1,
    "use_beam_search": False,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "verbosity": "medium",
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "continue_final_message": False,
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text parts are supported")
    return "\n".join(map(str, texts))


def _only_prompt(prompt: Any) -> Any:
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise ValueError("send one prompt in a request; concurrent requests share batches")
    return prompt[0]


_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Ids = _List[Annotated[int, Field(ge=0, lt=2**31)]]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Prompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[_Ids, Tag("ids")],
    Discriminator(lambda prompt: "ids" if isinstance(prompt, list) else "text"),
    BeforeValidator(_only_prompt),
]


class _Part(BaseModel):
    """Clients send replies back whole, so fields that no template reads are dropped."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Function(_Part):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(_Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[_List[_Call], Field(max_length=MAX_CALLS)] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    prompt_token_ids: _Ids | None = None
    generation_token_ids: _Ids | None = None


class _StreamOptions(_Part):
    include_usage: bool | None = None


class Body(_Part):
    model: str | None = None


class Sampling(Body):
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: _Count | None = None
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # As in vLLM, both 0 and -1 are off.
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []
    stop_token_ids: Annotated[_Ids, Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False


class Conversation(Body):
    messages: Annotated[_List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: _List[dict[str, Any]] = []  # Kept as sent: templates print them, in the keys' order.
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    required_prefix_token_ids: _Ids | None = None


class ChatRequest(Sampling, Conversation):
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True


class CompletionRequest(Sampling):
    prompt: _Prompt
    max_tokens: _Count = 16
    logprobs: Literal[0] | None = None  # How many alternatives to list beside the sampled token.


class PlainPrompt(Body):
    prompt: _Prompt


AnyBody = TypeVar("AnyBody", bound=Body)


def read_fields(raw: bytearray) -> dict[str, Any]:
    """A body's fields, less those that are null or ask for nothing."""
    try:
        fields = from_json(raw, allow_inf_nan=False)  # It also limits nesting to 200 levels.
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    fields = {name: value for name, value in fields.items() if value is not None}
    for name, neutral in _NEUTRAL.items():
        if fields.pop(name, neutral) != neutral:
            spelt = to_json(neutral).decode()
            raise refuse(name, f"this is not supported. Leave it out, or give {spelt}.")
    return {name: value for name, value in fields.items() if name not in _IGNORED}


def validate(kind: type[AnyBody], fields: dict[str, Any]) -> AnyBody:
    for name in fields:  # Pydantic could refuse these, but would first describe every one.
        if name not in kind.model_fields:
            raise refuse(name, "this is not supported. Leave it out.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise refuse(".".join(map(str, first["loc"])), f"{reason}.") from error


def without_prompt(request: AnyBody) -> AnyBody:
    """Frees the text of an encoded request, which may wait a long time in the queue."""
    emptied: dict[str, Any] = {"prompt": "", "messages": [], "required_prefix_token_ids": None}
    fields = type(request).model_fields
    return request.model_copy(update={k: v for k, v in emptied.items() if k in fields})
