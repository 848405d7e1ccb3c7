"""One step of SFT or of DPO against TRL."""

from harness import environments, figures, machine
from harness.contest import Contest
from harness.process import CannotRun
from harness.side import Result, Settings, Side, expect
from tasks import step


def measure(objective: str, contest: Contest) -> Result:
    task, check = {"objective": objective}, expect(steps=step.STEPS)
    ours = Side("Samestep", "supervised_samestep", task=task, check=check)
    trl = Side("TRL", "supervised_trl", environments.TRANSFORMERS, task, check=check)
    start = {"dtype": machine.torch_dtypes()[0], "micro_batch": 1, "keep_memory": True}
    changes: list[Settings] = [{"micro_batch": 2}]
    if objective == "sft":
        changes += [{"micro_batch": rows, "padding_free": True} for rows in (2, 4)]
    runs = contest.alternate([ours, *contest.search(trl.having(start), changes)])
    work = {name: (results[0]["tokens"], results[0]["loss"]) for name, results in runs.items()}
    print(f"Tokens and loss of the timed step: {work}")
    # TRL also trains on the line break after each reply.
    if any(abs(tokens / work["Samestep"][0] - 1) > 0.01 for tokens, _ in work.values()):
        raise CannotRun("the sides did other work")
    sides = figures.compare(runs, {"seconds": "seconds"})
    return {"sides": sides} | figures.against_fastest(sides, ["TRL"])
