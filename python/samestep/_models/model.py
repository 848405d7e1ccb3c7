"""`samestep.Model`, which samples and computes logprobs outside a run."""

import json
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

from samestep._core.paths import find_path
from samestep._core.terminal import print_notice
from samestep._errors import InputError
from samestep._models.hub import find_model
from samestep._native import engine
from samestep._ranks.devices import choose_device
from samestep._text import Text, has_tokenizer


@dataclass(frozen=True)
class Sample:
    token_ids: list[int]  # With the id that ended it, if one did.
    logprobs: list[float]  # Under the temperature, top-k and top-p that it was drawn with.
    text: str  # Empty if the model's folder has no tokenizer.
    finish_reason: Literal["stop", "length"]


class Model:
    """A model that runs on the same kernels as training.

    `name` is a hub name or a folder: a Hugging Face model, a PEFT adapter or a checkpoint's step_N.
    """

    def __init__(
        self, name: str | os.PathLike[str], precision: str = "bfloat16", device: str = "auto"
    ) -> None:
        if precision not in ("bfloat16", "float32"):
            raise InputError(f"precision must be 'bfloat16' or 'float32', not {precision!r}.")
        device = choose_device(device, "device", precision)
        source = find_model(os.fspath(name), find_path)
        self._folder = source.tokenizer
        self._model = engine.Inference(
            source.folder, precision == "bfloat16", _say_once, device, json.dumps(source.additions)
        )

    def logprobs(self, sequences: Iterable[Sequence[int]]) -> list[list[float]]:
        """The trainer's forward: for each sequence, the logprob of every token but the first."""
        return self._model.logprobs([_token_ids(sequence) for sequence in sequences])

    def generate(
        self,
        prompts: Iterable[Sequence[int] | str | list[dict[str, Any]]],
        n: int = 1,
        max_new_tokens: int = 16,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> list[list[Sample]]:
        """For each prompt, `n` samples. A temperature of 0 picks the likeliest tokens.

        A prompt is token ids, plain text, or chat messages, which go through the chat template.
        """
        if isinstance(prompts, str):
            raise InputError("prompts is a list. Put a single prompt in one: [prompt].")
        ids = [self._encode(prompt) for prompt in prompts]
        stop_ids = self._text.eos_ids if self._text else []
        groups = self._model.generate(
            ids, n, max_new_tokens, temperature, top_p, top_k or 0, seed, stop_ids
        )
        return [
            [Sample(s.token_ids, s.logprobs, self._decode(s.token_ids), s.finish_reason) for s in g]
            for g in groups
        ]

    @cached_property
    def _text(self) -> Text | None:
        return Text(self._folder) if has_tokenizer(self._folder) else None

    def _encode(self, prompt: Any) -> list[int]:
        is_chat = isinstance(prompt, list) and any(isinstance(part, dict) for part in prompt)
        if not is_chat and not isinstance(prompt, str):
            return _token_ids(prompt)
        if self._text is None:
            raise InputError(f"{self._folder} has no tokenizer, so prompts must be token ids.")
        return self._text.encode_prompts([prompt])[0]

    def _decode(self, ids: list[int]) -> str:
        return self._text.decode(ids) if self._text else ""


@cache
def _say_once(line: str) -> None:
    print_notice(f"samestep: {line}")


def _token_ids(sequence: Sequence[int]) -> list[int]:
    try:
        ids = [operator.index(token) for token in sequence]
    except TypeError as error:
        raise InputError(f"Expected a list of token ids, not {sequence!r:.60}.") from error
    if wild := [token for token in ids if token.bit_length() > 31]:
        raise InputError(f"{wild[0]} is not a token id.")
    return ids
