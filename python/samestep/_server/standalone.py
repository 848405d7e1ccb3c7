"""Serves a model outside a training run, with the engine on a thread of its own."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NoReturn

from samestep._core.paths import find_path
from samestep._core.terminal import print_notice
from samestep._errors import RunError
from samestep._models.hub import find_model
from samestep._ranks.devices import choose_device, is_choice_urgent
from samestep._server.server import ServerSettings, serving
from samestep._text import Text

# The most tokens in a sample, samples in a batch and tokens in the cache.
Limits = tuple[int | None, int, int | None]


def serve_model(
    name: str, precision: str, wanted_device: str, limits: Limits, settings: ServerSettings
) -> NoReturn:
    """Runs until the engine fails, or until a signal's handler raises."""
    early = is_choice_urgent(wanted_device) and choose_device(wanted_device, "--device", precision)
    source = find_model(name, find_path)
    text = Text(source.tokenizer)

    from samestep._native import engine  # Last, so that a refusal need not wait for torch.

    def run_engine(device: str) -> None:
        bfloat16, additions = precision == "bfloat16", json.dumps(source.additions)
        try:
            model = engine.Inference(source.folder, bfloat16, print_notice, device, additions)
            model.serve(service, text, *limits)
        except MemoryError as error:
            raise RunError("out of memory: lower --cache-tokens or --max-num-seqs.") from error

    # On leaving, clients are answered, then the engine is told to stop, and then it is waited for.
    with ThreadPoolExecutor(1) as thread, serving(text, settings) as (service, url):
        device = early or choose_device(wanted_device, "--device", precision)
        running = thread.submit(run_engine, device)
        while not service.max_tokens and not running.done():
            wait([running], 0.05)
        if not running.done():
            print_notice(f"Serving {settings.model_name} at {url}/v1")
        while not running.done():
            wait([running], 0.2)  # A signal that another thread receives would not end a wait.
        running.result()
    raise RunError("the engine stopped serving.")
