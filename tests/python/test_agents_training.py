"""Whole runs with several turns, on tiny models."""

import itertools
import json

import pytest
import torch
import yaml
from plain_grpo import spread_of
from test_gradients import as_parameters
from tiny_models import load_oracle, write_model
from tiny_tokenizer import ASSISTANT, BOS, CHAT_TEMPLATE, EOS, SPECIAL_TOKENS, USER
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from workspace import series

import samestep

GAMES = '''
import ctypes, os, random, time

class Echo:
    """Never done. Its answers differ in length, and depend on the turn."""

    def __init__(self, repeat=1):
        self.repeat = repeat

    def reset(self): ...

    def step(self, action):
        return "d" * (1 + len(action) % 3) * self.repeat, len(action.encode()) % 5 / 4, False

class Unreliable(Echo):
    def reset(self, output):
        self.turns, self.row = 0, int(output)
        if self.row == 0:
            raise OSError("no start")

    def step(self, action):
        self.turns += 1
        deeds = {
            1: lambda: 1 / 0,
            2: lambda: time.sleep(600),
            3: lambda: os._exit(1),
            4: lambda: ctypes.string_at(0),
            5: lambda: "nonsense",
            6: lambda: ("", float("inf"), False),
        }
        return deeds[self.row]() if self.turns == 2 and self.row in deeds else super().step(action)

def peek():
    """Tells the secret letter, several times, so that a tiny model soon attends to it."""
    return random.choice("abcd") * 8

def repeats_the_secret(completions):
    return [
        float(len(m) == 3 and m[1]["role"] == "tool" and m[2]["content"] * 8 == m[1]["content"])
        for m in completions
    ]
'''
# Few enough that a model with random weights writes each often. "ab" is a merge of two others.
PEEK = '<tool_call>{"name": "peek", "arguments": {}}</tool_call>'
WORDS = ["a", "b", "c", "d", "ab", "?", "<think>", "</think>", PEEK, *SPECIAL_TOKENS]
ID = {word: index for index, word in enumerate(WORDS)}
# Like Qwen3's, it shows no thinking from before the user's last message.
FORGETFUL_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)
# It writes the least that shows a tool and a call: their names.
TOOL_TEMPLATE = "{% for t in tools or [] %}<|system|>{{ t.function.name }}{% endfor %}" + (
    CHAT_TEMPLATE.replace("m.role", "'user' if m.role == 'tool' else m.role").replace(
        "m.content", "m.tool_calls[0].function.name if m.tool_calls else m.content"
    )
)


@pytest.fixture(scope="module")
def few_words(tmp_path_factory):
    ends = {"eos_token_id": ID["<|endoftext|>"], "bos_token_id": ID["<|bos|>"]}
    folder = write_model(tmp_path_factory.mktemp("few"), vocab_size=len(WORDS), **ends)
    tokenizer = Tokenizer(BPE(ID, merges=[("a", "b")], unk_token="?", fuse_unk=True))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens(["<think>", "</think>", PEEK])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def agent(new_workspace):
    """Makes a workspace for five turns at top-p 0.9, whose env.agent is `settings`."""

    def agent(model=None, template="default", **settings):
        work = new_workspace(model)
        (work.folder / "games.py").write_text(GAMES)
        recipe = yaml.safe_load(work.recipe.read_text())
        recipe["policy"] |= {"max_total_sequence_length": 128}
        recipe["policy"]["tokenizer"] = {"chat_template": template}
        recipe["policy"]["generation"] |= {"top_p": 0.9, "max_new_tokens": 6}
        recipe["grpo"] |= {"max_rollout_turns": 5, "max_num_steps": 2}
        recipe["data"] |= {"default": {"env_name": "agent"}, "shuffle": False}
        echo = {} if "tools" in settings else {"environment": "games.py:Echo"}
        recipe["env"] = {"agent": echo | settings}
        work.recipe.write_text(yaml.safe_dump(recipe))
        return work

    return agent


def episodes(work):
    return [(group, sample) for group in work.log("rollouts.jsonl") for sample in group["samples"]]


def turns_of(sample):
    return [sample["token_ids"][begin:end] for begin, end in sample["turns"]]


def between_turns(sample):
    pairs = itertools.pairwise(sample["turns"])
    return [sample["token_ids"][end:begin] for (_, end), (begin, _) in pairs]


def assert_plain_gradient(work, top_p=0.9):
    """One step's gradient in PyTorch, from the logged ids, with loss on the policy's alone."""
    model, terms = load_oracle(work.model), []
    for group in work.log("rollouts.jsonl"):
        rewards = torch.tensor([sample["reward"] for sample in group["samples"]]).double()
        for i, sample in enumerate(group["samples"]):
            others = torch.cat([rewards[:i], rewards[i + 1 :]])
            spread = spread_of(rewards, others)
            ids = torch.tensor(group["prompt_ids"] + sample["token_ids"])
            own = len(group["prompt_ids"]) + torch.cat([torch.arange(*t) for t in sample["turns"]])
            logits = model(ids[None]).logits[0, own - 1]
            ascending, order = logits.detach().sort()
            dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
            logits = logits.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)
            logprobs = logits.log_softmax(-1).gather(1, ids[own, None])
            terms.append(-(rewards[i] - others.mean()) / spread * logprobs)
    torch.cat(terms).mean().backward()
    moments = as_parameters(work, "exp_avg")
    assert any(moment.any() for moment in moments.values())
    for name, parameter in model.named_parameters():
        wanted = 0.1 * parameter.grad  # Adam's first moment after one step.
        assert (moments[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-8, name


ONE_EXACT_STEP = ["grpo.max_num_steps=1", "policy.precision=float32", "policy.max_grad_norm=null"]


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "nemotron_nano_moe",
        "qwen3_5",
        "mistral",
        "gemma4",
        "gpt_oss_moe_stacked",
        "deepseek_moe",
    ],
)
def test_five_turns_have_no_gap_on_one_rank_or_two(agent, models, pool, family):
    small = ["policy.generation.max_batch_tokens=7", "policy.sequence_packing.train_mb_tokens=128"]
    alone, shared = agent(models(family)), agent(models(family))
    for metrics in (alone.train(*small).metrics, pool.train(shared, 2, *small)[0]):
        assert series(metrics, "train/max_logprob_gap") == [0, 0], metrics
        assert series(metrics, "train/avg_turns_per_sample") == [5, 5]
        assert min(series(metrics, "train/grad_norm")) > 0
    one, two = ([s["token_ids"] for _, s in episodes(work)[:16]] for work in (alone, shared))
    assert one == two


@pytest.mark.parametrize("family", ["llama", "nemotron_dense"])
def test_only_the_policys_tokens_are_trained(agent, models, family):
    work = agent(models(family))
    [metrics] = work.train(*ONE_EXACT_STEP, "policy.generation.stop_token_ids=[1,2,3,4,5]").metrics
    assert_plain_gradient(work)
    own = 0
    for group, sample in episodes(work):
        assert group["prompt_ids"][:2] == [BOS, USER]
        turns = turns_of(sample)
        texts = [bytes(t for t in turn if t < 256).decode(errors="replace") for turn in turns]
        assert sample["reward"] == sum(len(text.encode()) % 5 / 4 for text in texts)
        assert between_turns(sample) == [
            [*[EOS] * (turn[-1] != EOS), USER, *b"d" * (1 + len(text) % 3), EOS, ASSISTANT]
            for turn, text in zip(turns[:4], texts[:4], strict=True)
        ]
        assert sample["turns"][-1][1] == len(sample["token_ids"])
        own += sum(map(len, turns))
    assert metrics["train/global_valid_toks"] == own


def with_distinct_rows(work):
    rows = ("".join(letters) for letters in itertools.product("cd", repeat=6))
    (work.folder / "rows.jsonl").write_text("".join(json.dumps({"input": r}) + "\n" for r in rows))
    return work


def test_fault_multi_turn_thinking_that_the_template_drops_stays_in_context(agent, few_words):
    work = with_distinct_rows(agent(few_words, FORGETFUL_TEMPLATE))
    assert series(work.train(*ONE_EXACT_STEP).metrics, "train/max_logprob_gap") == [0]
    assert_plain_gradient(work)
    samples = [sample for _, sample in episodes(work)]
    assert any(ID["</think>"] in turn[1:] for s in samples for turn in turns_of(s)[:-1])
    endings = {tuple(ids[-2:]) for sample in samples for ids in between_turns(sample)}
    assert endings == {(ID["<|assistant|>"], ID["<think>"])}


def test_fault_multi_turn_sampled_ids_that_would_merge_are_kept(agent, few_words):
    work = with_distinct_rows(agent(few_words))
    more = "grpo.num_generations_per_prompt=12"
    assert series(work.train(*ONE_EXACT_STEP, more).metrics, "train/max_logprob_gap") == [0]
    assert Tokenizer.from_file(str(few_words / "tokenizer.json")).encode("ab").ids == [ID["ab"]]
    earlier = [turn for _, sample in episodes(work) for turn in turns_of(sample)[:-1]]
    assert any((ID["a"], ID["b"]) in itertools.pairwise(turn) for turn in earlier)
    assert_plain_gradient(work)


def test_the_log_parts_an_episode_into_the_environments_text_and_the_policys(agent, few_words):
    work = agent(few_words)
    work.train("grpo.max_num_steps=1")

    def spelt(runs):
        return ["".join(WORDS[token] for token in ids) for ids in runs]

    for _, sample in episodes(work):
        assert sample["parts"][1::2] == spelt(turns_of(sample))
        assert sample["parts"][2:-1:2] == spelt(between_turns(sample))
        assert ["".join(sample["parts"])] == spelt([sample["token_ids"]])


def test_fault_length_is_measured_again_after_an_environments_output(agent):
    work = agent(options={"repeat": 30})
    run = work.train("policy.max_total_sequence_length=84")
    assert series(run.metrics, "train/unscored_samples") == [0, 0]
    assert series(run.metrics, "train/max_logprob_gap") == [0, 0]
    lengths = [len(g["prompt_ids"]) + len(s["token_ids"]) for g, s in episodes(work)]
    assert max(lengths) <= 84
    assert {len(sample["turns"]) for _, sample in episodes(work)} == {1, 2}
    for _, sample in episodes(work):  # Output that left no room is not kept.
        assert (sample["finish_reason"], sample["turns"][-1][1]) == (
            "length",
            len(sample["token_ids"]),
        )


@pytest.mark.parametrize(
    ("limit", "turns"),
    [("grpo.max_rollout_turns=2", 2), ("policy.max_total_sequence_length=32", 1)],
)
def test_fault_length_limits_hold_after_a_tools_output_and_the_episode_is_scored(
    agent, few_words, limit, turns
):
    work = agent(few_words, TOOL_TEMPLATE, tools=["long.py:peek"], num_workers=1)
    (work.folder / "long.py").write_text("def peek(): return 'c' * 30")

    def count_results(completions):
        return [sum(m["role"] == "tool" for m in messages) for messages in completions]

    run = work.train(
        limit,
        "grpo.max_num_steps=1",
        "policy.generation.max_new_tokens=3",
        "grpo.num_generations_per_prompt=32",
        "policy.generation.top_p=1",
        "policy.generation.temperature=3",
        reward=count_results,
    )
    assert run.metrics[0]["train/unscored_samples"] == 0
    samples = [sample for _, sample in episodes(work)]
    assert max(len(sample["turns"]) for sample in samples) == turns
    assert any(ID[PEEK] in turns_of(sample)[-1] for sample in samples)
    plain = [s for s in samples if ID["<think>"] not in s["token_ids"]]  # A thought calls nothing.
    assert all(s["reward"] == sum(t.count(ID[PEEK]) for t in turns_of(s)) for s in plain)


def test_fault_length_an_opening_that_does_not_fit_names_the_limit(agent):
    work = agent(tools=["games.py:peek"], reward="games.py:repeats_the_secret", num_workers=1)
    with pytest.raises(samestep.RunError, match=r"first prompt has \d+.*max_total_sequence_length"):
        work.train()


def test_bad_environments_cost_only_their_own_episodes_which_are_counted(agent):
    shape = ["grpo.num_prompts_per_step=10", "grpo.num_generations_per_prompt=2"]
    bad = agent(environment="games.py:Unreliable", timeout_s=3, max_unscored_fraction=0.7)
    run = bad.train(*shape)
    assert series(run.metrics, "train/unscored_samples") == [14, 0]
    assert series(run.metrics, "train/num_valid_samples") == [6, 20]
    assert series(run.metrics, "train/max_logprob_gap") == [0, 0]
    assert min(series(run.metrics, "train/grad_norm")) > 0

    (good := agent()).train(*shape, "grpo.max_num_steps=1")
    for (group, ours), (_, theirs) in zip(episodes(bad)[:20], episodes(good), strict=True):
        if group["row"] < 7:
            assert (ours["reward"], ours["advantage"]) == (None, 0)
        else:
            assert ours == theirs | {"scores": {"Unreliable": theirs["scores"]["Echo"]}}


def test_too_many_bad_episodes_stop_the_run_and_show_the_first(agent):
    work = agent(environment="games.py:Unreliable")
    with pytest.raises(samestep.RunError, match=r"OSError: no start \(.*games.py, line \d+"):
        work.train("grpo.num_prompts_per_step=1")


def test_the_built_in_puzzle_recipe_trains_and_validates(new_workspace, models, request):
    work = new_workspace(models("llama", max_position_embeddings=2048))
    overrides = [
        f"policy.model_name={work.model}",
        f"logger.log_dir={work.folder / 'logs'}",
        "checkpointing.enabled=false",
        "policy.max_total_sequence_length=2048",
        "policy.generation.max_new_tokens=2",
        "grpo.num_prompts_per_step=2",
        "grpo.num_generations_per_prompt=2",
        "grpo.max_num_steps=1",
        "grpo.max_val_samples=2",
    ]
    run = samestep.train(request.config.rootpath / "recipes/sliding_puzzle.yaml", overrides)
    assert series(run.metrics, "train/max_logprob_gap") == [0]
    assert series(run.metrics, "train/avg_turns_per_sample") == [5]
    assert series(run.metrics, "validation/accuracy") == [0, 0]
    assert all("The board is" in group["prompt"] for group in work.log("rollouts.jsonl"))


def test_a_tiny_model_learns_to_call_a_tool_and_use_its_answer(agent, few_words):
    tools = {"tools": ["games.py:peek"], "reward": "games.py:repeats_the_secret", "num_workers": 1}
    work = agent(few_words, TOOL_TEMPLATE, **tools)
    (work.folder / "rows.jsonl").write_text('{"input": "?"}\n' * 64)
    run = work.train(
        "policy.lr=1e-3",
        "grpo.seed=1",  # It is rewarded early. A later start depends on a kernel set's rounding.
        "grpo.max_num_steps=32",
        "grpo.max_rollout_turns=2",
        "grpo.num_prompts_per_step=24",
        "grpo.num_generations_per_prompt=2",
        "policy.generation.max_new_tokens=1",
        "policy.generation.top_p=1",
    )
    rewards = series(run.metrics, "train/reward")
    assert rewards[0] < 0.1
    assert sum(rewards[-5:]) / 5 > 0.7  # Without reading the answer, the best is 0.25.
    assert set(series(run.metrics, "train/max_logprob_gap")) == {0}
