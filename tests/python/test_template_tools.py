"""The model sees tools, calls and results, whatever its template."""

import json
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
from merging_tokenizers import CHATML, SPECIAL, build, ids_of, rendering, say, write
from test_replies import deepseeks

from samestep import InputError, rewards
from samestep._run.task import Task
from samestep._text import Prefill, Text
from samestep._text.replies.calls import TOOL_FORMATS
from samestep._text.replies.formats.form import ToolCall
from samestep._text.replies.reader import parse_reply

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "One."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Sums.", "parameters": PARAMETERS},
    }
    for name in ("multiply", "subtract")
]
ASKED = [say("user", "QUESTION")]
RESULTS = [say("tool", "FIRST", name="multiply"), say("tool", "SECOND", name="subtract")]
UNREADABLE = [say("assistant", "<tool_call>?"), say("tool", "THIRD", name="")]


def calling(*names):
    calls = [{"type": "function", "function": {"name": n, "arguments": {"a": 6}}} for n in names]
    return say("assistant", "", tool_calls=calls)


def around(body, ending="<|im_start|>"):
    return (
        "{{ tools | tojson }}{% set ns = namespace(name=none) %}{% for m in messages %}"
        + body
        + "{% endfor %}{% if add_generation_prompt %}"
        + ending
        + "{% endif %}"
    )


CALL = "{{ c.function.name }}({{ c.function.arguments | tojson }})"
SAID = "<|im_start|>{{ m.content }}<|im_end|>"
# Each has the traits of a published template.
TEMPLATES = {
    "results_inside_the_turn": around(
        "{% if m.tool_calls %}<|im_start|>{% for c in m.tool_calls %}<call>" + CALL + "</call>"
        "{% endfor %}<|call|>{% for r in messages[loop.index:] if r.role == 'tool' %}"
        "{{ r.name }}={{ r.content }};{% endfor %}{{ m.content }}"
        "{% elif m.role != 'tool' %}" + SAID + "{% endif %}",
        ending="",
    ),
    "named_after_the_first_call": around(
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{% set ns.name = c.function.name %}"
        "<|im_start|>" + CALL + "<|call|>{% elif m.role == 'tool' %}"
        "{{ ns.name or raise_exception('no call') }}" + SAID + "{% else %}"
        "{% set ns.name = none %}" + SAID + "{% endif %}"
    ),
    "one_call_with_an_id": around(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('id') }}"
        "{% endif %}{% for c in m.tool_calls %}" + CALL + "{% endfor %}" + SAID
    ),
    "arguments_as_text": around(
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}" + SAID
    ),
    "no_results": around("{% if m.role != 'tool' %}" + SAID + "{% endif %}"),
    "no_tools": CHATML,
    "no_system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    + CHATML,
    "none": None,
}


@pytest.fixture(scope="module")
def tokenizer():
    return build("bytes", [*SPECIAL, "<|call|>"], ["<tool_call>", "</tool_call>"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return write(tmp_path_factory.mktemp("tools"), tokenizer)


def check_that_all_is_seen(text):
    def shows(ids, *words):
        seen = text.decode(ids, keep_special=True)
        assert all(word in seen for word in words), seen

    history = [*ASKED, calling("multiply", "subtract"), *RESULTS, *UNREADABLE]
    shows(text.encode_chat(ASKED, TOOLS), "QUESTION", "multiply", "subtract")
    shows(text.encode_reply_to(ASKED, [0], RESULTS[:1], TOOLS), "FIRST")
    shows(text.encode_reply_to(ASKED, [0], RESULTS, TOOLS), "FIRST", "SECOND")
    shows(text.encode_reply_to(history, [0], [say("tool", "LAST")], TOOLS), "LAST")
    shows(text.encode_chat(history, TOOLS), "QUESTION", "FIRST", "SECOND", "THIRD")
    shows(text.encode_chat(history[:4]), "multiply", "subtract", "FIRST", "SECOND")


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_calls_and_results_are_seen(folder, name):
    check_that_all_is_seen(Text(folder, TEMPLATES[name]))


@pytest.mark.parametrize("name", ["results_inside_the_turn", "named_after_the_first_call"])
def test_a_result_follows_its_call_as_in_the_whole_rendering(folder, tokenizer, name):
    messages = [*ASKED, calling("multiply"), RESULTS[0]]
    whole = rendering(folder, messages, tools=TOOLS, chat_template=TEMPLATES[name])
    text, ids = Text(folder, TEMPLATES[name]), ids_of(tokenizer, whole)
    assert text.encode_chat(messages, TOOLS) == ids
    end = ids.index(tokenizer.token_to_id("<|call|>"))
    for sampled in (ids[:end], ids[: end + 1]):
        assert sampled + text.encode_reply_to(ASKED, sampled, RESULTS[:1], TOOLS) == ids


def test_an_ending_of_two_tokens_is_not_written_twice(folder, tokenizer):
    text = Text(folder, CHATML.replace("<|im_end|>", "<|call|><|im_end|>"))
    following = text.encode_reply_to(ASKED, ids_of(tokenizer, "yes<|call|><|im_end|>"), ASKED)
    assert text.decode(following, keep_special=True).startswith("\n<|im_start|>user")


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_a_template_without_tools_gets_calls_as_the_model_writes_them(folder, form):
    text = Text(folder)
    ids = text.encode_chat([*ASKED, calling("multiply"), RESULTS[0]], TOOLS, tool_format=form)
    _, system, _, turn, answer, _ = text.decode(ids, keep_special=True).split("<|im_start|>")
    assert json.dumps(TOOLS[1]["function"]) in system
    turn = turn.removesuffix("<|im_end|>\n") if form == "harmony" else turn  # It has no closer.
    assert parse_reply(turn, form, TOOLS).calls == [ToolCall("multiply", {"a": 6})]
    assert answer == "user\n<tool_response>\nFIRST\n</tool_response><|im_end|>\n"


def trls_templates():
    paths = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
    assert paths
    return paths


@pytest.mark.parametrize("path", trls_templates(), ids=lambda path: path.stem)
def test_trls_templates(folder, path):
    check_that_all_is_seen(Text(folder, str(path)))


def under(folder, name):
    return Text(folder, str(next(path for path in trls_templates() if path.stem == name)))


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "nemotron_3_nano"]
)
def test_a_call_as_the_template_writes_it_is_read_by_default(folder, name):
    text = under(folder, name)
    turn = shown(text, [*ASKED, calling("multiply"), RESULTS[0]], TOOLS).split("QUESTION")[1]
    reply = turn.partition("assistant\n")[2].partition("<|im_end|>")[0]
    assert parse_reply(reply, text.tool_format, TOOLS).calls == [ToolCall("multiply", {"a": 6})]


@pytest.mark.parametrize(
    "name",
    [
        "mistral_7b_v0_3",
        "mistral_nemo",
        "mistral_medium_3_5",
        "olmo3_instruct",
        "gemma4",
        "gemma4_v5",
        "glm4moe",
        "glm4_7",
        "deepseekv3_training",
        "deepseekv3_v5_training",
    ],
)
def test_a_call_in_special_tokens_is_read_by_default(tmp_path, name):
    marks = ["[TOOL_CALLS]", "[ARGS]", "<function_calls>", "</function_calls>"]
    marks += ["<|tool_call>", "<tool_call|>", '<|"|>', "<arg_key>", "</arg_key>"]
    marks += [deepseeks(f"<{tag}>") for tag in ("calls begin", "calls end", "call begin", "sep")]
    text = under(write(tmp_path, build("bytes", [*SPECIAL, *marks], [])), name)
    ids = text.encode_chat([*ASKED, calling("multiply", "subtract"), *RESULTS], TOOLS)
    reply = parse_reply(text.decode(ids).split("QUESTION")[1], text.tool_format, TOOLS)
    assert reply.calls == [ToolCall("multiply", {"a": 6}), ToolCall("subtract", {"a": 6})]


def shown(text, messages, tools=None):
    return text.decode(text.encode_chat(messages, tools), keep_special=True)


@pytest.mark.parametrize("path", trls_templates(), ids=lambda path: path.stem)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_are_seen_or_refused_wherever_they_are(folder, path, role):
    text, rule, more = Text(folder, str(path)), say(role, "RULE"), say(role, "MORE")
    talk = [*ASKED, say("assistant", "SAID")]
    for messages in ([rule, *ASKED], [rule, more, *ASKED], [rule, *talk, more, say("user", "GO")]):
        try:
            seen = shown(text, messages)
        except InputError as error:
            assert "the chat template failed" in str(error)
        else:
            assert all(message["content"] in seen for message in messages), seen


def test_a_role_is_renamed_only_if_the_template_skips_it(folder):
    text, messages = under(folder, "qwen3"), [say("developer", "RULE"), *ASKED]
    assert shown(text, messages) == shown(text, [say("system", "RULE"), *ASKED])
    assert "system\nRULE" in text.decode(text.encode_reply_to(ASKED, [0], messages))
    assert "developer\nRULE" in shown(Text(folder), messages)
    with pytest.raises(InputError, match="the role 'critic'"):
        text.encode_chat([*ASKED, say("critic", "No.")])


def test_a_system_message_that_would_be_skipped_joins_the_question(folder):
    text = Text(folder, CHATML.replace("in messages", "in messages if m.role != 'system'"))
    joined = [say("user", "RULE\n\nQUESTION")]
    assert shown(text, [say("system", "RULE"), *ASKED]) == shown(text, joined)


@pytest.mark.parametrize("role", ["function", "observation", "ipython"])
def test_other_spellings_of_calls_and_results(folder, role):
    text, function = under(folder, "qwen3"), {"name": "multiply", "arguments": '{"a": 6}'}
    expected = shown(text, [*ASKED, calling("multiply"), say("tool", "FIRST")])
    older = say("assistant", None, function_call=function)
    for call in (older, say("function_call", json.dumps(function))):
        assert shown(text, [*ASKED, call, say(role, "FIRST")]) == expected


def test_a_call_in_json_cannot_spell_a_control_token(folder, tokenizer):
    call = say("function_call", '{"name": "f", "arguments": {"a": "\\u003cpad>"}}')
    ids = under(folder, "qwen3").encode_chat([*ASKED, call, *ASKED])
    assert tokenizer.token_to_id("<pad>") not in ids


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "llama3_2", "gptoss", "deepseekv3"])
def test_arguments_in_json_text_are_encoded_once(folder, name):
    call = {"type": "function", "function": {"name": "multiply", "arguments": '{"a":6}'}}
    messages = [*ASKED, say("assistant", "", tool_calls=[call]), RESULTS[0]]
    assert '{"a":6}' in shown(under(folder, name), messages, TOOLS).replace(" ", "")


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "glm4_7", "deepseekv3_v5", "qwen2_5"])
def test_a_prefill_that_opens_a_thought_has_no_empty_one_before_it(folder, name):
    text, messages = under(folder, name), [*ASKED, say("assistant", Prefill("<think>\nOkay,"))]
    seen = shown(text, messages)
    assert seen.endswith("<think>\nOkay,")
    assert seen.count("think>") == 1


@pytest.mark.parametrize(
    ("name", "prefill", "tag", "reward"),
    [
        ("deepseek_r1_distill", None, "<think>", 0),
        ("qwen3_thinking_2507", None, "<think>", 0),
        ("qwen3", "<think>\n" + "Okay, " * 40, "<think>", 0),
        ("qwen2_5", "<reasoning>So", "<reasoning>", 0),
        ("qwen3", "<think>\nHm.\n</think>\n\nSo", "", 1),
        ("qwen3", "So", "", 1),
        ("qwen2_5", None, "", 1),
    ],
)
def test_a_thought_that_is_cut_off_is_not_scored_as_an_answer(folder, name, prefill, tag, reward):
    text, messages = under(folder, name), [say("user", "Reason after <think>")]
    messages += [say("assistant", Prefill(prefill))] if prefill else []
    replies = ["Perhaps \\boxed{5}. Hmm, let me", "Hm.</think></reasoning>\\boxed{5}"]
    samples = [Mock(token_ids=ids) for ids in text.encode_prompts(replies)]
    prompts, environments = Mock(messages=lambda row: messages), Mock()
    Task(prompts, environments, text).submit(
        0, Mock(prompt=text.encode_chat(messages), samples=samples)
    )
    completions = environments.scorer.submit.call_args.args[2]
    assert completions == [tag + replies[0], replies[1]]
    assert rewards.math(completions, ["5", "5"]) == [reward, 1]
