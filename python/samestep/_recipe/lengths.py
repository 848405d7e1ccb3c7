"""How long a sample may be. A length that the recipe sets is never cut by a default one."""

import math
from contextlib import suppress

from samestep._core.values import dig
from samestep._errors import InputError
from samestep._recipe import backends, datasets, environments, keys, objectives
from samestep._recipe.document import Document, inherit
from samestep._recipe.interpolation import nest
from samestep._recipe.settings import Settings

TOTAL = "policy.max_total_sequence_length"
REPLY = "policy.generation.max_new_tokens"
PROMPT = "data.max_input_seq_length"
_MICRO_BATCH = "policy.train_micro_batch_size"
_SHAPING = "grpo.reward_shaping"
_RESPONSE, _BUFFER = f"{_SHAPING}.max_response_length", f"{_SHAPING}.overlong_buffer_length"
_ALLOWANCE: int = keys.HONOURED[TOTAL].default  # For a prompt, a reply or an environment's answer.
_SUPERVISED_TOTAL = 2048
_LONGEST = 2**31 - 1


def settle(written: Document, context: int | None) -> bool:
    """Writes the total length into a recipe that has none, and returns whether it had none.

    This comes before the recipe is evaluated, so that whatever refers to the total follows it.
    `context` is the model's max_position_embeddings, where that is known.
    """
    if dig(written.tree, *TOTAL.split(".")) is not None:
        return False
    with suppress(InputError):  # Reading the recipe finds the same fault, after any likelier cause.
        written.tree = inherit(written.tree, nest(_derive(written, context or _LONGEST)))
    return True


def _derive(written: Document, context: int) -> dict[str, int]:
    s = Settings(written)
    backends.refuse_two_trainers(s)
    objectives.select(s)

    def stated(key: str) -> int:
        """0 for a length that is unset, or that only follows the total."""
        is_own = "max_total_sequence_length" not in str(dig(written.tree, *key.split(".")))
        return (s[key] or 0) if key in s.given and is_own and not s.why_off(key) else 0

    shaped = stated(_RESPONSE) if _shapes_by_length(s) else 0
    prompt, reply = stated(PROMPT) or _ALLOWANCE, stated(REPLY) or max(shaped, _ALLOWANCE)
    turns, turns_are_stated = _turns(s)
    total, parts = _ALLOWANCE, {}
    if s.objective in objectives.SUPERVISED:
        total = max(stated(PROMPT), _SUPERVISED_TOTAL)
    elif sampler_limits := [limit for key in backends.SAMPLER_LENGTHS if (limit := stated(key))]:
        total = min(sampler_limits)
    elif stated(REPLY) or shaped or prompt > _ALLOWANCE or turns_are_stated:
        total = max(prompt + turns * reply + (turns - 1) * _ALLOWANCE, _ALLOWANCE)
        parts = {PROMPT: prompt, REPLY: reply}
    total = min(total, context)
    derived = {key: min(size, total) for key, size in parts.items() if s.given.get(key) is None}
    if total > _ALLOWANCE and _MICRO_BATCH not in s.given:  # About as many tokens as by default.
        derived[_MICRO_BATCH] = math.ceil(s[_MICRO_BATCH] * _ALLOWANCE / total)
    return derived | ({TOTAL: total} if total != _ALLOWANCE else {})


def _turns(s: Settings) -> tuple[int, bool]:
    """The most turns that an episode takes, and whether the recipe asks for several."""
    train, validation, _ = datasets.read(s)
    env_names = {dataset["env_name"] for dataset in train + validation}
    asked = [key for key in (environments.TURNS, environments.MAX_MOVES) if s.given.get(key)]
    environments.select(s, env_names)
    by_gym = environments.AGENT_TURNS if datasets.GYM in env_names else 1  # Gym does not say.
    turns = s[environments.TURNS] or 1
    return max(turns, by_gym), turns > 1 and any(not s.why_off(key) for key in asked)


def _shapes_by_length(s: Settings) -> bool:
    return bool(s[f"{_SHAPING}.enabled"]) and s[f"{_SHAPING}.stop_properly_penalty_coef"] is None


def _longest_reply(s: Settings) -> int:
    return int(min(s[REPLY], backends.max_sequence_length(s)))


def fit_reward_shaping(s: Settings) -> None:
    """By default, the penalty rises over the end of the longest reply that can be sampled."""
    if not _shapes_by_length(s):
        return
    if _RESPONSE not in s.given:
        s.record(_RESPONSE, _longest_reply(s))
    if _BUFFER not in s.given and s[_BUFFER] >= s[_RESPONSE]:
        s.record(_BUFFER, max(s[_RESPONSE] // 4, 1))  # The share that the two defaults have.


def notices(s: Settings) -> list[str]:
    """Reports conflicting lengths. A length that equals the total is no limit of its own."""
    totals = {key: s[key] for key in (TOTAL, *backends.SAMPLER_LENGTHS) if s[key]}
    lowest = min(totals, key=totals.__getitem__)
    sizes = totals | {key: s[key] or 0 for key in (REPLY, PROMPT) if s[key] != s[TOTAL]}
    found = [
        f"{key} is {size:,}, but {lowest} ends every sample at {totals[lowest]:,} tokens, its "
        "prompt included."
        for key, size in sizes.items()
        if size > totals[lowest]
    ]
    return found + (_shaping_notices(s) if _shapes_by_length(s) else [])


def _shaping_notices(s: Settings) -> list[str]:
    free, longest = s[_RESPONSE] - s[_BUFFER], _longest_reply(s)
    if free >= longest:
        return [
            f"{_SHAPING} penalises nothing: it starts after {free:,} tokens, and a reply has at "
            f"most {longest:,}. Lower {_RESPONSE}, or raise {REPLY}."
        ]
    if free < 0:
        return [f"{_BUFFER} is above {_RESPONSE}, {s[_RESPONSE]:,}, so every reply is penalised."]
    return []
