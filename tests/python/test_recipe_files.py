"""How a recipe is read: encodings, inheritance, interpolation and overrides."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from samestep._errors import InputError
from samestep._recipe import load
from samestep._recipe.interpolation import escape

BASE = """\
policy:
  model_name: tiny
  generation: {top_k: 5, stop_strings: [a, é]}
data:
  train: {data_path: questions.jsonl}
grpo:
  seed: 1
  num_prompts_per_step: 4
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE, "utf-8")

    def write(text, name="child.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(write, encoding, newline):
    text = BASE.replace("\n", newline)
    generation = load(write(text.encode(encoding))).engine["policy"]["generation"]
    assert generation["stop_strings"] == ["a", "é"]
    with refused("child.yaml:7: grpo.seed: must be"):
        load(write(text.replace("seed: 1", "seed: x").encode(encoding)))


def test_later_parents_win_then_the_child(write):
    write("defaults: ../base.yaml\ngrpo: {seed: 2, max_num_steps: 2}", "parents/a.yaml")
    write("grpo: {seed: 3, max_num_epochs: 3}", "parents/b.yaml")
    engine = load(
        write("""
        defaults: [parents/a.yaml, parents/b.yaml]
        grpo: {max_num_epochs: 4}
        policy: {generation: {top_k: null, stop_strings: [c]}}""")
    ).engine
    names = "num_prompts_per_step", "max_num_steps", "seed", "max_num_epochs"
    assert [engine["grpo"][name] for name in names] == [4, 2, 3, 4]
    assert engine["policy"]["generation"]["top_k"] is None
    assert engine["policy"]["generation"]["stop_strings"] == ["c"]


def test_two_parents_may_share_a_parent(write):
    write("defaults: base.yaml", "a.yaml")
    assert load(write("defaults: [a.yaml, base.yaml]")).engine["grpo"]["seed"] == 1


def test_the_override_marker_discards_top_level_sections_only(write):
    loaded = load(
        write("""
        defaults: base.yaml
        grpo: {_override_: true, seed: 2}
        policy: {generation: {_override_: true}}""")
    )
    assert (loaded.engine["grpo"]["seed"], loaded.engine["grpo"]["num_prompts_per_step"]) == (2, 32)
    assert loaded.engine["policy"]["generation"]["top_k"] == 5
    assert list(loaded.ignored) == ["policy.generation._override_"]
    assert load(write(BASE + "  _override_: true")).ignored == {}


def test_anchors_and_merge_keys(write):
    data = load(
        write("""
        policy: {model_name: tiny}
        data:
          train: &rows {data_path: a, input_key: q}
          validation: {<<: *rows, data_path: b}""")
    ).data
    assert (data["validation"][0]["data_path"], data["validation"][0]["input_key"]) == ("b", "q")


def test_interpolation_follows_merging_and_overrides(write, monkeypatch):
    monkeypatch.setenv("SAMESTEP_TEST_COUNT", "4")
    path = write("""
        defaults: base.yaml
        grpo:
          max_num_steps: ${mul:${.seed}, ${add:${grpo.num_prompts_per_step}, 1}}
          max_num_epochs: ${div:${policy.max_total_sequence_length}, ${max:2, ${sub:9, 1}}}
          num_generations_per_prompt: ${mul:${oc.env:SAMESTEP_TEST_COUNT}, 2}
        data: {validation: "${data.train}"}
        loss_fn: {ratio_clip_min: 3e-4, ratio_clip_max: "${oc.env:SAMESTEP_TEST_UNSET,0.5}"}
        logger: {log_dir: "logs/${policy.model_name}-${cluster.num_nodes}"}""")
    loaded = load(path, ["grpo.seed=3"])
    grpo, loss = loaded.engine["grpo"], loaded.engine["loss_fn"]
    names = "max_num_steps", "max_num_epochs", "num_generations_per_prompt"
    assert [grpo[name] for name in names] == [15, 64, 8]
    assert (loss["ratio_clip_min"], loss["ratio_clip_max"]) == (3e-4, 0.5)
    assert loaded.logger["log_dir"] == "logs/tiny-1"
    assert loaded.data["validation"] == loaded.data["train"]


def test_a_mandatory_value_must_be_supplied(write):
    path = write("defaults: base.yaml\ngrpo:\n  max_num_steps: ???\n  seed: ???")
    with refused("child.yaml:3: grpo.max_num_steps: is ???"):
        load(path)
    assert load(path, ["grpo.max_num_steps=2"]).engine["grpo"]["seed"] == 1


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["${", "\\", "}", "$", "a"])).map("".join))
def test_escaped_text_evaluates_to_itself(text):
    assert OmegaConf.create({"key": escape(text)}).key == text


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["grpo.seed=2", "grpo.seed=3"], {"seed": 3}),
        (["grpo.max_num_steps=2"], {"max_num_steps": 2}),
        (["+grpo.max_num_steps=2"], {"max_num_steps": 2}),
        (["++grpo.max_num_steps=2", "++grpo.seed=2"], {"max_num_steps": 2, "seed": 2}),
        (["~grpo.seed"], {"seed": 42}),
        (["~grpo.seed=1"], {"seed": 42}),
        (["grpo={seed: 5}"], {"seed": 5, "num_prompts_per_step": 4}),
        (["grpo=null"], {"seed": 42, "num_prompts_per_step": 32}),
        (["grpo.seed=${grpo.num_prompts_per_step}"], {"seed": 4}),
    ],
)
def test_overrides(write, overrides, expected):
    assert load(write(BASE), overrides).engine["grpo"].items() >= expected.items()


def test_overrides_reach_into_lists(write):
    overrides = "policy.generation.stop_strings.1='x, y'", "policy.scheduler.2.milestones=[7]"
    policy = load(write(BASE), overrides).engine["policy"]
    assert policy["generation"]["stop_strings"] == ["a", "x, y"]
    assert policy["lr_schedule"][1]["start"] == 7
    assert load(write(BASE)).engine["policy"]["lr_schedule"][1]["start"] == 50


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.seed", "write key=value"),
        ("--grpo.seed 1", "write key=value"),
        ("grpo.seed=1,2", "sweeps are not supported"),
        ("grpo@x=1", "Hydra's @packages"),
        ("+grpo.seed=2", "the recipe already sets grpo.seed"),
        ("~grpo.val_period", "the recipe does not set grpo.val_period"),
        ("~grpo.seed=2", "grpo.seed is 1, not 2"),
        ("grpo.seed.x=2", "grpo.seed is 1, which has no keys"),
        ("policy.generation.stop_strings.2=c", "policy.generation.stop_strings is a list of 2"),
        ("grpo={seed: x}", "grpo.seed: must be"),
        ("grpo.sede=2", "grpo.sede: unknown key"),
        ("grpo.seed=${nowhere}", "grpo.seed: Interpolation key 'nowhere' not found"),
        ("grpo.seed='${'", "grpo.seed: "),
    ],
)
def test_a_bad_override_is_quoted(write, override, message):
    with refused(f"override {override!r}: {message}"):
        load(write(BASE), [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "child.yaml: data.train: is required"),
        ("- a", "child.yaml: a recipe is a YAML map"),
        ("grpo:\n\tseed: 1", "child.yaml:2: not valid YAML"),
        (BASE.replace(": tiny", ":\xa0tiny"), "no-break space on line 2"),
        ("grpo: {seed: 1\n", "child.yaml:2: not valid YAML"),
        ("a: 1\n---\nb: 2", "child.yaml:2: not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "child.yaml:1: not valid YAML"),
        ("\na: \x07", "child.yaml:2: not valid YAML: remove '\\x07'"),
        ("a: !!bool maybe", "child.yaml: not valid YAML: a value cannot be read: 'maybe'"),
        ("a: {{ messages }}", "child.yaml:1: a key must be a name; quote a value that starts"),
        ("a: &a [*a]", "child.yaml:1: the recipe nests more than"),
        (b"a: 1\n# caf\xe9", "child.yaml, line 2: not UTF-8"),
        (BASE + "  seed: 2", "child.yaml:9: grpo.seed: already set at"),
        (BASE + "policy: {lr: 1}", "child.yaml:9: policy: already set at"),
        (BASE + "  sede: 2", "child.yaml:9: grpo.sede: unknown key; did you mean grpo.seed?"),
        (BASE + "loger:\n  log_dir: x", "child.yaml:9: loger: unknown key; did you mean logger?"),
        (BASE + "logger.log_dir: x", "child.yaml:9: logger.log_dir: in a file, write each part"),
        (BASE + "  7: x", "child.yaml:9: grpo.7: unknown key"),
        (BASE + "  val_period: ${grpo.x}", "child.yaml:9: grpo.val_period: Interpolation key"),
        (BASE + "  val_period: ${.val_period}", "child.yaml:9: grpo.val_period: Recursive"),
        (BASE + "  val_period: ${div:1,0}", "child.yaml:9: grpo.val_period: ZeroDivisionError"),
        (BASE + "  val_period: ${pow:1,0}", "child.yaml:9: grpo.val_period: Unsupported"),
        (BASE + "  val_period: ${grpo", "child.yaml:9: grpo.val_period: "),
        ("defaults: [7]", "child.yaml:1: defaults: must be a path"),
        ("\ndefaults: absent.yaml", "child.yaml:2: defaults: there is no file"),
        ("defaults: ~nobody-here/a.yaml", "child.yaml:1: defaults: there is no file"),
        ("defaults: " + "a" * 300, "child.yaml:1: defaults: there is no file"),
        ("defaults: child.yaml", "in a cycle: child.yaml -> child.yaml"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_file_is_refused_at_its_line(write, text, message):
    with refused(message):
        load(write(text))


def test_an_error_names_the_parent_that_holds_the_key(write):
    write(BASE.replace("seed: 1", "seed: -1"), "base.yaml")
    with refused("base.yaml:7: grpo.seed: must be"):
        load(write("defaults: base.yaml\ngrpo: {max_num_steps: 1}"))


def test_a_longer_cycle_is_spelt_out(write):
    write("defaults: child.yaml", "a.yaml")
    with refused("a.yaml:1: defaults: the recipes inherit in a cycle: child.yaml -> a.yaml -> chi"):
        load(write("defaults: a.yaml"))


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_an_unreadable_recipe(tmp_path, name):
    with refused(f"{tmp_path / name} cannot be read"):
        load(tmp_path / name)
