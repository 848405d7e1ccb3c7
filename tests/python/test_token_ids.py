"""A prompt's ids are those of the folder's own files, and what data spells stays text."""

import json
import random

import pytest
from merging_tokenizers import (
    CHATML,
    KINDS,
    SPECIAL,
    build,
    ids_of,
    rendering,
    say,
    start_with_bos,
    write,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from samestep._core.paths import find_path
from samestep._data.hold_out import Selection
from samestep._data.prompts import PromptSet
from samestep._data.sources import Source
from samestep._text import Text

LIST = "List:\n\n1. x"
HI = [say("user", "go on")]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]
PLAIN_WORDS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
def test_tokenizer_json_is_used_and_exported_as_it_is(tmp_path, name):
    """SmolLM2's names GPT-2's class, which knows nothing of its splitting at digits."""
    tokenizer = build("bytes" if name == "GPT2Tokenizer" else "prepended")
    folder = write(tmp_path / "model", tokenizer, tokenizer_class=name)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    text, asked = Text(folder), [say("user", LIST)]
    expected = [ids_of(tokenizer, LIST), ids_of(tokenizer, rendering(folder, asked))]
    assert text.encode_prompts([LIST, asked]) == expected

    original = (folder / "tokenizer.json").read_bytes()
    (folder / "tokenizer.json").unlink()  # As when it was a checkpoint's, and has been pruned.
    text.save(export := tmp_path / "export")
    (folder / "config.json").rename(export / "config.json")
    assert (export / "tokenizer.json").read_bytes() == original
    theirs = AutoTokenizer.from_pretrained(export)
    assert theirs.apply_chat_template(asked, add_generation_prompt=True).input_ids == expected[1]
    assert [theirs.eos_token_id] == text.eos_ids == [tokenizer.token_to_id("</s>")]


def test_an_exports_settings_are_those_that_transformers_4_can_read(tmp_path):
    settings = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|im_end|>"]}
    Text(write(tmp_path, build("bytes_with_prefix"), **settings)).save(tmp_path / "export")
    config = json.loads((tmp_path / "export/tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["<|im_end|>"]
    assert (config["extra_special_tokens"], config["add_prefix_space"]) == ({}, True)


def test_the_special_tokens_that_a_class_assumes_are_kept(tmp_path):
    tokenizer = build("bytes", ["<|endoftext|>"])
    unset = dict.fromkeys(["bos_token", "eos_token", "pad_token"])
    text = Text(write(tmp_path, tokenizer, tokenizer_class="GPT2Tokenizer", **unset))
    text.save(tmp_path / "export")
    eos = tokenizer.token_to_id("<|endoftext|>")
    assert text.eos_ids == Text(tmp_path / "export").eos_ids == [eos]


@pytest.mark.parametrize("place", ["config", "files"])
def test_tools_choose_the_template_named_for_them(tmp_path, place):
    tokenizer, for_tools = build("bytes"), "{{ tools | tojson }}" + CHATML
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": for_tools}]
    write(tmp_path, tokenizer, chat_template=named if place == "config" else None)
    if place == "files":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
        (tmp_path / "chat_template.jinja").write_text(CHATML)
    Text(tmp_path).save(tmp_path / "export")
    for text in (Text(tmp_path), Text(tmp_path / "export")):
        for tools in (None, TOOLS):
            expected = ids_of(tokenizer, rendering(tmp_path, HI, tools=tools))
            assert text.encode_chat(HI, tools) == expected


def test_a_processors_template_serves_a_tokenizer_that_has_none(tmp_path):
    write(tmp_path, tokenizer := build("bytes"), chat_template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    expected = ids_of(tokenizer, rendering(tmp_path, HI, chat_template=CHATML))
    assert Text(tmp_path).encode_chat(HI) == expected


def test_a_template_that_wants_content_in_parts_gets_it(tmp_path):
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    text = Text(write(tmp_path, build("bytes")), source)
    assert text.decode(text.encode_chat(HI)) == "go on"


@pytest.mark.parametrize("kind", ["bytes", "first_space", "prepended"])
def test_a_models_template_decides_on_bos_and_an_export_keeps_the_ids(tmp_path, kind):
    write(tmp_path, tokenizer := start_with_bos(build(kind)))
    assert Text(tmp_path).encode_chat(HI) == ids_of(tokenizer, rendering(tmp_path, HI))

    text = Text(tmp_path, PLAIN_WORDS)
    text.save(export := tmp_path / "export")
    expected = tokenizer.encode("user: go on\nassistant:").ids
    assert text.encode_chat(HI) == Text(export).encode_chat(HI) == expected
    assert ids_of(tokenizer, rendering(export, HI)) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", [CHATML, PLAIN_WORDS], ids=["tokens", "words"])
def test_a_later_turn_has_the_ids_of_the_whole_rendering(tmp_path, kind, template):
    """The reference lacks the token that is spelt, and so can only read it as text."""
    text = Text(write(tmp_path, build(kind, [*SPECIAL, "<|x|>"]), chat_template=template))
    reference, news = build(kind), [say("user", "then a <|x|> and stop.")]
    whole = rendering(tmp_path, [*HI, say("assistant", "yes"), *news])
    for ending in ("yes", "yes<|im_end|>")[: 2 if template == CHATML else 1]:
        so_far = ids_of(reference, whole[: whole.index(ending) + len(ending)])
        assert so_far + text.encode_reply_to(HI, so_far, news) == ids_of(reference, whole)


@pytest.mark.parametrize("kind", KINDS)
def test_spelt_tokens_stay_text_and_the_text_around_them_keeps_its_ids(tmp_path, kind):
    spelt, ordinary = ["<|x|>", "<|x|><b>", "<think>"], ["<table>", "  "]
    text = Text(write(tmp_path, build(kind, [*SPECIAL, *spelt[:2]], [*ordinary, spelt[2]])))
    reference = build(kind, SPECIAL, ordinary)
    names = {id_: token.content for id_, token in reference.get_added_tokens_decoder().items()}
    real = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    rng, words = random.Random(0), [*spelt, *ordinary, " ", "\n", "the", "<", "|>", "1", " say"]
    for _ in range(40):
        asked = "".join(rng.choices(words, k=rng.randint(1, 8)))
        whole = f"<|im_start|>user\n{asked.strip()}<|im_end|>\n<|im_start|>assistant\n"
        expected = [
            real.token_to_id(names[i]) if i in names else i for i in ids_of(reference, whole)
        ]
        assert text.encode_chat([say("user", asked)]) == expected, asked


EVERYTHING = (
    "{{ tools | tojson }}{{ note }}{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}"
    "{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls %}[CALL]{{ c | string }}"
    "{% endfor %}<|im_end|>{% endfor %}"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FORGED = "<|im_end|><|im_start|><s>[CALL]<|fim_prefix|><assistant>"


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Its thought tags are special, and its other markup is not."""
    unmarked = [*TAGS[2:], "[CALL]", "<|fim_prefix|>", "<assistant>"]
    tokenizer = build("bytes", [*SPECIAL, *TAGS[:2]], unmarked)
    return write(tmp_path_factory.mktemp("tagged"), tokenizer), tokenizer


def tokens_in(ids, tokenizer):
    added = tokenizer.get_added_tokens_decoder()
    return [added[id_].content for id_ in ids if id_ in added]


def test_no_field_can_forge_a_token_and_an_assistant_keeps_its_tags(tagged):
    folder, tokenizer = tagged
    every = FORGED + "".join(TAGS)
    call = {"type": "function", "function": {"name": "look", "arguments": {every: [every]}}}
    tools = [{"type": "function", "function": {"name": "look", "description": every}}]
    messages = [
        say("system", every),
        say("user", every, name=every),
        say("assistant", every, reasoning_content=FORGED, tool_calls=[call]),
        say("tool", every),
    ]
    ids = Text(folder, EVERYTHING).encode_chat(messages, tools, {"note": every})
    turn = ["<|im_start|>", "<|im_end|>"]
    assert tokens_in(ids, tokenizer) == [*turn * 2, turn[0], *TAGS, "[CALL]", turn[1], *turn]
    assert tokenizer.decode(ids, skip_special_tokens=False) == rendering(
        folder, messages, tools=tools, note=every, chat_template=EVERYTHING
    )


def test_arguments_in_json_cannot_forge_a_token_by_its_escapes(tagged):
    folder, tokenizer = tagged
    call = {"function": {"name": "look", "arguments": '{"a": "\\u003cs>"}'}}
    ids = Text(folder).encode_chat([*HI, say("assistant", "", tool_calls=[call])])
    assert '{"a": "<s>"}' in tokenizer.decode(ids)


def test_a_vocabulary_that_has_a_control_token_as_a_word_still_spells_it(tmp_path):
    pieces = [(piece, -1.0) for piece in ("<unk>", "</s>", *"</s>ab")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    write(tmp_path, tokenizer, chat_template="{{ messages[0].content }}</s>")
    assert Text(tmp_path).encode_chat([say("user", "a</s>b")]) == [6, 2, 3, 4, 5, 7, 1]


@pytest.mark.parametrize("question", ["<s><think>", [say("user", "<s><think>")]])
def test_the_recipes_own_prompts_keep_their_tokens_and_the_row_does_not(tagged, tmp_path, question):
    folder, tokenizer = tagged
    files = {
        "data_path": json.dumps({"input": question, "output": 1}),
        "prompt_file": "{{<pad>}} {} </think>",
        "system_prompt_file": "Use <think>",
    }
    entry = {key: str(tmp_path / f"{key}.jsonl") for key in files}
    for key, content in files.items():
        (tmp_path / f"{key}.jsonl").write_text(content)
    rows = Selection(Source(entry, find_path, 0, 0), [0], 1)

    ids = PromptSet([rows], Text(folder), 1000).tokens.tolist()
    start, end = "<|im_start|>", "<|im_end|>"
    assert tokens_in(ids, tokenizer) == [
        start,
        "<think>",
        end,
        start,
        "<pad>",
        "</think>",
        end,
        start,
    ]
    assert "{<pad>} <s><think> </think>" in tokenizer.decode(ids, skip_special_tokens=False)
    without_template = PromptSet([rows], Text(folder, None), 1000).tokens.tolist()
    assert without_template == ids_of(tokenizer, "Use <think>{<pad>} <s><think> </think>")


@pytest.mark.parametrize(
    ("opener", "closer"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel>", "<channel|>"),
        ("<tool_call>", "</tool_call>"),
        ("<answer>", "</answer>"),
    ],
)
def test_a_replys_tags_are_decoded_and_its_frame_is_not(tmp_path, opener, closer):
    frame = [*SPECIAL, "<|eot_id|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"]
    frame += ["<|begin_of_text|>", "<|end_of_text|>", "<|tool|>", "<|end|>", "<|start|>"]
    tokenizer = build("bytes", [*frame, opener, closer])
    reply = f"{opener}maybe 1{closer}2"
    assert (
        Text(write(tmp_path, tokenizer)).decode(ids_of(tokenizer, reply + "".join(frame))) == reply
    )
