"""The flags and the main thread of `samestep serve`."""

import argparse
import json
import os
import secrets
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

from samestep._core.paths import find_path
from samestep._core.terminal import printable
from samestep._errors import InputError, RunError
from samestep._models.hub import ModelSource, find_model
from samestep._ranks.devices import DEVICES, choose_device, is_choice_urgent
from samestep._server.server import Server
from samestep._server.settings import ServerSettings
from samestep._text import Text
from samestep._text.replies import TOOL_FORMATS

if TYPE_CHECKING:
    from samestep._engine import Service

_KEY_VARIABLE = "SAMESTEP_API_KEY"
_SIGNALS = signal.SIGINT, signal.SIGTERM


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Those that `vllm serve` has are spelt as it spells them."""
    usual = ServerSettings()

    def flag(name: str, default: object, meaning: str, **options: Any) -> None:
        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(name, default=default, help=meaning + shown, **options)

    count = {"type": _count, "metavar": "N"}
    parser.add_argument("model", metavar="MODEL", help="a model, an adapter or a checkpoint")
    flag("--host", usual.host, "the address to listen on")
    flag("--port", usual.port, "0 takes any free one", type=int)
    flag("--api-key", None, f"what clients must send (default: ${_KEY_VARIABLE})", metavar="KEY")
    flag("--served-model-name", None, "what clients call it (default: MODEL)", metavar="NAME")
    flag("--tool-call-parser", usual.tool_format, "how it writes calls", choices=TOOL_FORMATS)
    flag("--reasoning", None, "return <think> text in a field of its own", action="store_true")
    flag("--precision", "bfloat16", "of the weights", choices=["bfloat16", "float32"])
    flag("--device", "auto", "what it runs on", choices=DEVICES)
    flag("--max-model-len", None, "tokens in a prompt and reply (default: the model's)", **count)
    flag("--max-num-seqs", 64, "samples in a batch", **count)
    flag("--cache-tokens", None, "tokens that the cache holds", **count)
    flag("--max-queue", usual.max_queue, "unanswered samples, beyond which a 429", **count)
    flag("--max-body-bytes", usual.max_body_bytes, "beyond which a 413", **count)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^31 - 1")
    return int(text)


def run(flags: argparse.Namespace) -> NoReturn:
    """Ends only by a signal or a failure."""
    for number in _SIGNALS:
        signal.signal(number, _stop)
    settings = _settings(flags)
    choose = cache(partial(choose_device, flags.device, "--device", flags.precision))
    if is_choice_urgent(flags.device):
        choose()
    source = find_model(flags.model, find_path)
    text = Text(source.tokenizer)

    from samestep._native import engine  # Last, so that a refusal need not wait for torch.

    service = engine.Service(settings.max_queue, secrets.randbits(63))
    # Left in reverse: clients are answered, then the engine is told to stop, then waited for.
    with (
        ThreadPoolExecutor(1) as thread,
        closing(service),
        Server(service, text, settings) as server,
    ):
        engine_done = thread.submit(_run_engine, flags, source, choose(), service, text)
        while not service.max_tokens and not engine_done.done():
            wait([engine_done], 0.05)
        if not engine_done.done():
            _say(f"Serving {settings.model_name} at {server.url}/v1")
        while not engine_done.done():
            wait([engine_done], 0.2)  # A signal that another thread takes would not end a wait.
        engine_done.result()
    raise RunError("the engine stopped serving.")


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


def _run_engine(
    flags: argparse.Namespace, source: ModelSource, device: str, service: "Service", text: Text
) -> None:
    from samestep._native import engine

    bfloat16, additions = flags.precision == "bfloat16", json.dumps(source.additions)
    try:
        model = engine.Inference(source.folder, bfloat16, _say, device, additions)
        model.serve(service, text, flags.max_model_len, flags.max_num_seqs, flags.cache_tokens)
    except MemoryError as error:
        raise RunError("out of memory: lower --cache-tokens or --max-num-seqs.") from error


def _stop(number: int, _: object) -> NoReturn:
    for each in _SIGNALS:
        signal.signal(each, lambda second, _: os._exit(128 + second))
    raise SystemExit(128 + number)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
