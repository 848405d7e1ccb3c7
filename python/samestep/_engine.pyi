from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from samestep._ranks.ranks import Ranks
from samestep._run.custom_functions import CustomFunctions
from samestep._run.identity.provenance import Provenance
from samestep._run.preparation import Split
from samestep._run.reporter import Reporter
from samestep._text import Text

class _Decoder(Protocol):
    def decode(self, ids: Sequence[int], keep_special: bool, /) -> str: ...

class Sample:
    token_ids: list[int]
    logprobs: list[float]
    score: float | None
    function_scores: dict[str, float]
    extras: str
    reward: float
    masked: bool
    advantages: list[float]
    finish_reason: Literal["stop", "length"]
    turns: list[tuple[int, int]]
    weight_version: int | None

class Group:
    row: int
    prompt: list[int]
    samples: list[Sample]

def backend_names() -> list[str]: ...
def has_cuda_kernels() -> bool: ...

class Update:
    request: int
    index: int
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None
    error: str

class Service:
    max_tokens: int
    unfinished: int
    def __init__(self, max_queue: int, seed: int) -> None: ...
    def submit(
        self,
        prompt: Sequence[int],
        n: int,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        top_k: int,
        seed: int | None,
        stop_ids: Sequence[int],
        stop_strings: Sequence[str],
        ignore_eos: bool,
        stream: bool,
        /,
    ) -> int | None: ...
    def cancel(self, request: int, /) -> None: ...
    def updates(self, wait_s: float, /) -> list[Update]: ...
    def close(self) -> None: ...

class Inference:
    def __init__(
        self,
        folder: Path,
        bfloat16: bool,
        notify: Callable[[str], None],
        device: str = "cpu",
        additions: str = "{}",
        /,
    ) -> None: ...
    def logprobs(self, sequences: Sequence[Sequence[int]], /) -> list[list[float]]: ...
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        n: int,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        top_k: int,
        seed: int,
        stop_ids: Sequence[int],
        /,
    ) -> list[list[Sample]]: ...
    def serve(
        self,
        service: Service,
        text: Text,
        max_tokens: int | None,
        max_batch_sequences: int,
        cache_tokens: int | None,
        /,
    ) -> None: ...

class _Store(Protocol):
    def put(self, keys: list[str], values: list[bytes], /) -> None: ...
    def get(self, keys: list[str], /) -> Sequence[bytes | None]: ...
    def remove(self, keys: list[str], /) -> None: ...

class Outcome:
    finished: bool
    signal: int
    step: int
    checkpoint: Path | None
    cause: str

class Run:
    step: int
    last_step: int
    log_dir: str
    kernels: str
    saved_step: int | None
    def __init__(
        self,
        config: str,
        train: Split,
        validation: Split | None,
        reporter: Reporter,
        text: Text,
        ranks: Ranks | None,
        service: Service | None,
        store: _Store | None,
        provenance: Provenance,
        functions: CustomFunctions,
        /,
    ) -> None: ...
    def train(self, log_dir: str, /) -> Outcome: ...
    def close(self) -> None: ...

def follow(
    config: str, ranks: Ranks, text: _Decoder, store: _Store | None, functions: CustomFunctions, /
) -> None: ...
def evaluate(
    config: str,
    train: Split,
    validation: Split | None,
    reporter: Reporter,
    text: Text,
    ranks: Ranks | None,
    service: Service | None,
    success: str | None,
    /,
) -> tuple[dict[str, Any], list[Group], int]: ...
def digest_weights(folder: Path, /) -> str: ...
def export_model(
    folder: Path, additions: str, target: Path, bfloat16: bool, stop_ids: Sequence[int], /
) -> float | None: ...
def check_prompts(config: str, train: Split, validation: Split | None, text: Text, /) -> None: ...
def plan(config: str, ranks: int, ranks_on_host: int, facts: str, /) -> str: ...

class WeightFormat:
    __members__: dict[str, WeightFormat]

def inspect_config(path: Path, device: str, /) -> str: ...
def tune(
    model: Path,
    tp_size: int,
    expert_parallel: bool,
    dtype: WeightFormat | None,
    batch_sizes: Sequence[int],
    save_dir: Path | None,
    time_budget: float,
    seed: int,
    device: str,
    say: Callable[[str], None],
    heartbeat: Callable[[int, int], None],
    /,
) -> None: ...
