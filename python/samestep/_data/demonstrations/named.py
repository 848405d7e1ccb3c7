"""The datasets that NeMo RL's SFT and DPO recipes name, and how their rows become usual ones."""

from collections.abc import Callable
from typing import Any

from samestep._core.values import dig
from samestep._data import sources
from samestep._data.rows import Row
from samestep._data.sources import Named
from samestep._errors import InputError

Adapter = Callable[[Row], Row]

_QUESTIONS = "prompt", "question", "instruction", "input"
_ANY = Named(
    None, ("messages", "conversations", *_QUESTIONS), ("completion", "response", "output", "answer")
)
_PAIRS = Named(None, (*_QUESTIONS, "context"), ())


def _squad(row: Row) -> Row:
    answers = dig(row, "answers", "text")
    answer = answers[0] if isinstance(answers, list) and answers else None
    return row | {"system": row.get("context"), "answer": answer}


def _helpsteer(row: Row) -> Row:
    """Below 0 the first reply is the better, and at 0 neither is."""
    preference = row.get("overall_preference")
    if not isinstance(preference, int | float):
        raise InputError("overall_preference is not a number. Remove the row.")
    replies = row.get("response1"), row.get("response2")
    return row | {"chosen": replies[preference > 0], "rejected": replies[preference < 0]}


def _ranked(row: Row) -> Row:
    """The lower rank is the better."""
    match row.get("completions"):
        case [{"rank": int(a), "completion": first}, {"rank": int(b), "completion": second}]:
            replies: tuple[Any, Any] = first, second
            return row | {"chosen": replies[b < a], "rejected": replies[a < b]}
    raise InputError("completions must be two objects, each with a rank and a completion.")


_DATASETS: dict[str, dict[str, tuple[Named, Adapter]]] = {
    "sft": {
        "ResponseDataset": (_ANY, dict),
        "openai_format": (_ANY, dict),
        "squad": (Named("rajpurkar/squad", ("question",), ("answer",)), _squad),
        "tulu3_sft_mixture": (_ANY._replace(path="allenai/tulu-3-sft-mixture"), dict),
        "OpenMathInstruct-2": (sources.NAMED["OpenMathInstruct-2"], dict),
        "GSM8K": (sources.NAMED["GSM8K"], dict),
    },
    "dpo": {
        "BinaryPreferenceDataset": (_PAIRS, dict),
        "PreferenceDataset": (_PAIRS, _ranked),
        "HelpSteer3": (_PAIRS._replace(path="nvidia/HelpSteer3", subset="preference"), _helpsteer),
        "Tulu3Preference": (
            _PAIRS._replace(path="allenai/llama-3.1-tulu-3-8b-preference-mixture"),
            dict,
        ),
    },
}
NAMES = {objective: tuple(datasets) for objective, datasets in _DATASETS.items()}


def look_up(objective: str, name: str | None) -> tuple[Named, Adapter]:
    """Without a name, the objective's first, which takes any rows."""
    by_name = {known.lower(): each for known, each in _DATASETS[objective].items()}
    return by_name[(name or NAMES[objective][0]).lower()]
