"""`samestep serve`: answers OpenAI's API with a model."""

import argparse
import os
import signal
from functools import partial
from typing import NoReturn

from samestep._commands.flags import add_flag, whole_number
from samestep._errors import InputError
from samestep._ranks.devices import DEVICES
from samestep._server import ServerSettings
from samestep._server.standalone import serve_model
from samestep._text.replies.calls import TOOL_FORMATS

_KEY_VARIABLE = "SAMESTEP_API_KEY"
_SIGNALS = signal.SIGINT, signal.SIGTERM


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `vllm serve` also has keep its names."""
    usual, flag = ServerSettings(), partial(add_flag, parser)
    count = partial(flag, type=partial(whole_number, least=1, bits=31), metavar="N")
    parser.add_argument("model", metavar="MODEL", help="a model, an adapter or a checkpoint")
    flag("--host", usual.host, "the address to listen on")
    flag("--port", usual.port, "the port to listen on, or 0 for any free one", type=int)
    flag("--api-key", None, f"what clients must send (default: ${_KEY_VARIABLE})", metavar="KEY")
    flag("--served-model-name", None, "the model's name in the API, if not MODEL", metavar="NAME")
    calls = "the format of tool calls (default: the chat template's)"
    flag("--tool-call-parser", None, calls, choices=TOOL_FORMATS)
    flag("--reasoning", None, "return <think> text in a field of its own", action="store_true")
    flag("--precision", "bfloat16", "the weights' format", choices=["bfloat16", "float32"])
    flag("--device", "auto", "where the model runs; auto prefers a GPU", choices=DEVICES)
    count("--max-model-len", None, "the most tokens in a prompt and reply (default: the model's)")
    count("--max-num-seqs", 64, "the most samples that are decoded at once")
    count("--cache-tokens", None, "the KV cache's size (default: a full batch, if memory allows)")
    count("--max-queue", usual.max_queue, "the most unanswered samples; more get HTTP 429")
    count("--max-body-bytes", usual.max_body_bytes, "the largest request; a larger gets HTTP 413")


def run(flags: argparse.Namespace) -> NoReturn:
    for number in _SIGNALS:
        signal.signal(number, _stop)
    limits = flags.max_model_len, flags.max_num_seqs, flags.cache_tokens
    serve_model(flags.model, flags.precision, flags.device, limits, _settings(flags))


def _settings(flags: argparse.Namespace) -> ServerSettings:
    api_key = os.environ.get(_KEY_VARIABLE) if flags.api_key is None else flags.api_key
    # An empty key is most often an unset shell variable, and must not leave the server open.
    if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
        raise InputError(
            f"the API key (--api-key or {_KEY_VARIABLE}) must be one or more ASCII characters, "
            "with no spaces."
        )
    return ServerSettings(
        host=flags.host,
        port=flags.port,
        api_key=api_key,
        model_name=flags.served_model_name or flags.model,
        tool_format=flags.tool_call_parser,
        reasoning=bool(flags.reasoning),
        max_queue=flags.max_queue,
        max_body_bytes=flags.max_body_bytes,
    )


def _stop(number: int, _: object) -> NoReturn:
    """The first signal stops the server cleanly, and a second ends the process at once."""
    for each in _SIGNALS:
        signal.signal(each, lambda second, _: os._exit(128 + second))
    raise SystemExit(128 + number)
