"""The conditions in which keys declare their rules.

A condition is one or more clauses joined by `and`. A clause is a fact from `FACTS`, `no` and a
fact, or `KEY is [not] TEST`, with one of these tests:

    set                 The value is not null.
    on, off             The value is, or is not, true in Python's sense.
    enabled             KEY is a section, whose key `enabled` is on.
    ignored             The key has no effect in this run.
    above X, below X    X is a number or a key. Null is neither above nor below anything.
    X or Y ...          The value equals one of these, which are literals or keys.

An ignored key has its default value, unless the clause ends in `as written`. In a message, `${KEY}`
is that key's value, and `${KEY!r}` is the same with text in quotes.
"""

import re
from functools import cache
from typing import Any, NamedTuple, Protocol

import yaml

from samestep._core.values import as_list
from samestep._recipe.kinds import show

# What code works out about a run, with the words for when each holds and for when it does not.
FACTS = {
    "validation": (
        "the run validates",
        "there is no data.validation and no split_validation_size",
    ),
    "unmeasured_metric": (
        "there is no data.validation and no split_validation_size",
        "the metric that ranks checkpoints is measured",
    ),
    "evaluation": ("the command is samestep eval", "the run trains"),
    "gym": ("a dataset goes to NeMo Gym", "no dataset goes to NeMo Gym"),
    "only_gym": ("every dataset goes to NeMo Gym", "a dataset does not go to NeMo Gym"),
    "agent": ("a dataset has env_name: agent", "no dataset has env_name: agent"),
    "puzzle": (
        "a dataset holds puzzles",
        "no dataset holds puzzles, and grpo.max_rollout_turns is not above 1",
    ),
    "server": ("the run has a server", "policy.generation.http_server is not enabled"),
    "parsing": ("there is a server or an agent", "there is no server and no agent"),
    "lora": ("LoRA is enabled", "LoRA is switched off"),
    "quantisation": ("rollouts are quantised", "rollouts are not quantised"),
    "single_controller": (
        "the single controller is on",
        "the single controller is switched off (it needs data_plane.enabled)",
    ),
    "updates_in_flight": ("weights change in flight", "weights never change in flight"),
}
_REFUSALS = ("refused_if", "needs", "excludes", "at_most", "repeats")
ATTRIBUTES = ("ignored_if", "unread_if", *_REFUSALS)
_CLAUSE = re.compile(r"(\S+) is (not )?(.+?)( as written)?")


class Rule(NamedTuple):
    condition: str
    message: str  # Why the key is ignored, or what is wrong with it.
    summary: str = ""  # For the reference, where the condition would read badly.


class Values(Protocol):
    facts: dict[str, bool]  # Those that are known so far.
    given: dict[str, Any]

    def get(self, key: str) -> Any: ...
    def why_off(self, key: str) -> str | None: ...


def read_rules(key: str, section: str, declared: dict[str, Any]) -> dict[str, list[Rule]]:
    """An entry's rules with full key names, and with every kind of refusal as a `refused_if`."""
    rules: dict[str, list[Rule]] = {"ignored_if": [], "unread_if": [], "refused_if": []}
    for attribute in filter(ATTRIBUTES.__contains__, declared):
        written = declared[attribute]
        messages = written if isinstance(written, dict) else dict.fromkeys(as_list(written))
        for text, message in messages.items():
            text = re.sub(r"(?<!\S)\.(?=[a-z])", f"{section}.", re.sub(r"\bit\b", key, text))
            rule = _spell_out(attribute, key, text)
            if message:
                rule = rule._replace(message=message.replace("${it}", f"${{{key}}}"))
            rules["refused_if" if attribute in _REFUSALS else attribute].append(rule)
    return rules


def _spell_out(attribute: str, key: str, text: str) -> Rule:
    match attribute:
        case "needs":
            wanted = re.sub(" is (set|on)$", "", text)
            return Rule(
                f"{key} is on and {text.replace(' is ', ' is not ')}",
                f"needs {wanted.replace(' is ', ': ')}",
                f"Needs {wanted.replace(' is ', ' to be ')}",
            )
        case "excludes":
            summary = f"Cannot be combined with {text}"
            return Rule(f"{key} is on and {text} is on", f"excludes {text}", summary)
        case "at_most":
            return Rule(f"{key} is above {text}", f"is above {text}")
        case "repeats":
            return Rule(
                f"{key} is set and {text} is not ignored and {key} is not {text}",
                f"differs from {text}, ${{{text}!r}}, which the sampler goes by; "
                "set that key, and remove this one",
            )
    wins = text.endswith((" is set", " is enabled"))
    return Rule(text, describe(text) + ", and wins" * wins)


def describe(condition: str) -> str:
    """The condition in words, which only its facts need."""
    return " and ".join(
        clause if " is " in clause else FACTS[clause.removeprefix("no ")][clause.startswith("no ")]
        for clause in condition.split(" and ")
    )


def holds(condition: str, values: Values) -> bool | None:
    """None if it depends on a fact that is not known yet."""
    for clause in condition.split(" and "):
        if parts := _CLAUSE.fullmatch(clause):
            key, negated, test, as_written = parts.groups()
            outcome = _passes(key, test, bool(as_written), values) != bool(negated)
        elif (fact := clause.removeprefix("no ")) in values.facts:
            outcome = values.facts[fact] == (fact == clause)
        else:
            return None
        if not outcome:
            return False
    return True


def fill_in(message: str, values: Values) -> str:
    def value(found: re.Match[str]) -> str:
        return (show if found[2] else str)(values.get(found[1]))

    return re.sub(r"\$\{(.+?)(!r)?\}", value, message)


def _passes(key: str, test: str, as_written: bool, values: Values) -> bool:
    if test == "enabled":
        return bool(values.get(f"{key}.enabled"))
    if test == "ignored":
        return bool(values.why_off(key))
    value = values.given.get(key) if as_written else values.get(key)
    match test.split():
        case ["set"]:
            return value is not None
        case ["on" | "off"]:
            return bool(value) == (test == "on")
        case ["above" | "below" as side, word]:
            bound = _operand(word, values)
            return None not in (value, bound) and (
                value > bound if side == "above" else value < bound
            )
    return any(value == _operand(word, values) for word in test.split(" or "))


def _operand(word: str, values: Values) -> Any:
    return values.get(word) if re.match(r"[a-z_]+\.", word) else _literal(word)


_literal = cache(yaml.safe_load)
