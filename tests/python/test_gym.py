"""Starting, asking and stopping a Gym, with no model: the stand-in's agents return set results."""

import itertools
import json
import math
import os
import signal
from pathlib import Path

import pytest
from gym_stand_in import install, read_record
from processes import has_ended, wait_until
from tiny_tokenizer import write_tokenizer

from samestep._core.paths import find_path
from samestep._data import Example
from samestep._environments.episodes import AgentTurn, Episode
from samestep._environments.gym.gym import Gym
from samestep._environments.gym.penalties import Penalties
from samestep._environments.gym.results import read_result
from samestep._errors import InputError
from samestep._text import Text

POLICY = "http://127.0.0.1:1"  # Never asked.
TICKETS = itertools.count()
OPEN, CLOSE = 258, 259  # Two special tokens, to stand for a model's thinking tags.


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return Text(folder)


@pytest.fixture(scope="module")
def new_gym(tmp_path_factory, text):
    def make(*agents, policy=POLICY, config=None, is_sampling=None, **settings):
        folder = tmp_path_factory.mktemp("gym")
        config = {"agents": agents, "record": str(folder / "record"), **(config or {})}
        defaults = {"url": None, "venv": str(install(folder / "venv")), "timeout_s": 60}
        defaults |= {"mask_flagged": True, "reward_penalties": {}, "most_open": 256}
        settings = defaults | settings
        settings["config"] = config
        options = {"is_sampling": is_sampling} if is_sampling else {}
        gym = Gym(settings, policy, "tiny", "secret", text, locate=find_path, log=print, **options)
        gym.record = lambda key: [each for each in read_record(config) if key in each]
        return gym

    return make


@pytest.fixture(scope="module")
def gym(new_gym):
    with new_gym("ann", "bob") as running:
        yield running


def turn(kind="message", words="fine", prompt=(1, 2), ids=(3, 4)):
    parts = {"message": "content", "reasoning": "summary"}
    item = {"type": kind, **({parts[kind]: [{"text": words}]} if kind in parts else {})}
    if not ids:
        return item
    tokens = {"prompt_token_ids": [*prompt], "generation_token_ids": [*ids]}
    return {**item, **tokens, "generation_log_probs": [-0.5] * len(ids)}


def result(*items, **fields):
    return {"response": {"output": list(items or [turn()])}, "reward": 1, **fields}


def example(agent="ann", params=None, **columns):
    row = {"responses_create_params": {"input": "hi", **(params or {})}, "result": result()}
    row |= {"agent_ref": {"type": "responses_api_agents", "name": agent}} if agent else {}
    return Example([], None, row | columns, "nemo_gym")


def begin(gym, row):
    ticket = next(TICKETS)
    gym.begin(Episode(ticket, ticket, row, [], 0, 0.7, 0.9, 16))
    return ticket


def play(gym, *rows):
    tickets, finished = [begin(gym, row) for row in rows], {}
    wait_until(
        lambda: finished.update((t.ticket, t) for t in gym.poll(0.1)) or len(finished) >= len(rows)
    )
    assert sorted(finished) == tickets
    return [finished[ticket] for ticket in tickets]


def test_a_result_becomes_a_trajectory_of_the_items_that_carry_ids(gym):
    items = (
        turn("reasoning", ids=()),
        turn("function_call"),
        turn("function_call_output", ids=()),
        turn(prompt=(1, 2, 3, 4, 5), ids=(6,)),
    )
    cut = result(*items, reward=0.25)
    cut["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
    played, whole = play(gym, example(result=cut), example())
    assert played.turns == [
        AgentTurn([1, 2], [3, 4], [-0.5, -0.5]),
        AgentTurn([1, 2, 3, 4, 5], [6], [-0.5]),
    ]
    assert (played.reward, played.truncated, played.masked, played.error) == (0.25, True, False, "")
    assert not whole.truncated


@pytest.mark.parametrize(("asked", "sent"), [(None, 16), (5, 5), (99, 16)])
def test_a_row_is_sent_whole_with_the_episodes_sampling_and_no_earlier_cookie(gym, asked, sent):
    row = example(params={"max_output_tokens": asked, "temperature": 2}, truth=[1, None])
    before = json.dumps(row.columns)
    play(gym, row)
    request = gym.record("row")[-1]
    params = {"input": "hi", "temperature": 0.7, "top_p": 0.9, "max_output_tokens": sent}
    assert request["row"] == row.columns | {"responses_create_params": params}
    assert request["cookie"] is None
    assert json.dumps(row.columns) == before


@pytest.mark.parametrize(
    "row",
    [example("bob"), example(None, task_source="bob_tools"), example(None, task_source="bob")],
)
def test_a_row_goes_to_its_agent(gym, row):
    play(gym, row)
    assert gym.record("row")[-1]["agent"] == "bob"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (example(None), "no agent_ref, and there is more than one agent.*ann, bob"),
        (example("eve"), "'eve'.*names no agent.*ann, bob"),
        (example(None, agent_ref="ann"), "names no agent"),
        (example(None, task_source="other"), "'other', which belongs to 0 agents"),
        (example(params={"max_output_tokens": "9"}), "max_output_tokens is '9'"),
    ],
)
def test_a_row_that_cannot_be_sent_is_refused_or_if_met_later_unscored(gym, row, message):
    with pytest.raises(InputError, match=message) as refusal:
        gym.check(row)
    assert str(refusal.value) in play(gym, row)[0].error


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"fault": "errors"}, "agent ann failed: HTTP 500: the tool broke"),
        ({"fault": "garbles"}, "not JSON: '<html>'"),
        ({"result": []}, "no list response.output"),
        ({"result": result("word")}, "no list response.output"),
        ({"result": result(reward=None)}, "reward is None"),
        ({"result": result(reward=math.nan)}, "reward is nan"),
        ({"result": result(reward=10**400)}, "too large"),
        ({"result": result(turn(ids=()))}, "no sampled ids"),
        ({"result": result(turn(prompt=()))}, "prompt_token_ids are not"),
        ({"result": result(turn(ids=(-1,)))}, "generation_token_ids are not"),
        ({"result": result(turn(ids=(2**40,)))}, "generation_token_ids are not"),
        ({"result": result(turn() | {"generation_log_probs": [0]})}, "not one for each"),
        ({"result": result(turn() | {"generation_log_probs": [0, "x"]})}, "not all finite"),
    ],
)
def test_fault_an_agent_that_errs_or_talks_nonsense_costs_only_that_episode(gym, columns, message):
    bad, good = play(gym, example(**columns), example())
    assert message in bad.error
    assert (good.error, good.reward) == ("", 1)


def test_fault_an_agent_that_dies_costs_only_its_own_episodes(new_gym):
    with new_gym("ann", "bob") as gym:
        first = play(gym, example(fault="dies"), example("bob"))
        later = play(gym, example(), example("bob"))
    for ann, bob in (first, later):
        assert "agent ann failed" in ann.error
        assert (bob.error, bob.reward) == ("", 1)


def test_fault_an_agent_that_hangs_is_given_up_on(new_gym):
    with new_gym("ann", timeout_s=0.3) as gym:
        (hung,) = play(gym, example(None, fault="hangs"))  # The only agent needs no agent_ref.
    assert "agent ann did not answer in 0.3 s" in hung.error


def test_a_hung_episode_stalls_no_other_and_is_hung_up_on_when_abandoned(gym):
    sent = len(gym.record("row"))
    begin(gym, example(fault="hangs"))
    assert play(gym, example())[0].reward == 1
    begin(gym, example())  # It may have finished by the time it is abandoned.
    wait_until(lambda: len(gym.record("row")) == sent + 3)
    gym.abandon_all()
    wait_until(lambda: gym.record("hung_up"))
    assert gym.poll(0.1) == []


def test_gym_is_told_of_the_policy_and_kept_private(new_gym, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    asked = {"default_host": "0.0.0.0", "wandb_project": "p", "thinking_tags": ["a", "b"], "own": 1}
    with new_gym("ann", config=asked) as gym:
        (start,) = gym.record("config")
    config = start["config"]
    assert (config["policy_base_url"], config["policy_model_name"]) == ([f"{POLICY}/v1"], "tiny")
    assert config["default_host"] == config["head_server"]["host"] == "127.0.0.1"
    assert (config["wandb_project"], config["own"]) == (None, 1)
    assert "thinking_tags" not in config and "secret" not in json.dumps(config)
    assert start["environment"]["RAY_USAGE_STATS_ENABLED"] == "0"


def test_the_servers_end_as_soon_as_their_launcher_has(new_gym):
    with new_gym("ann") as gym:
        launcher, server = [each["pid"] for each in gym.record("pid")]
        os.kill(launcher, signal.SIGKILL)
        wait_until(lambda: has_ended(server))


def test_leaving_ends_every_process_even_those_that_ignore_sigterm(new_gym):
    with new_gym("ann", "bob", config={"ignores_sigterm": True}) as gym:
        begin(gym, example(fault="hangs"))
        pids = [each["pid"] for each in gym.record("pid")]
        assert [has_ended(pid) for pid in pids] == [False] * 3
    wait_until(lambda: all(map(has_ended, pids)))


@pytest.mark.parametrize(
    ("agents", "config", "message"),
    [
        (["ann"], {"last_words": "no such file"}, "stopped while starting.*\nno such file"),
        (["ann"], {"warm_up_s": 99, "server_spinup_timeout_seconds": 1}, "not ready after 1 s"),
        (["ann"], {"for_training": False}, "vllm_model_for_training.yaml"),
        ([], {}, "has no agent"),
    ],
)
def test_a_gym_that_is_no_use_is_refused_and_ended(new_gym, agents, config, message):
    gym = new_gym(*agents, config=config)
    Path(gym.settings["config"]["record"]).touch()
    with pytest.raises(InputError, match=message), gym:
        pass
    wait_until(lambda: all(has_ended(each["pid"]) for each in gym.record("pid")))


def test_a_missing_environment_names_the_remedy(new_gym, tmp_path):
    with pytest.raises(InputError, match="make gym"), new_gym(venv=str(tmp_path)):
        pass


def test_attaching_uses_a_running_gym_and_leaves_it_running(new_gym, gym):
    url = "http://{host}:{port}/".format(**gym.record("config")[0]["config"]["head_server"])
    with new_gym(url=url, venv=None) as attached:
        assert play(attached, example("bob"))[0].reward == 1
    assert play(gym, example("bob"))[0].reward == 1
    elsewhere = new_gym(url=url, policy="http://127.0.0.1:2")
    with pytest.raises(InputError, match="policy_base_url"), elsewhere:
        pass
    with pytest.raises(InputError, match="not as NeMo Gym's head"), new_gym(url=f"{url}other"):
        pass


def test_attaching_to_a_gym_that_has_gone_is_refused(new_gym):
    with new_gym("ann") as gone:
        url = "http://{host}:{port}".format(**gone.record("config")[0]["config"]["head_server"])
    late = new_gym(url=url, config={"server_spinup_timeout_seconds": 0.1})
    with pytest.raises(InputError, match=r"head server does not answer.*env\.nemo_gym\.url"), late:
        pass


@pytest.mark.parametrize(
    "flag", [{"mask_sample": True}, {"instance_config": {"mask_sample": True}}]
)
@pytest.mark.parametrize("honoured", [True, False])
def test_mask_sample(text, flag, honoured):
    assert read_result(0, result(**flag), Penalties({}, {}, text), honoured).masked == honoured


@pytest.mark.parametrize(
    ("item", "config", "flags"),
    [
        (turn(), {}, (False, False)),
        (turn("function_call"), {}, (False, False)),
        (turn(words="a </function_call>"), {}, (True, False)),
        (turn(words="a </think>"), {}, (False, True)),
        (turn("reasoning", "<think><tool_call></think>"), {}, (True, False)),
        (turn("reasoning", "</think></think>"), {}, (False, True)),
        (turn(words="<tool_call>"), {"invalid_tool_call_patterns": ["[C]"]}, (False, False)),
        (turn(words="[C]"), {"invalid_tool_call_patterns": ["[C]"]}, (True, False)),
        (turn(words="<think>"), {"thinking_tags": ["[T]", "[/T]"]}, (False, False)),
        (turn(words="[/T]"), {"thinking_tags": ["[T]", "[/T]"]}, (False, True)),
    ],
)
def test_flags(text, item, config, flags):
    played = read_result(0, result(item), Penalties(config, {}, text), True)
    assert (played.turns[0].invalid_tool_call, played.turns[0].malformed_thinking) == flags
    assert played.reward == 1


@pytest.mark.parametrize(
    ("penalty", "items", "reward"),
    [
        ("duplicated_reasoning", [turn("reasoning", "so ", ids=()), turn(words=" so")], 0),
        ("duplicated_reasoning", [turn("reasoning", "so", ids=()), turn(words="so.")], 1),
        ("duplicated_reasoning", [turn("reasoning", " ", ids=()), turn(words="")], 1),
        ("empty_final_answer", [turn(), turn(words=" \n")], 0),
        ("empty_final_answer", [turn("reasoning")], 0),
        ("empty_final_answer", [turn("function_call"), turn("function_call_output", ids=())], 0),
        ("empty_final_answer", [turn("function_call")], 1),
        ("empty_final_answer", [turn(), turn("reasoning")], 1),
        ("unwanted_tokens", [turn(ids=(3, 9))], 0),
        ("unwanted_tokens", [turn(prompt=(9,))], 1),
        ("malformed_think_tag", [turn()], 1),
        ("malformed_think_tag", [turn(words="</think>")], 0),
        ("malformed_think_tag", [turn(ids=b"<think>")], 0),
        ("malformed_think_tag", [turn(ids=b"a</think>b")], 1),
        ("malformed_think_tag", [turn(ids=b"</think></think>")], 0),
        ("malformed_think_tag", [turn(prompt=[OPEN], ids=[3, CLOSE])], 1),
        ("malformed_think_tag", [turn(prompt=[OPEN])], 0),
        ("malformed_think_tag", [turn(prompt=[OPEN, CLOSE])], 1),
        ("malformed_think_tag", [turn(prompt=[CLOSE])], 0),
        ("malformed_think_tag", [turn(ids=[CLOSE])], 0),
        ("malformed_think_tag", [turn(ids=[OPEN])], 0),
        ("malformed_think_tag", [turn(prompt=[OPEN, OPEN], ids=[CLOSE, CLOSE])], 0),
    ],
)
def test_a_penalty_zeroes_the_reward_only_when_it_is_on(text, penalty, items, reward):
    ids = {"unwanted": [9], "think_open": OPEN, "think_close": CLOSE}
    for is_on, expected in ((True, reward), (False, 1)):
        penalties = Penalties({}, {f"penalize_{penalty}": is_on, "token_ids": ids}, text)
        assert read_result(0, result(*items), penalties, True).reward == expected


def test_thinking_ids_are_found_only_for_tags_of_one_token(text):
    unclosed, switch = result(turn(prompt=[OPEN])), {"penalize_malformed_think_tag": True}
    single = Penalties({"thinking_tags": ["<|system|>", "<|user|>"]}, switch, text)
    assert read_result(0, unclosed, single, True).reward == 0
    assert read_result(0, unclosed, Penalties({}, switch, text), True).reward == 1


@pytest.mark.parametrize(
    ("config", "ids", "message"),
    [
        ({"thinking_tags": ["<t>"]}, {}, "an opening and a closing tag"),
        ({"invalid_tool_call_patterns": "<c>"}, {}, "patterns must be a list"),
        ({}, {"think_open": 1}, "think_open and think_close"),
    ],
)
def test_bad_penalty_settings(text, config, ids, message):
    with pytest.raises(InputError, match=message):
        Penalties(config, {"penalize_malformed_think_tag": True, "token_ids": ids}, text)


def test_as_many_episodes_are_open_as_the_recipe_allows(new_gym):
    with new_gym("ann", most_open=300) as gym:
        for _ in range(301):
            begin(gym, example(fault="hangs"))
        wait_until(lambda: len(gym.record("row")) >= 300)
        assert len(gym.record("row")) == 300


def test_by_default_the_time_that_the_policy_samples_is_not_held_against_an_episode(
    new_gym, monkeypatch
):
    monkeypatch.setattr("samestep._environments.gym.gym._PATIENCE_S", 0.03)
    monkeypatch.setattr("samestep._environments.gym.gym._TICK_S", 0.01)
    sampling = iter([True] * 30)
    with new_gym("ann", timeout_s=None, is_sampling=lambda: next(sampling, False)) as gym:
        (hung,) = play(gym, example(fault="hangs"))
    assert "did not answer" in hung.error
    assert list(sampling) == []


def test_attaching_refuses_a_servers_setting_that_the_running_gym_lacks(new_gym, gym):
    url = "http://{host}:{port}".format(**gym.record("config")[0]["config"]["head_server"])

    def attach(**agent):
        return new_gym(url=url, config={"ann": {"responses_api_agents": {"simple_agent": agent}}})

    with attach(entrypoint="app.py") as attached:
        assert play(attached, example())[0].reward == 1
    with pytest.raises(InputError, match=r"simple_agent\.max_steps is not"), attach(max_steps=2):
        pass
