"""Loads recipes: NeMo RL's YAML, checked and translated for the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep._core.paths import find_path
from samestep._data import NO_ENVIRONMENT
from samestep._errors import InputError
from samestep._recipe import (
    asynchrony,
    backends,
    datasets,
    engine,
    environments,
    gym,
    keys,
    layout,
    lengths,
    limits,
    lora,
    objectives,
    parallel,
    quantisation,
    request,
    rules,
    server,
    variables,
)
from samestep._recipe.datasets import Dataset
from samestep._recipe.interpolation import with_defaults
from samestep._recipe.objects import without_objects
from samestep._recipe.request import Overrides, Request, Source
from samestep._recipe.secrets import Secrets
from samestep._recipe.settings import Settings
from samestep._recipe.variables import Variable

__all__ = ["FUNCTION_KEYS", "Overrides", "Recipe", "Source", "load"]

FUNCTION_KEYS = {"loss": "loss_fn.function", "advantage": "grpo.adv_estimator.function"}


@dataclass(frozen=True)
class Recipe:
    name: str
    folder: Path
    objective: str
    resolved: dict[str, Any]  # The keys and defaults in effect, as a recipe without secrets.
    ignored: dict[str, str]  # Why each of these keys, which the user set, has no effect.
    identity: dict[str, Any]  # The keys that a resumed run may not change, if not at their default.
    identity_with_secrets: dict[str, Any] = field(repr=False)  # As format 1 recorded it.
    model_name: str
    tokenizer: dict[str, Any]
    data: dict[str, Any]
    env: dict[str, Any]
    functions: dict[str, Any]  # The user's `loss` and `advantage`, as objects or by name.
    env_names: set[str]  # The environments that the datasets use.
    server: dict[str, Any]
    logger: dict[str, Any]
    engine: dict[str, Any]
    cluster: dict[str, Any]
    hardware: dict[str, float | None]
    replica_keys: list[str]  # Parallel sizes whose ranks act as data-parallel ones.
    data_plane: dict[str, Any] | None  # None when it is off.
    gates: dict[str, str]  # By name.
    notices: list[str]  # How the recipe was understood, for rank 0 to print once.
    variables: list[Variable]  # From env_vars.
    length_is_derived: bool  # Whether the recipe leaves policy.max_total_sequence_length unset.
    typed_keys: set[str]  # Those that the user gave a value of their own, and not another key's.
    fresh: bool = False  # Whether to start again, whatever checkpoints there are.

    def locate(self, path: str) -> Path | None:
        """Finds a path that the recipe names: from the working folder, then from the recipe's."""
        return find_path(path, (Path.cwd(), self.folder))


def load(
    source: Source,
    overrides: Overrides = None,
    *,
    keywords: Mapping[str, Any] | None = None,
    evaluating: bool = False,
    context: int | None = None,
) -> Recipe:
    """Reads and checks a recipe, or raises InputError. Opens no model, dataset or reward file.

    `keywords` are those of `samestep.train`, where None means not given.
    `evaluating` keeps validation's keys in effect even without validation data.
    `context` is the most tokens that the model takes, which bounds a default length.
    """
    asked = request.read(source, overrides, keywords or {}, evaluating)
    written = asked.written
    rules.refuse_other_algorithms(written)
    typed_keys = written.typed_keys()
    objectives.choose(written)
    if written.objective in objectives.SUPERVISED and evaluating:
        problem = "this objective samples nothing, and has no reward for samestep eval to measure"
        raise written.error(written.objective, problem)
    try:
        recipe = _resolve(asked, typed_keys, evaluating, context)
    except InputError as error:
        error.args = (objectives.respell(str(error), written.objective),)
        raise
    if (keywords or {}).get("teacher") is not None and not recipe.engine["teacher"]:
        raise InputError('teacher= needs objective="distillation".')
    return recipe


def _resolve(asked: Request, typed_keys: set[str], evaluating: bool, context: int | None) -> Recipe:
    written, restore = asked.written, asked.objects.restore
    length_is_derived = lengths.settle(written, context)
    secrets = Secrets(written.tree)
    s = Settings(written)
    secrets.trace(s.tree)
    backends.refuse_two_trainers(s)
    objectives.select(s)
    for part in (asynchrony, quantisation, lora):
        part.select(s)
    rules.refuse_features(s)  # It comes first, since a missing feature brings unknown keys.
    s.ignored()  # A misspelt key is reported before the trouble that it causes.
    s.learn(evaluation=evaluating)
    if asked.has_agent or "reward" in asked.reward_keys:
        datasets.send_to(s, datasets.AGENT if asked.has_agent else "python")
    train, validation, notices = datasets.read(s)
    env_names = {dataset["env_name"] for dataset in train + validation} - {NO_ENVIRONMENT}
    datasets.select_validation(s, train, asked_for=evaluating or bool(validation))
    environments.select(s, env_names)
    environments.give_rewards(s, env_names, asked.reward_keys)
    asynchrony.link_timeouts(s, env_names)
    server.select(s, env_names)
    s.ignored()  # Again, for the sections that are only now read.
    layouts, layout_notices = parallel.resolve(s)  # It switches off keys, so precedes their check.
    s.check_given()
    backends.translate(s)
    limits.derive(s, train, validation, env_names)
    objectives.rank_by_loss(s, has_rewards=bool(env_names))
    asynchrony.correct_by_default(s)
    rules.refuse_contradictions(s)
    environments.check_rewards(s, env_names)

    data = _data(s, train, validation)
    identity = without_objects(_identity(s, data))
    serving = server.settings(s)
    notices += environments.notices(s) + asynchrony.notices(s) + layout_notices
    notices += limits.notices(s, train, validation)
    return Recipe(
        name=written.path.stem,
        folder=written.path.absolute().parent,
        objective=s.objective,
        resolved=objectives.take_back(s, secrets.for_display(with_defaults(s.tree, s.in_effect()))),
        ignored=objectives.without_lent(s, s.ignored()),
        identity=secrets.for_identity(identity),
        identity_with_secrets=identity,
        model_name=s["policy.model_name"],
        tokenizer=s.section("policy.tokenizer"),
        data=restore("data", data),
        env=restore("env", environments.settings(s, env_names, serving)),
        functions={}
        if evaluating
        else {x: restore(key, s[key]) for x, key in FUNCTION_KEYS.items()},
        env_names=env_names,
        server=serving,
        logger=s.section("logger") | {"wandb": s.section("logger.wandb")},
        engine=engine.build(s, env_names, layouts),
        cluster=s.section("cluster"),
        hardware=s.section("cluster.hardware"),
        replica_keys=layout.replica_keys(s),
        data_plane=asynchrony.data_plane(s),
        gates=rules.read_gates(s),
        notices=[objectives.respell(notice, s.objective) for notice in notices],
        variables=variables.read(s),
        length_is_derived=length_is_derived,
        typed_keys=typed_keys,
    )


def _data(s: Settings, train: list[Dataset], validation: list[Dataset]) -> dict[str, Any]:
    length = backends.max_sequence_length(s)
    return {
        "train": train,
        "validation": validation,
        "hidden_state": [datasets.PUZZLE] + [datasets.AGENT] * bool(s["env.agent.environment"]),
        "max_input_seq_length": min(s["data.max_input_seq_length"] or length, length),
        "style": {x: s[f"data.{x}"] for x in ("add_bos", "add_eos", "add_generation_prompt")},
        "only_final": s["sft.only_unmask_final"],
    }


def _identity(s: Settings, data: dict[str, Any]) -> dict[str, Any]:
    free = {key for key, entry in keys.ENTRIES.items() if entry.may_change}
    free.add("data.default")  # The datasets below have these defaults merged in.
    values = s.in_effect() | gym.identity(s) | asynchrony.identity(s) | quantisation.identity(s)
    values |= lora.identity(s) | server.identity(s) | variables.identity(s)
    identity = {k: value for k, value in values.items() if not keys.is_within(k, free)}
    identity = objectives.without_lent(s, identity)
    identity["the objective"] = None if s.objective == "grpo" else s.objective
    identity["policy.max_total_sequence_length"] = backends.max_sequence_length(s)
    for split in ("train", "validation"):
        for index, dataset in enumerate(data[split]):
            section = f"data.{split}.{index}" if len(data[split]) > 1 else f"data.{split}"
            identity |= {f"{section}.{name}": value for name, value in dataset.items()}
    return {key: value for key, value in identity.items() if not _is_default(key, value)}


def _is_default(key: str, value: Any) -> bool:
    entry = keys.HONOURED.get(keys.listed_as(key))
    if entry is None:
        return value is None
    return value == entry.default or (value is None and entry.null_is_default)
