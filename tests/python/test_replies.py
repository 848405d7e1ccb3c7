import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep._text.replies.calls import FORMATS
from samestep._text.replies.formats.form import Reply, ToolCall
from samestep._text.replies.reader import ReplyReader, parse_reply
from samestep._text.replies.scanner import MarkerScanner

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "exact": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "either": {"type": ["string", "null"]},
    "level": {"enum": [1, 2]},
    "place": {"$ref": "#/$defs/Place"},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Place": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
TOOL_FORMATS = [name for name in FORMATS if name != "harmony"]  # test_harmony.py has that one.
fuzz = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def write_calls(form, calls):
    """As the models' chat templates write them."""
    objects = [call._asdict() for call in calls]
    if form == "nemotron_json":
        return f"<TOOLCALL>{json.dumps(objects)}</TOOLCALL>"
    if form == "mistral":
        return f"[TOOL_CALLS] {json.dumps([each | {'id': 'a23456789'} for each in objects])}"
    if form == "olmo3":
        return "<function_calls>" + "\n".join(map(write_python, calls)) + "</function_calls>"
    if form == "gemma4":
        return "".join(f"<|tool_call>call:{name}{write_gemma(x)}<tool_call|>" for name, x in calls)
    if form == "glm47":
        return "".join(f"<tool_call>{write_glm(call)}</tool_call>" for call in calls)
    if form == "deepseek_v3":
        each = (f"<call begin>{name}<sep>{json.dumps(x)}<call end>" for name, x in calls)
        return deepseeks(f"<calls begin>{''.join(each)}<calls end>")
    blocks = map(json.dumps, objects) if form == "hermes" else map(write_function, calls)
    return "\n".join(f"<tool_call>\n{block}\n</tool_call>" for block in blocks)


def deepseeks(text):
    def token(tag):
        return f"<\uff5ctool {tag[1]}\uff5c>".replace(" ", "\u2581")

    return re.sub(r"<(calls? begin|calls? end|sep)>", token, text)


def write_gemma(value):
    if isinstance(value, dict):
        pairs = ((k if k.isidentifier() else write_gemma(k), x) for k, x in value.items())
        return "{" + ",".join(f"{key}:{write_gemma(x)}" for key, x in pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(write_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def write_glm(call):
    texts = {k: x if isinstance(x, str) else json.dumps(x) for k, x in call.arguments.items()}
    tagged = (f"<arg_key>{k}</arg_key>\n<arg_value>{x}</arg_value>" for k, x in texts.items())
    return "\n".join([call.name, *tagged])


def write_python(call):
    spelt = (f"{key}={json.dumps(x, ensure_ascii=False)}" for key, x in call.arguments.items())
    return f"{call.name}({', '.join(spelt)})"


def write_function(call):
    lines = [f"<function={call.name}>"]
    for key, value in call.arguments.items():
        text = json.dumps(value) if isinstance(value, list | dict) else str(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>"])


words = st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=12)
fitting_arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": words | st.sampled_from(["12", "null", "True", '"quoted"', "\n a \n"]),
        "count": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "exact": st.booleans(),
        "items": st.lists(words | st.integers(), max_size=3),
        "maybe": st.none() | st.integers(),
        "either": st.sampled_from([None, "7"]),
        "level": st.sampled_from([1, 2]),
        "place": st.dictionaries(words, st.booleans(), max_size=2),
        "loop": words,
        "undeclared": st.just("3"),
    },
)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@settings(fuzz, max_examples=100)
@given(st.lists(st.builds(ToolCall, st.just("f"), fitting_arguments), min_size=1, max_size=3))
def test_calls_come_back_as_they_were_written(form, calls):
    text = f"<think>\nHmm.\n</think>\n\nOne moment.\n{write_calls(form, calls)}\n"
    reply = parse_reply(text, form, TOOLS, reasoning=True)
    assert repr(reply) == repr(Reply("One moment.", "Hmm.", calls, False))  # True is not 1.


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', {}),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "[TOOL_CALLS]}"}', {"a": "[TOOL_CALLS]}"}),
        ("mistral", "[TOOL_CALLS]f[CALL_ID]a23456789[ARGS]{}", {}),
        ("olmo3", "<function_calls>f(a='<', b=[None, true])", {"a": "<", "b": [None, True]}),
        ("nemotron_json", '<TOOLCALL>{"name": "f", "arguments": {"a": 1}}</TOOLCALL>', {"a": 1}),
        ("gemma4", "<|tool_call>call:f{a b: None}<tool_call|><|tool_response>", {"a b": None}),
        ("glm47", "<tool_call>f", {}),
        (
            "deepseek_v3",
            deepseeks(
                '<calls begin><call begin>function<sep>f\n```json\n{"a": "`"}\n```<call end>'
            ),
            {"a": "`"},
        ),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=count>\n2.0\n<parameter=exact>true</function>",
            {"count": 2, "exact": True},
        ),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=count>two</parameter></function></tool_call>",
            {"count": "two"},
        ),
    ],
)
def test_common_slips_are_forgiven(form, text, arguments):
    expected = Reply("", None, [ToolCall("f", arguments)], False)
    assert repr(parse_reply(text, form, TOOLS)) == repr(expected)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": '),
        ("hermes", '<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        *(("mistral", f"[TOOL_CALLS]{rest}") for rest in ("", "[]", "f[ARGS][]", "f[ARGS]{]")),
        *(
            ("olmo3", f"<function_calls>{call}</function_calls>")
            for call in ("", "f(1)", "f(a=b)", "f(a=1)(b=2)", "f(a=1, a=2)", "f(a={1})", "f(**{})")
        ),
        ("olmo3", "<function_calls>f(a=__import__('os').getpid())</function_calls>"),
        *(("gemma4", f"<|tool_call>call:f{rest}") for rest in ("", "{a:b}", '{a:<|"|>b}', "{a:1")),
        ("glm47", "<tool_call>f<arg_key>text</arg_key><arg_value>cut sho"),
        ("glm47", '<tool_call>{"name": "f"}</tool_call>'),
        ("deepseek_v3", deepseeks("<calls begin><call begin>f<sep>[]<call end><calls end>")),
        ("nemotron_json", "<TOOLCALL>[]</TOOLCALL>"),
        ("nemotron_json", '<TOOLCALL>[{"name": "f"}, 3]</TOOLCALL>'),
        ("qwen3_coder", "<tool_call><function=f><parameter=text>cut sho"),
        ("qwen3_coder", '<tool_call>{"name": "f"}</tool_call>'),
    ],
)
def test_a_broken_call_is_flagged_and_stays_in_the_text(form, text):
    assert parse_reply(f"So {text} ", form, TOOLS) == Reply(f"So {text} ", None, [], True)


def test_good_calls_survive_beside_a_broken_one():
    text = 'A <tool_call>?</tool_call> B<tool_call>{"name": "g"}</tool_call> C\n'
    expected = Reply("A <tool_call>?</tool_call> B C", None, [ToolCall("g", {})], True)
    assert parse_reply(text, "hermes", TOOLS) == expected


@pytest.mark.parametrize(
    ("text", "in_thought", "reasoning", "content"),
    [
        ("\n<think> a b </think>\n\nc ", False, "a b", "c "),
        ("a</think>c", True, "a", "c"),
        ("[THINK]a</think>[/THINK]c", False, "a</think>", "c"),
        ("<|channel>thought\na\n<channel|>c", False, "a", "c"),
        ("a<channel|>c", True, "a", "c"),
        ("<think>a</think>c", True, "a", "c"),
        ("<think>cut </thi", False, "cut </thi", ""),
        ("<think>\n\n</think>\n\nc", False, None, "c"),
        (" c <think>a</think>", False, None, " c <think>a</think>"),
        ("<thi", False, None, "<thi"),
        ('<tool_call>{"name": "f"}</think>c', True, '<tool_call>{"name": "f"}', "c"),
    ],
)
def test_reasoning_is_the_thought_that_opens_a_reply(text, in_thought, reasoning, content):
    reply = parse_reply(text, "hermes", TOOLS, reasoning=True, in_thought=in_thought)
    assert reply == Reply(content, reasoning, [], False)
    assert parse_reply(text, None, None, in_thought=in_thought) == Reply(text, None, [], False)


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<TOOLCALL>", "</TOOLCALL>", "<", "</"),
    *("<function=f>", "</function>", "<parameter=count>", "<parameter=", "</parameter>", ">"),
    *('{"name": "f"}', '{"name": "f", "arguments":', "{", "}", "[", "]", '"', "1", " ", "\n"),
    *("[TOOL_CALLS]", "f[ARGS]", "<function_calls>", "</function_calls>", "f(", "a=", ")", "'"),
    *("[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|tool_call>call:f{", '<|"|>'),
    *("<tool_call|>", "<|tool_response>", "f<arg_key>a</arg_key><arg_value>", "</arg_value>"),
]
soup = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=14).map("".join)


@fuzz
@given(soup, st.sampled_from([None, *TOOL_FORMATS]), st.booleans(), st.booleans(), st.data())
def test_a_stream_cut_anywhere_reads_as_the_whole(text, form, reasoning, in_thought, data):
    options = {"reasoning": reasoning, "in_thought": in_thought}
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    reader = ReplyReader(form, TOOLS, **options)
    parts = [reader.read(text[a:b], last=False) for a, b in zip([0, *cuts], cuts, strict=False)]
    parts.append(reader.read(text[max(cuts, default=0) :], last=True))

    whole = parse_reply(text, form, TOOLS, **options)
    assert "".join(part.content for part in parts) == whole.content
    assert "".join(part.reasoning or "" for part in parts) == (whole.reasoning or "")
    assert parts[-1][2:] == whole[2:]
    assert whole.calls or reasoning or whole.content == text


schema_words = st.sampled_from(["type", "anyOf", "enum", "$ref", "#/properties/count", "integer"])
any_schema = st.recursive(
    st.none() | st.integers() | schema_words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(schema_words, inner, max_size=3),
)


@settings(fuzz, max_examples=150)
@given(any_schema)
def test_any_json_will_do_as_a_schema(schema):
    tools = [{"function": schema}, {"name": "f", "parameters": {"properties": {"count": schema}}}]
    text = write_calls("qwen3_coder", [ToolCall("f", {"count": 5})])
    assert parse_reply(text, "qwen3_coder", tools).calls[0].arguments["count"] in (5, "5")


@fuzz
@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_a_scanner_stops_before_the_first_marker_to_end(text, markers):
    ends = [(n, m) for n in range(len(text) + 1) for m in markers if text[:n].endswith(m)]
    end, start = min(((n, n - len(m)) for n, m in ends), default=(len(text), len(text)))
    for pieces in ([text], text[:end]):
        scanner = MarkerScanner(markers)
        assert "".join(scanner.feed(piece)[0] for piece in pieces) + scanner.held == text[:start]


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize(
    "unit", [" ", "[", "9", "<tool_call>", "<TOOLCALL>", "</tool_call><tool_call>", "<parameter=a"]
)
def test_a_reply_that_repeats_itself_takes_linear_time(form, unit):
    """Quadratic work on a million characters would not end."""
    for start in ("<TOOLCALL><tool_call>", "<tool_call><function=f>"):
        text = start + unit * (1_000_000 // len(unit))
        assert parse_reply(text, form, TOOLS, reasoning=True)[:3] == (text, None, [])


MARKUP = [
    *("a </tool_call> b", "</TOOLCALL>", "<tool_call>", "<think>a</think>", "</parameter> b"),
    *("</function>", "a </function></tool_call> b", "a <parameter=other> b", '"\\', "]</TOOLCALL>"),
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
]


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize("value", MARKUP)
def test_tags_in_an_argument_are_its_text(form, value):
    calls = [ToolCall("f", {"text": value, "count": 1}), ToolCall("f", {"text": value})]
    text = f"<think>Hmm.</think>{write_calls(form, calls)}"
    assert parse_reply(text, form, TOOLS, reasoning=True) == Reply("", "Hmm.", calls, False)
    stream = ReplyReader(form, TOOLS, reasoning=True, in_thought=False)
    assert not any(stream.read(letter, last=False).content for letter in text)
    assert stream.read("", last=True).calls == calls


@pytest.mark.parametrize(
    ("form", "broken"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "a}}</tool_call>'),
        ("nemotron_json", '<TOOLCALL>[{"name": "f}]</TOOLCALL>'),
        ("qwen3_coder", "<tool_call><function=f><parameter=text>a</tool_call>"),
    ],
)
def test_an_unclosed_value_does_not_swallow_the_next_call(form, broken):
    calls = [ToolCall("f", {"text": "b"})]
    text = f"{broken} So:{write_calls(form, calls)}"
    assert parse_reply(text, form, TOOLS) == Reply(f"{broken} So:", None, calls, True)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize(
    "unit",
    [
        '<tool_call>"</tool_call><TOOLCALL>\\"</TOOLCALL>',
        "<tool_call><function=f><parameter=a></tool_call>x",
        '[TOOL_CALLS]["',
        "<function_calls>f('\"",
        '<|tool_call>call:f{<|"|>',
        "<tool_call>f<arg_key>a</arg_key><arg_value>",
        deepseeks('<calls begin><call begin>f<sep>"'),
        "</function> ",
        "</tool_call>",
    ],
)
def test_tags_that_may_be_text_take_linear_time(form, unit):
    text = "<tool_call><function=f>x" + unit * (500_000 // len(unit))
    assert parse_reply(text, form, TOOLS)[:3] == (text, None, [])


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize("opening", ["<think>", "\n<think>\n", ""])
def test_calls_in_a_thought_are_text_without_reasoning_too(form, opening):
    def read(text):
        return parse_reply(text, form, TOOLS, in_thought=not opening)

    calls = [ToolCall("f", {"count": 1})]
    call = write_calls(form, calls)
    for text in (f"{opening}Maybe {call} but no.</think>\n8", f"{opening}Maybe {call}"):
        assert read(text) == Reply(text, None, [], False)
    thought = f"{opening}I need <tool_call> or <TOOLCALL> tags.</think>"
    assert read(f"{thought}\n{call}") == Reply(thought, None, calls, False)


@pytest.mark.parametrize("form", TOOL_FORMATS)
@pytest.mark.parametrize("words", ["I use {} tags.", 'I use "{}" tags.', "{}<function=f> is how."])
def test_a_stray_opener_does_not_swallow_the_next_call(form, words):
    calls = [ToolCall("f", {"count": 1})]
    said = words.format(FORMATS[form].opener)
    reply = parse_reply(f'{said}{write_calls(form, calls)} 6"', form, TOOLS)
    assert reply == Reply(f'{said} 6"', None, calls, True)
