"""Migrates the identity of a checkpoint of format 1.

That holds no digest of the rewards' code. Its one digest of the data is of token ids, as the first
release encoded them, so this encodes the rows once more in that way. If the digests agree the rows
are unchanged, and it is known which of them the saved position counts.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from samestep._core.secrets import HIDDEN
from samestep._data import Example, PromptSet
from samestep._data.examples import RowFormat
from samestep._data.hold_out import draw_rows
from samestep._data.messages import read_messages
from samestep._data.sources import Source
from samestep._files import read_text
from samestep._recipe import Recipe
from samestep._run.identity.rows import Origins
from samestep._text import MAX_TEMPLATE_CHARS, Message, Text
from samestep._text.template import with_fixed_date

# Keys that can have another value in effect than they had, although the recipe is the same.
_DERIVED = re.compile(
    r"""policy\.(max_total_sequence_length | generation\.max_new_tokens)
    | policy\.tokenizer\.chat_template.*
    | data\.(max_input_seq_length | validation(\.\d+)?\.rows)
    | grpo\.(max_val_samples | reward_shaping\.(max_response|overlong_buffer)_length)
    | loss_fn\.use_importance_sampling_correction
    | policy\.megatron_cfg\.scheduler\.lr_(decay|warmup)_iters
    | env\.sliding_puzzle_game\.cfg\.max_moves""",
    re.VERBOSE,
)
# Keys that format 1 recorded, and that a resumed run may change.
_FREED = re.compile(
    r"""async_rl\.min_groups_for_streaming_train | policy\.env_vars\..*
    | env\.nemo_gym\.(policy_base_url | policy_model_name | use_absolute_ip | wandb_project
      | ray_head_node_address | mlflow_tracking_uri | num_samples_in_parallel
      | is_trajectory_collection)(\..*)?""",
    re.VERBOSE,
)


class Reread(NamedTuple):
    origins: Origins
    retokenised: int  # Prompts whose ids differ now.
    admitted: int  # Rows that were too long, and are not now.
    dropped: int  # The reverse.


def migrate_recipe(saved: dict[str, str], recipe: Recipe) -> tuple[dict[str, str], list[str]]:
    """The keys as format 2 records them, and a line for each new value that the run adopts."""
    now = {key: _as_recorded(value) for key, value in recipe.identity.items()}
    migrated, adopted = {}, []
    for key in sorted({*saved, *now}):
        value = saved.get(key)
        if _FREED.fullmatch(key):
            value = now.get(key)
        elif recipe.identity.get(key) != recipe.identity_with_secrets.get(key):
            value = _hide(value, recipe.identity_with_secrets[key], recipe.identity[key])
            adopted.append(f"{key} is in clear in the earlier checkpoints. Rotate any key in it")
        elif value != now.get(key) and _DERIVED.fullmatch(key) and key not in recipe.typed_keys:
            before, after = (f"{x or 'the default':.60}" for x in (value, now.get(key)))
            adopted.append(f"{key}, which the recipe leaves open, was {before} and is {after}")
            value = now.get(key)
        if value is not None:
            migrated[key] = value
    if any(key.startswith("env.nemo_gym.effort_levels") for key in now):
        adopted.append("env.nemo_gym.effort_levels had no effect, and shapes the rewards now")
    return migrated, adopted


def _hide(saved: str | None, value: Any, hidden: Any) -> str | None:
    """A saved value that may hold secrets, as it compares with the present one."""

    def merge(before: Any, value: Any, hidden: Any) -> Any:
        if isinstance(before, dict) and isinstance(value, dict):
            return {k: merge(x, value.get(k), hidden.get(k)) for k, x in before.items()}
        if value == hidden:
            return before
        return hidden if before == value or HIDDEN in str(hidden) else HIDDEN

    return saved and _as_recorded(merge(json.loads(saved), value, hidden))


def reread(info: dict[str, Any], recipe: Recipe, prompts: PromptSet, text: Text) -> Reread | None:
    """None if the rows are not those that the checkpoint was trained on."""
    saved = {key: json.loads(value) for key, value in info["recipe"].items()}
    total = saved.get("policy.max_total_sequence_length", 512)
    limit = min(saved.get("data.max_input_seq_length") or total, total) - 1
    encoder = _Encoder(saved, recipe, text)
    digest, tokens, lengths = hashlib.sha256(), array("i"), array("q")
    origins, retokenised, admitted, dropped, first = [], 0, 0, 0, 0
    for (source, used), entry in zip(prompts.origins(), recipe.data["train"], strict=True):
        numbers = {row: first + index for index, row in enumerate(used.tolist())}
        first += len(used)
        kept, own_tokens, own_lengths = [], array("i"), array("q")
        for row, example, ids in _prompts_of(source, entry, encoder, limit):
            digest.update(_untokenised(example))
            kept.append(row)
            own_tokens.fromlist(ids)
            own_lengths.append(len(ids))
            retokenised += row in numbers and ids != _ids_of(prompts, numbers[row])
        admitted += len(numbers.keys() - kept)
        dropped += len({*kept} - numbers.keys())
        repeat = entry["repeat"] or 1
        tokens += own_tokens * repeat
        lengths += own_lengths * repeat
        origins.append(np.array(kept * repeat, np.int64))
    digest.update(array("q", accumulate(lengths, initial=0)))
    digest.update(tokens)
    if digest.hexdigest() != info["data_fingerprint"]:
        return None
    return Reread(origins, retokenised, admitted, dropped)


def describe(reread: Reread, adopted: list[str]) -> str:
    counts = {
        "training prompts have other token ids than before": reread.retokenised,
        "rows that were too long join from the next epoch on": reread.admitted,
        "rows have become too long, and are skipped": reread.dropped,
    }
    lines = [
        "This checkpoint is of format 1. The run keeps its position and its held-out rows, and "
        "these change (CHANGELOG.md has the details):",
        "The reward's present code becomes part of the run, as format 1 did not record it",
        "Advantages are bounded, and each row has its own baseline",
        "The math checker, a reward's `answer` and the text that a reward reads have been mended",
        *(f"{count:,} {what}" for what, count in counts.items() if count),
        *adopted,
    ]
    return "\n  ".join(lines)


def _as_recorded(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _ids_of(prompts: PromptSet, number: int) -> list[int]:
    ids: list[int] = prompts.tokens[prompts.offsets[number] : prompts.offsets[number + 1]].tolist()
    return ids


class _Encoder:
    """Through transformers' class for the model, with every special token read as one."""

    def __init__(self, saved: dict[str, Any], recipe: Recipe, text: Text) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(text.folder, trust_remote_code=False)
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        bos = self._tokenizer.bos_token_id
        self._bos = [bos] if self._backend.encode("").ids[:1] == [bos] else []
        source = saved.get("policy.tokenizer.chat_template", "default")
        if source == "default":
            source = self._tokenizer.chat_template
            source = source.get("default") if isinstance(source, dict) else source
        elif source and (path := recipe.locate(source)):
            source = read_text(path, MAX_TEMPLATE_CHARS)
        self._template = with_fixed_date(source or "")
        self._options: dict[str, Any] = {"add_generation_prompt": True}
        self._options |= saved.get("policy.tokenizer.chat_template_kwargs") or {}

    def encode(self, messages: list[Message]) -> list[int]:
        if self._template:
            rendered = self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **self._options
            )
        else:
            rendered = "".join(message.get("content") or "" for message in messages)
        ids: list[int] = self._backend.encode(rendered, add_special_tokens=False).ids
        return ids if ids[:1] == self._bos else self._bos + ids


def _prompts_of(
    source: Source, entry: dict[str, Any], encoder: _Encoder, limit: int
) -> Iterator[tuple[int, Example, list[int]]]:
    held_out = draw_rows(len(source), entry["split_validation_size"] or 0, entry["seed"])
    for row in np.setdiff1d(np.arange(len(source)), held_out).tolist():
        example = source.example(row)
        # Its `answer` column was the row's own.
        example = example._replace(columns=dict.fromkeys(example.columns) | source.row(row))
        messages = _conversation(source, example)
        if sum(len(each.get("content", "")) for each in messages) > max(1 << 20, 128 * limit):
            continue
        if len(ids := encoder.encode(messages)) <= limit:
            yield row, example, ids


def _conversation(source: Source, example: Example) -> list[Message]:
    """Of the assistant's messages that end a row, the last alone was left out."""
    row_format = source.row_format
    messages = row_format.conversation(example.prompt)
    if not isinstance(row_format, RowFormat) or not row_format.last_reply(example.columns):
        return messages
    written = read_messages(row_format.question(example.columns))
    return messages[: _before_replies(messages)] + written[_before_replies(written) : -1]


def _before_replies(messages: list[Message]) -> int:
    return max(count for count, each in enumerate(messages, 1) if each["role"] != "assistant")


def _untokenised(example: Example) -> bytes:
    columns = [] if example.env_name in ("math", "python") else sorted(example.columns.items())
    return json.dumps([example.answer, *columns], default=str).encode()
