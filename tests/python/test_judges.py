"""Rewards that wait for a judge, and the arguments that TRL gives its reward functions."""

import asyncio
import functools
import os
import threading
import time

import judge_stand_in
import openai
import pytest
from test_agent_parts import double
from test_scoring import PLAIN, judge, scorer  # noqa: F401
from workspace import series

import samestep

JUDGE = """
import asyncio, os, openai

client = openai.AsyncOpenAI(base_url=os.environ["JUDGE_URL"], api_key="none", max_retries=0)
gate = asyncio.Semaphore(int(os.environ["JUDGE_GATE"]))

async def ask(text):
    async with gate:
        messages = [{"role": "user", "content": text}]
        reply = await client.chat.completions.create(model="judge", messages=messages)
    return float(reply.choices[0].message.content)

async def judged(completions, **_):
    return await asyncio.gather(*map(ask, completions))
"""
STEP_OF_64 = "grpo.num_prompts_per_step=16", "grpo.max_num_steps=1"


def assert_judged(work):
    samples = [sample for group in work.log("rollouts.jsonl") for sample in group["samples"]]
    assert samples and all(sample["reward"] == len(sample["text"]) % 10 for sample in samples)


@pytest.mark.parametrize(
    ("home", "gate", "concurrency", "most"),
    [("file", 99, None, 64), ("file", 32, None, 32), ("file", 99, 14, 12), ("cell", 99, None, 64)],
)
def test_a_judge_gets_as_many_calls_at_once_as_are_asked_for(
    work, monkeypatch, home, gate, concurrency, most
):
    with judge_stand_in.serve(monkeypatch, most) as server:
        monkeypatch.setenv("JUDGE_URL", server.url)
        monkeypatch.setenv("JUDGE_GATE", str(gate))
        (work.folder / "judge.py").write_text(JUDGE)
        exec(JUDGE, cell := {"__name__": "__main__"})
        reward = "judge.py:judged" if home == "file" else cell["judged"]
        work.train(*STEP_OF_64, reward=reward, concurrency=concurrency)
    assert (server.most, server.calls) == (most, 64)
    assert_judged(work)


@pytest.mark.parametrize("kind", ["OpenAI", "AsyncOpenAI"])
def test_a_notebooks_client_works_from_one_run_to_the_next(work, monkeypatch, capsys, kind):
    def ask(text):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="judge", messages=messages)

    def judged(completions):
        return [float(ask(text).choices[0].message.content) for text in completions]

    async def judged_at_once(completions):
        replies = await asyncio.gather(*map(ask, completions))
        return [float(reply.choices[0].message.content) for reply in replies]

    def process(completions):
        return [os.getpid()] * len(completions)

    with judge_stand_in.serve(monkeypatch) as server:
        client = getattr(openai, kind)(base_url=server.url, api_key="none", max_retries=0)
        rewards = {"reward": [judged if kind == "OpenAI" else judged_at_once, process]}
        work.train(**rewards, reward_weights=[1, 0], steps=1)
        run = work.train(**rewards, reward_weights=[1, 0], steps=2)  # The client has been used.
    assert server.calls == 32 and "so it runs in this process" in capsys.readouterr().err
    assert os.getpid() not in series(run.metrics, "train/reward/process")
    assert_judged(work)


def score_all(running, texts):
    for ticket, text in enumerate(texts):
        running.submit(ticket, PLAIN, [text], [[]])
    results = []
    while len(results) < len(texts):
        results += (new := running.collect(60))
        assert new
    return [result.scores[0] for result in sorted(results)]


UNRULY = """
import asyncio, ctypes, os, sys

async def score(completions):
    await asyncio.sleep(0.05)
    match completions[0]:
        case "raises": 1 / 0
        case "exits": sys.exit(1)
        case "crashes": os._exit(1)
        case "hangs": await asyncio.sleep(600)
        case "blocks": ctypes.PyDLL(None).sleep(600)
    await asyncio.sleep(0.05)
    return [1]
"""


@pytest.mark.parametrize("deed", ["raises", "exits", "crashes", "hangs", "blocks"])
def test_an_async_call_that_fails_costs_only_its_own_group(scorer, deed):  # noqa: F811
    with scorer("rewards.py:score", UNRULY, timeout_s=1.5) as running:
        assert score_all(running, ["a", deed, "b"]) == [1, None, 1]
        assert judge(running, ["c"])[1:3] == ([1], None)  # At the first attempt.


def test_calls_that_queue_for_a_semaphore_are_not_late(scorer):  # noqa: F811
    source = """
import asyncio
gate = asyncio.Lock()
async def score(completions):
    async with gate:
        await asyncio.sleep(0.2)
    return [1]
"""
    with scorer("rewards.py:score", source, timeout_s=2) as running:
        running.failures.add = lambda failure, _: pytest.fail(failure)
        assert score_all(running, ["a"] * 15) == [1] * 15


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hang_in_this_process_costs_its_group_and_does_not_hold_up_the_end(scorer, is_async):  # noqa: F811
    released = threading.Event()

    def plain(completions):
        return [completions == ["a"] or released.wait(600)]

    async def awaiting(completions):
        return await asyncio.to_thread(plain, completions)

    try:
        with scorer(awaiting if is_async else plain, timeout_s=0.5) as running:
            assert score_all(running, ["hang", "a"]) == [None, 1]
        began = time.monotonic()
        with scorer(awaiting if is_async else plain, timeout_s=600) as running:
            running.submit(0, PLAIN, ["hang"], [[]])
            assert running.collect(0.1) == []
        assert time.monotonic() - began < 300
    finally:
        released.set()


@pytest.mark.parametrize("agent", [{}, {"tools": [double]}], ids=["one turn", "episodes"])
def test_trainer_state_log_metric_and_log_extra(new_workspace, models, agent):
    def reward(completion_ids, output, trainer_state, **kwargs):
        state = trainer_state
        kwargs["log_metric"]("step", state.global_step + state.max_steps / 100)
        kwargs["log_metric"]("epoch", state.epoch)
        kwargs["log_metric"]("accuracy", int(output[0]))
        kwargs["log_extra"]("first", [{"id": ids[0]} for ids in completion_ids])
        return [ids[0] / 1000 for ids in completion_ids]

    work = new_workspace(models("llama", max_position_embeddings=2048))
    overrides = ["data.validation.data_path=rows.jsonl", "grpo.max_val_samples=2"]
    overrides += ["grpo.val_period=1", "policy.max_total_sequence_length=1024"]
    work.train(*overrides, reward=reward, steps=1, **agent)
    metrics = work.train(*overrides, reward=reward, steps=2, **agent).metrics
    assert series(metrics, "train/custom/step") == [0.01, 1.02]
    assert series(metrics, "validation/custom/step") == [1.01, 2.02]
    assert series(metrics, "train/custom/epoch") == [0, 4 / 64]
    assert max(series(metrics, "validation/accuracy")) < 0.3  # It is not the function's.
    groups = work.log("rollouts.jsonl")
    assert metrics[0]["train/custom/accuracy"] == sum(group["row"] for group in groups[:4]) / 4
    for sample in (sample for group in groups for sample in group["samples"]):
        first = sample["token_ids"][sample["turns"][0][0]]
        assert sample["extras"] == {"first": {"id": first}}


def test_log_extra_needs_a_value_for_each_sample(scorer):  # noqa: F811
    with scorer(lambda completions, log_extra: log_extra("x", [1]) or [1, 2]) as running:
        assert "gave log_extra 1 of 'x' for 2 completions" in judge(running, ["a", "b"]).error


def test_trls_own_reward_functions_give_what_they_give_when_called(models):
    from trl import rewards

    functions = {
        "accuracy_reward": rewards.accuracy_reward,
        "think_format_reward": rewards.think_format_reward,
        "penalty": rewards.get_repetition_penalty_reward(ngram_size=1),
    }
    rows = [{"prompt": [{"role": "user", "content": "2+2"}], "solution": "$4$"}]
    given = {"model": models("llama"), "data": rows, "max_new_tokens": 60, "group_size": 2}
    found = samestep.evaluate(
        None, {"env.python.num_workers": 1}, reward=[*functions.values()], **given
    )
    for sample in found["groups"][0]["samples"]:
        [penalty] = functions["penalty"](completion_ids=[sample["token_ids"]])
        assert [*sample["scores"].values()] == [0, 0, penalty] and penalty < 0
        assert sample["extras"]["solution"] == "$4$"


def test_what_an_async_reward_has_written_is_flushed_at_the_end(scorer, tmp_path):  # noqa: F811
    source = """
async def score(completions, files=[]):
    files.append(open(__file__ + ".log", "w"))
    return [files[-1].write("kept")]
"""
    with scorer("rewards.py:score", source) as running:
        assert judge(running, ["a"]).scores == [4]
    assert (tmp_path / "rewards.py.log").read_text() == "kept"


def test_a_function_that_runs_here_resumes_unless_its_own_settings_change(work):
    lock, gate = threading.Lock(), asyncio.Semaphore(1)

    async def scaled(lock, scale, completion_ids):
        async with gate:
            await asyncio.sleep(0.01)
        return [scale * ids[0] for ids in completion_ids]

    work.train(reward=functools.partial(scaled, lock, 1), steps=1)
    work.train(reward=functools.partial(scaled, lock, 1), steps=2)
    with pytest.raises(
        samestep.InputError, match="passed to train, or what it refers to: has changed"
    ):
        work.train(reward=functools.partial(scaled, lock, 2), steps=3)


def test_retries_stay_within_the_limit_on_concurrency(scorer):  # noqa: F811
    source = """
import asyncio
seen, open_calls = set(), []
async def score(completions):
    open_calls.append(1)
    await asyncio.sleep(0.02)
    at_once = len(open_calls)
    open_calls.pop()
    if completions[0] not in seen:
        seen.add(completions[0])
        raise RuntimeError("429")
    return [at_once]
"""
    with scorer("rewards.py:score", source, concurrency=3) as running:
        assert score_all(running, [*"abcdefgh"]) == [1] * 8


def test_a_function_that_changes_its_own_state_resumes_until_the_user_changes_that(work):
    calls, lock = [], threading.Lock()

    def counting(completion_ids):
        with lock:
            calls.append(1)
        return [ids[0] for ids in completion_ids]

    work.train(reward=counting, steps=1)
    work.train(reward=counting, steps=2)
    assert len(calls) == 8
    calls.append(2)
    with pytest.raises(samestep.InputError, match="has changed"):
        work.train(reward=counting, steps=3)
