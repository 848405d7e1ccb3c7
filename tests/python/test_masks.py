"""SFT trains on the assistant's tokens alone, whatever the template."""

import re

import pytest
from merging_tokenizers import KINDS, SPECIAL, build, ids_of, rendering, say, start_with_bos, write
from test_template_tools import RESULTS, TOOLS, calling, trls_templates

from samestep import InputError
from samestep._text import Chat, Passage, Text

TALK = [
    say("system", "SYSTEM"),
    say("user", "ASKED once "),
    say("assistant", "REPLY one."),
    say("user", "ASKED twice\n"),
    say("assistant", "REPLY two."),
]
WITH_TOOLS = [
    say("user", "ASKED once"),
    calling("multiply"),
    RESULTS[0],
    say("assistant", "REPLY one."),
    say("user", "ASKED twice"),
    calling("subtract"),
]
# These end a turn with two tags, of which the second is their tokenizer's EOS.
OWN_EOS = {"cohere2": "<|END_OF_TURN_TOKEN|>", "inkling": "<|content_model_end_sampling|>"}
EVERY_TEMPLATE = pytest.mark.parametrize("path", trls_templates(), ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("masks"), build("bytes"))


def turns(text, messages, tools=None, skips_headers=True):
    passage = text.render_turns(Chat(messages, tools), skips_headers)
    return [passage.text[begin:end] for begin, end in passage.spans]


def named(folder, name):
    return Text(folder, str(next(path for path in trls_templates() if path.stem == name)))


def trained(text, marked):
    return text.decode([~id_ for id_ in marked if id_ < 0], keep_special=True)


@EVERY_TEMPLATE
def test_a_turn_lies_between_the_templates_generation_prompt_and_its_next_message(folder, path):
    messages, source = TALK[1:], path.read_text()
    text = Text(folder, str(path))
    passage = text.render_turns(Chat(messages), skips_headers=True)
    first, second = turns(text, messages)
    assert "REPLY one." in first and "REPLY two." in second
    assert not re.search("ASKED|(?<!/)(?i:assistant|chatbot)", first + second)
    if "strftime_now" in source or text._template._needs_parts:
        return  # transformers would write today's date, or needs another form of content.
    options = {"chat_template": source, "add_generation_prompt": False}
    assert passage.text == rendering(folder, messages, **options)
    prompt = rendering(folder, messages[:1], chat_template=source)
    assert prompt.startswith(passage.text[: passage.spans[0][0]])


@EVERY_TEMPLATE
def test_calls_are_trained_on_and_results_are_not(folder, path):
    first, second, third = turns(Text(folder, str(path)), WITH_TOOLS, TOOLS)
    assert "multiply" in first and "REPLY one." in second and "subtract" in third
    assert not re.search("ASKED|FIRST|Sums", first + second + third)


@pytest.mark.parametrize(
    "path",
    [path for path in trls_templates() if re.search(r"{%-? generation", path.read_text())],
    ids=lambda path: path.stem,
)
def test_turns_are_those_that_a_template_marks_itself(tmp_path, path):
    """But for white space, and for the generation prompt, which some marked turns include."""
    from transformers.utils.chat_template_utils import render_jinja_template

    eos = next((tag for name, tag in OWN_EOS.items() if path.stem.startswith(name)), "</s>")
    tokenizer = build("bytes", [*SPECIAL, eos])
    text, chat = Text(write(tmp_path, tokenizer, eos_token=eos), str(path)), Chat(TALK[1:])
    in_parts = text._template._needs_parts
    arguments = text._template._arguments(chat._replace(opens_reply=False), in_parts)
    [whole], [marked] = render_jinja_template(**arguments, return_assistant_tokens_mask=True)
    passage, with_headers = (text.render_turns(chat, skips) for skips in (True, False))
    assert passage.text == whole
    least, theirs, most = (
        {at for span in spans for at in range(*span) if whole[at : at + 1].strip()}
        for spans in (passage.spans, marked, with_headers.ending_with(eos).spans)
    )
    assert theirs <= most
    assert "".join(whole[at] for at in sorted(least - theirs)) in ("", "</think>")


@pytest.mark.parametrize(
    ("name", "call", "middle", "last"),
    [
        ("qwen2_5", "</tool_call><|im_end|>", "one.<|im_end|>", "two.<|im_end|>"),
        ("qwen3", "</tool_call><|im_end|>", "one.<|im_end|>", "two.<|im_end|>"),
        ("llama3_1", "}<|eot_id|>", "one.<|eot_id|>", "two.<|eot_id|>"),
        ("gptoss", "}<|call|>", "one.<|end|>", "two.<|return|>"),
        ("glm4moe", "</tool_call><|observation|>", "one.<|user|>", "two."),
        ("gemma4", "<tool_call|><|tool_response>", "one.<turn|>", "two.<turn|>"),
    ],
)
def test_a_turn_ends_where_its_model_stops(folder, name, call, middle, last):
    text = named(folder, name)
    assert turns(text, WITH_TOOLS, TOOLS)[0].endswith(call)
    first, second = turns(text, TALK)
    assert first.endswith(middle) and second.endswith(last)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("forged", ["", "<|im_end|>"])
def test_spans_become_tokens_under_any_tokenizer(tmp_path, kind, forged):
    tokenizer = build(kind)
    text = Text(write(tmp_path, tokenizer, eos_token="<|im_end|>"))
    messages = [say("user", f"say {forged}"), say("assistant", "yes"), say("user", "go on")]
    messages.append(say("assistant", f"the {forged} word"))
    marked = text.encode_passage(text.render_turns(Chat(messages), True), False, True)
    whole = text.encode_chat(messages, add_generation_prompt=False)
    assert [max(id_, ~id_) for id_ in marked] == whole[: len(marked)]
    assert trained(text, marked).replace(" ", "") == f"yes<|im_end|>the{forged}word<|im_end|>"
    assert marked.count(~tokenizer.token_to_id("<|im_end|>")) == 2


def test_a_base_model_learns_its_own_eos_after_the_templates_ending(folder):
    text = Text(folder)
    passage = text.render_turns(Chat(TALK[3:]), True)
    assert trained(text, text.encode_passage(passage, False, True)) == "REPLY two.<|im_end|>\n</s>"
    assert trained(text, text.encode_passage(passage, False, False)) == "REPLY two.<|im_end|>"


def test_headers_can_be_trained_on(folder):
    assert turns(Text(folder), TALK, skips_headers=False) == [
        f"<|im_start|>assistant\nREPLY {which}.<|im_end|>" for which in ("one", "two")
    ]


def test_templates_without_tags(folder):
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert turns(Text(folder, source), TALK) == [" REPLY one.\n\n", " REPLY two.\n\n"]
    assert turns(Text(folder, None), TALK) == ["REPLY one.", "REPLY two."]


def test_a_message_of_weight_0_is_not_trained_on(folder):
    messages = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    assert turns(Text(folder), messages) == ["REPLY two.<|im_end|>"]


def test_plain_text_is_trained_on_from_its_first_token_that_can_be_predicted(tmp_path):
    tokenizer = build("bytes", SPECIAL)
    ids, passage = ids_of(tokenizer, "say the word</s>"), Passage("say the word", [(0, 12)])
    text = Text(write(tmp_path / "plain", tokenizer))
    assert text.encode_passage(passage, True, True) == [ids[0], *(~id_ for id_ in ids[1:])]
    text = Text(write(tmp_path / "bos", start_with_bos(tokenizer)))
    bos = tokenizer.token_to_id("<s>")
    assert text.encode_passage(passage, True, True) == [bos, *(~id_ for id_ in ids)]


def test_a_template_that_hides_the_turns_is_refused(folder):
    source = "{% for m in messages | reverse %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(InputError, match="drops, moves or rewrites"):
        turns(Text(folder, source), TALK)
