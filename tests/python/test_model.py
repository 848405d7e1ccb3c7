"""samestep.Model against transformers."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, edit_json, every_expert, load_oracle, oracle_logprobs, write_model
from tiny_tokenizer import ASSISTANT, BOS, EOS, USER

import samestep
from samestep._native import check_torch, engine

SEQUENCES = [random.Random(n).choices(range(261), k=n) for n in (2, 33, 64, 300)]


def ours(folder, precision="float32"):
    return torch.cat([*map(torch.tensor, samestep.Model(folder, precision).logprobs(SEQUENCES))])


def theirs(folder, dtype=torch.float32):
    oracle = load_oracle(folder, dtype)
    return torch.cat([oracle_logprobs(oracle, ids) for ids in SEQUENCES])


@pytest.mark.parametrize("kernels", engine.backend_names())
@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_logprobs_match_transformers(models, family, kernels, monkeypatch):
    monkeypatch.setenv("SAMESTEP_KERNELS", kernels)
    assert (ours(models(family)) - theirs(models(family))).abs().max() < 1e-4


def bf16_errors(folder):
    exact = theirs(folder)
    return (ours(folder, "bfloat16") - exact).abs(), (theirs(folder, torch.bfloat16) - exact).abs()


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_no_further_from_fp32_than_transformers_bf16(models, family, tmp_path):
    our_error, their_error = bf16_errors(models(family))
    assert 0 < our_error.mean() <= their_error.mean()
    if "moe" in family:
        # The largest error is a token that rounding sent to another expert, on either side, and
        # which token that is comes down to chance. When all experts are chosen, none can flip.
        our_error, their_error = bf16_errors(write_model(tmp_path, family, **every_expert(family)))
    assert our_error.max() <= their_error.max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_sixteen_bit_weights(tmp_path, dtype):
    write_model(tmp_path, "qwen3", dtype, shard_size="40KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert (ours(tmp_path) - theirs(tmp_path)).abs().max() < 1e-4


def test_a_transformers_4_config_gives_the_same_bits(models, tmp_path):
    config = shutil.copytree(models("llama"), tmp_path / "old") / "config.json"
    rope = json.loads(config.read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    edit_json(config, ["rope_parameters", "head_dim", "dtype"], rope_theta=theta, rope_scaling=rope)
    assert ours(config.parent).equal(ours(models("llama")))


def test_a_number_past_64_bits_does_not_wrap(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "m")
    edit_json(folder / "config.json", hidden_size=2**64 - 1)
    with pytest.raises(samestep.InputError, match=f"hidden_size .*{2**64 - 1}"):
        samestep.Model(folder)


def test_a_tied_head_may_be_stored_twice_if_it_is_the_same(models, tmp_path):
    path = shutil.copytree(models("llama"), tmp_path / "m") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    assert ours(path.parent).equal(ours(models("llama")))


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_logprobs_are_the_trainers_to_the_bit(models, family):
    model = samestep.Model(models(family))
    groups = model.generate(SEQUENCES, n=3, max_new_tokens=40)
    for prompt, group in zip(SEQUENCES, groups, strict=True):
        rescored = model.logprobs([prompt + sample.token_ids for sample in group])
        assert [row[len(prompt) - 1 :] for row in rescored] == [s.logprobs for s in group]
        assert len({tuple(sample.token_ids) for sample in group}) == 3


def test_greedy_text_matches_transformers(models):
    messages = [{"role": "user", "content": "hi"}]
    ids = [BOS, USER, *b"hi", EOS, ASSISTANT]
    wanted = load_oracle(models("qwen3")).generate(torch.tensor([ids]), max_new_tokens=12)[0, 6:]
    model = samestep.Model(models("qwen3"), "float32")
    [[sample]] = model.generate([messages], max_new_tokens=12, temperature=0)
    assert sample.token_ids == wanted.tolist()
    assert sample.text == bytes(t for t in sample.token_ids if t < 256).decode(errors="replace")
    assert model.generate(["hi"]) == model.generate([[*b"hi"]])


def test_samples_follow_the_filtered_distribution(models):
    logits = load_oracle(models("qwen2"))(torch.tensor([[5, 9]])).logits[0, -1].detach()
    top = (logits / 0.7).topk(20)
    shares = top.values.softmax(0)
    kept = shares.cumsum(0) - shares < 0.8
    wanted = torch.zeros(261).index_put((top.indices[kept],), shares[kept] / shares[kept].sum())

    model = samestep.Model(models("qwen2"), "float32")
    [samples] = model.generate([[5, 9]], 4000, 1, temperature=0.7, top_p=0.8, top_k=20)
    ids = torch.tensor([sample.token_ids[0] for sample in samples])
    assert (ids.bincount(minlength=261) / 4000 - wanted).abs().max() < 0.025
    assert torch.tensor([s.logprobs[0] for s in samples]).allclose(wanted[ids].log(), atol=1e-4)


def test_a_seed_repeats_and_another_differs(models):
    model = samestep.Model(models("llama"))
    assert model.generate([[5]], seed=1) == model.generate([[5]], seed=1)
    assert model.generate([[5]], seed=1) != model.generate([[5]], seed=2)


def test_fault_stopping_every_declared_stop_id_ends_a_sample(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "m")
    edit_json(folder / "config.json", eos_token_id=[1, 2])
    edit_json(folder / "generation_config.json", eos_token_id=[3, 4])
    [samples] = samestep.Model(folder).generate([[5, 9]], n=200, max_new_tokens=60, temperature=9)
    stops = {1, 2, 3, 4, EOS}
    assert {s.token_ids[-1] for s in samples if s.finish_reason == "stop"} == stops
    assert all(len(s.token_ids) == 60 for s in samples if s.finish_reason == "length")
    assert not any(stops & set(sample.token_ids[:-1]) for sample in samples)


def test_edges_and_a_folder_without_a_tokenizer(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "m", ignore=shutil.ignore_patterns("tok*"))
    model = samestep.Model(folder)
    assert model.logprobs([]) == model.generate([]) == []
    assert model.logprobs([[5]]) == [[]]
    [[sample]] = model.generate([[5] * 510], max_new_tokens=10**12)
    assert (len(sample.token_ids), sample.text, sample.finish_reason) == (2, "", "length")
    with pytest.raises(samestep.InputError, match="no tokenizer"):
        model.generate(["hi"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.logprobs([[1], [2, 261]]), "Sequence 1 has token id 261"),
        (lambda m: m.logprobs([[-1, 2]]), "token id -1"),
        (lambda m: m.logprobs([[2**40]]), "not a token id"),
        (lambda m: m.logprobs([[]]), "has 0 tokens"),
        (lambda m: m.logprobs([5, 9]), "list of token ids"),
        (lambda m: m.generate([[1] * 512]), "from 1 to 511"),
        (lambda m: m.generate("hi"), "prompts is a list"),
        (lambda m: m.generate([[1]], n=0), "n must"),
        (lambda m: m.generate([[1]], top_p=0), "top_p"),
        (lambda m: m.generate([[1]], temperature=float("nan")), "temperature"),
    ],
)
def test_bad_arguments_are_named(models, call, message):
    with pytest.raises(samestep.InputError, match=message):
        call(samestep.Model(models("llama")))


def test_unknown_kernels_are_refused_with_the_choices(models, monkeypatch):
    monkeypatch.setenv("SAMESTEP_KERNELS", "mmx")
    with pytest.raises(samestep.InputError, match=r"mmx.*portable"):
        samestep.Model(models("llama"))


def test_another_torch_is_refused_with_the_remedy():
    check_torch("2.16.3+cpu", "2.16.0+cu132")
    with pytest.raises(ImportError, match=r"torch==2\.16\.\*.*--no-build-isolation"):
        check_torch("2.17.0", "2.16.0")
