"""Plans each GRPO recipe of NeMo RL on its own hardware, and says why any will not fit.

    .venv/bin/python tools/recipe_sweep.py RL/examples

It reads each model's config.json from the hub, and no weights or data, so a sample may take the
whole length limit. As in NeMo RL's tests, nodes of 4 GPUs are GB200s, and others have H100s.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from samestep import InputError
from samestep._errors import NotFound
from samestep._models.hub import find_shape
from samestep._recipe import Recipe, load
from samestep._run.prediction import in_units, predict

H100_GIB, GB200_GIB = 79, 184
VERDICTS = {
    "fits": "fits",
    "not_if_skewed": "fits with even routing",
    "not_at_longest": "not at full length",
    "no": "never fits",
}


def judge(path: Path, models: Path | None) -> tuple[str, str]:
    """The verdict, and its reason."""
    try:
        recipe = load(path)
        gib = GB200_GIB if recipe.cluster["gpus_per_node"] == 4 else H100_GIB
        recipe = load(path, [f"cluster.memory_per_rank_gib={gib}"])
    except InputError as error:
        return "refused", re.sub(r"^\S+\.yaml(:\d+)?: ", "", str(error).partition("\n")[0])
    try:
        return judge_fit(recipe, str(models / recipe.model_name) if models else recipe.model_name)
    except NotFound:
        return "model not found", recipe.model_name
    except InputError as error:
        return "model refused", str(error).partition("\n")[0]


def judge_fit(recipe: Recipe, model: str) -> tuple[str, str]:
    shape = find_shape(model, recipe.locate)
    plan = predict(recipe, shape, "cuda", recipe.cluster["gpus_per_node"], None)
    fit = plan["fit"]
    reason = f"{in_units(fit['needed_bytes'])} of {in_units(fit['memory_bytes'])}"
    if plan["falls_back_to_hybridep"]:
        reason += ", with HybridEP"
    elif fit["verdict"] == "not_if_skewed":
        reason += f", or {in_units(fit['skewed_bytes'])} if one rank gets every token"
    elif fit["verdict"] != "fits":
        role = max(plan["roles"].values(), key=lambda role: role["peak_bytes"])
        name, size = max(role["phases"][role["peak_phase"]].items(), key=lambda part: part[1])
        reason += f", with {in_units(size)} of {name.replace('_', ' ')} in {role['peak_phase']}"
    if fit["remedies"]:
        reason += f". It would fit with {' '.join(fit['remedies'][0]['overrides'])}"
    return VERDICTS[fit["verdict"]], reason


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="searched for grpo*.yaml and dapo*.yaml")
    parser.add_argument(
        "--models", type=Path, help="holds OWNER/NAME/config.json, in place of the hub"
    )
    arguments = parser.parse_args()
    paths = sorted(
        path for kind in ("grpo", "dapo") for path in arguments.folder.rglob(f"{kind}*.yaml")
    )
    if not paths:
        parser.error(f"{arguments.folder} has no such recipe")
    counts: Counter[str] = Counter()
    for path in paths:
        verdict, reason = judge(path, arguments.models)
        counts[verdict] += 1
        print(f"{path.stem}: {verdict}: {reason}", flush=True)
    print(f"\n{len(paths)} recipes:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))


if __name__ == "__main__":
    main()
