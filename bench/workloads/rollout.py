"""The step's sampling alone, against llama.cpp, vLLM and transformers."""

from dataclasses import replace

from harness import environments, figures, files, machine
from harness.contest import Contest, Runs
from harness.environments import Environment
from harness.process import CannotRun
from harness.side import Result, Settings, Side, expect
from tasks import step

_LARGEST_SCORE = 5  # Standard deviations. See sides/rollout_judge.py.
_CHECK = expect(
    samples=step.PROMPTS * step.SAMPLES, shortest=step.SAMPLE_TOKENS, longest=step.SAMPLE_TOKENS
)


def measure(contest: Contest) -> Result:
    source = str(files.generated("rollout", model=step.MODEL))
    ours = Side("Samestep", "rollout_samestep", task={"source": source}, check=_CHECK)
    peers = [side for best in (_llama, _vllm, _transformers) for side in best(contest, ours)]
    runs = contest.alternate([ours, *peers])
    scores = _judge(contest, source, runs)
    fair = {name: results for name, results in runs.items() if name not in contest.failures}
    sides = figures.compare(fair, {"seconds": "seconds"})
    ratios = figures.against_fastest(sides, [peer.name for peer in peers])
    return {"sides": sides, "sampling_scores": scores} | ratios


def _peer(ours: Side, name: str, module: str, home: Environment, start: Settings) -> Side:
    return replace(ours, name=name, module=module, environment=home, settings=start)


def _llama(contest: Contest, ours: Side) -> list[Side]:
    start = {"dtype": "bf16", "flash_attention": False, "unified_cache": False}
    peer = _peer(ours, "llama.cpp", "rollout_llama", environments.LLAMA, start)
    # The two switches depend on each other, so every pair is tried.
    pairs = [(False, True), (True, False), (True, True)]
    changes = [{"flash_attention": flash, "unified_cache": unified} for flash, unified in pairs]
    with contest.attempt(peer.name):
        gguf = files.generated("gguf", environments.LLAMA, **ours.task)
        peer = replace(peer, task=ours.task | {"gguf": str(gguf)})
        return contest.search(peer, [{"dtype": "f16"}, *changes])
    return []


def _vllm(contest: Contest, ours: Side) -> list[Side]:
    # A group shares all of its prompt's blocks but the last, so nothing at the default of 128.
    start = {"dtype": "bfloat16", "block_size": 32, "zentorch": False, "enforce_eager": True}
    start["keep_memory"] = True  # For builds without the tcmalloc that vLLM recommends.
    changes: list[Settings] = [{"zentorch": True}, {"enforce_eager": False}]
    if not machine.may_have_bf16():
        changes.insert(0, {"dtype": "float32"})
    return contest.search(_peer(ours, "vLLM", "rollout_vllm", environments.VLLM, start), changes)


def _transformers(contest: Contest, ours: Side) -> list[Side]:
    first, *others = machine.torch_dtypes()
    start = {"dtype": first, "attention": "sdpa", "keep_memory": True}
    peer = _peer(ours, "transformers", "rollout_transformers", environments.TRANSFORMERS, start)
    return contest.search(peer, [{"attention": "eager"}, *({"dtype": dtype} for dtype in others)])


def _judge(contest: Contest, source: str, runs: Runs) -> dict[str, float]:
    """Fails each side whose samples did not come from this model at temperature 1."""
    sequences = {name: results[-1]["sequences"] for name, results in runs.items()}
    judge = Side("judge", "rollout_judge", task={"source": source, "sequences": sequences})
    scores: dict[str, float] = judge.run()["scores"]
    for name, score in scores.items():
        if not abs(score) <= _LARGEST_SCORE:
            contest.failures[name] = f"its samples are {score:.1f} deviations from the model's"
    if "Samestep" in contest.failures:
        raise CannotRun("it needs Samestep")
    return scores
