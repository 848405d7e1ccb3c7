"""The server in front of the real engine, on a generated model."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launches import BIN
from test_server_scripted import HELLO, chat, client_of, streamed, until
from tiny_models import edit_json, load_oracle, oracle_logprobs
from tiny_tokenizer import BOS, EOS
from tokenizers import Tokenizer, processors

import samestep
from samestep._native import engine
from samestep._server import Server, ServerSettings
from samestep._server.requests import ChatRequest, CompletionRequest
from samestep._text import Text

WITH_IDS = {"return_tokens_as_token_ids": True}
ENDLESS = {"n": 64, "ignore_eos": True, "max_tokens": 100_000}


@contextmanager
def serving(folder, max_queue=256):
    text, service = Text(folder), engine.Service(max_queue, 0)
    model = engine.Inference(folder, False, print)
    server = Server(service, text, ServerSettings(port=0, max_queue=max_queue))
    with ThreadPoolExecutor(1) as thread, closing(service), server, client_of(server) as client:
        done = thread.submit(model.serve, service, text, None, 48, None)
        until(lambda: service.max_tokens or done.done())
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
            yield SimpleNamespace(service=service, client=client, http=http, folder=folder)
    done.result()


@pytest.fixture(scope="module")
def it(models):
    with serving(models("llama")) as served:
        yield served


def complete(client, prompt, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return client.completions.create(model="samestep", prompt=prompt, **options)


def ids_and_logprobs(choice):
    entries = choice.logprobs.content
    return [int(e.token.removeprefix("token_id:")) for e in entries], [e.logprob for e in entries]


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_seeded_reply_is_the_one_that_the_model_generates(it, ask):
    options = {"n": 6, "seed": 5, "temperature": 0.8, "top_p": 0.9}
    model = samestep.Model(it.folder, "float32")
    [samples] = model.generate([HELLO], max_new_tokens=150, top_k=200, **options)
    extras = {"top_k": 200, **WITH_IDS}
    reply = ask(it.client, max_completion_tokens=150, logprobs=True, extra_body=extras, **options)
    assert [ids_and_logprobs(c) for c in reply.choices] == [
        (sample.token_ids, sample.logprobs) for sample in samples
    ]
    # Random bytes are mostly broken UTF-8, which must come out as the tokenizer gives it.
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [
        (sample.text, sample.finish_reason) for sample in samples
    ]


def test_completions_of_text_or_ids_have_transformers_logprobs(it):
    options = {"seed": 1, "logprobs": 0, "extra_body": {"return_token_ids": True}}
    reply = complete(it.client, "Once", **options)
    [choice] = reply.choices
    assert (reply.prompt_token_ids, reply.usage.total_tokens) == (list(b"Once"), 4 + 16)
    expected = oracle_logprobs(load_oracle(it.folder), [*b"Once", *choice.token_ids])[3:]
    assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    for prompt in (list(b"Once"), [list(b"Once")], ["Once"]):
        assert complete(it.client, prompt, **options).choices == [choice]
    chunks = complete(it.client, "Once", stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_64_concurrent_clients_each_get_the_reply_that_they_get_alone(it):
    def reply_to(i):
        options = {"seed": i, "n": 1 + i % 2, "top_p": (1, 0.9)[i % 3 == 0], "max_tokens": 8 + i}
        messages = [{"role": "user", "content": "Shared words. " * (i % 5) + "?" * (i % 17)}]
        ask = streamed if i % 5 < 2 else chat
        reply = ask(it.client, messages=messages, logprobs=True, extra_body=WITH_IDS, **options)
        return [(*ids_and_logprobs(c), c.message.content) for c in reply.choices]

    with ThreadPoolExecutor(64) as clients:
        together = list(clients.map(reply_to, range(64)))
    assert together == [reply_to(i) for i in range(64)]


def test_unseeded_replies_differ(it):
    def replies(_):
        extras = {"ignore_eos": True, "return_token_ids": True}
        return chat(it.client, n=2, max_tokens=12, extra_body=extras).choices

    with ThreadPoolExecutor(16) as clients:
        samples = [tuple(c.token_ids) for each in clients.map(replies, range(16)) for c in each]
    assert len(set(samples)) == 32


@pytest.mark.parametrize("ask", [chat, streamed])
def test_a_stop_string_ends_sampling_and_is_cut_off(it, ask):
    options = {"seed": 2, "max_tokens": 200, "logprobs": True, "extra_body": {"ignore_eos": True}}
    whole = ask(it.client, **options).choices[0].message.content
    stop = re.search(r"[!-~]{2}", whole[10:100])[0]
    [choice] = ask(it.client, stop=stop, **options).choices
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")
    assert "".join(entry.token for entry in choice.logprobs.content[-2:]) == stop


def test_a_reply_ends_where_the_context_does(it):
    reply = complete(it.client, [1] * 509, max_tokens=100, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    for prompt, words in (([1] * 512, "context length"), ([9999], "9999"), ([], "prompt")):
        with pytest.raises(openai.BadRequestError, match=words):
            complete(it.client, prompt)


def test_a_continued_conversation_has_the_logprobs_of_the_trainers_forward(it):
    messages, model = list(HELLO), samestep.Model(it.folder, "float32")
    earlier = []
    for turn in range(4):
        message = chat(it.client, messages, seed=turn, max_tokens=20, extra_body=WITH_IDS)
        message = message.choices[0].message
        assert message.prompt_token_ids[: len(earlier)] == earlier
        earlier = message.prompt_token_ids + message.generation_token_ids
        [forward] = model.logprobs([earlier])
        assert forward[len(message.prompt_token_ids) - 1 :] == message.generation_log_probs
        messages += [message, *HELLO]


def test_fault_serve_and_train_give_a_prompt_the_same_ids_with_one_bos(new_workspace, it, tmp_path):
    folder = shutil.copytree(it.folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    adds_bos = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    tokenizer.post_processor = adds_bos
    tokenizer.save(str(folder / "tokenizer.json"))
    work = new_workspace(folder)
    work.train("grpo.max_num_steps=1")
    rows = [json.loads(line) for line in (work.folder / "rows.jsonl").read_text().splitlines()]
    groups = work.log("rollouts.jsonl")
    assert groups
    with serving(folder) as served:
        for group in groups:
            messages = [{"role": "user", "content": rows[group["row"]]["input"]}]
            reply = chat(served.client, messages, max_tokens=1, extra_body=WITH_IDS)
            tokens = served.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
            assert reply.choices[0].message.prompt_token_ids == tokens == group["prompt_ids"]
            assert tokens.count(BOS) == 1


@pytest.fixture(scope="module")
def long_model(models, tmp_path_factory):
    """Its endless replies outlast any test."""
    folder = shutil.copytree(models("llama"), tmp_path_factory.mktemp("long") / "model")
    edit_json(folder / "config.json", max_position_embeddings=32768)
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_place_in_a_full_queue(long_model, stream):
    body = json.dumps({"messages": HELLO, "stream": stream, **ENDLESS})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}"
    with serving(long_model, max_queue=64) as it:
        with socket.create_connection((it.http.base_url.host, it.http.base_url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            until(lambda: it.service.unfinished == 64)
            with pytest.raises(openai.RateLimitError):
                chat(it.client, max_tokens=1)
            with pytest.raises(openai.BadRequestError, match="only 64"):
                chat(it.client, max_tokens=1, n=65)
        until(lambda: it.service.unfinished == 0)
        assert chat(it.client, max_tokens=1, n=64).usage.completion_tokens == 64


EXTREMES = [-1, 0, 1, 2, EOS, 2**31 - 1, 2**63 - 1, -(2**63), 2**70, 5e-324, 1e-40, 1e308, True]
FIELDS = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields})
odd_keys = st.sampled_from(["role", "content", "function", "name", "tool_calls", "return_dict"])
odd_values = st.recursive(
    st.sampled_from([*EXTREMES, None, "", "\0", "user", "assistant", "<|bos|>"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(odd_keys, inner, max_size=3),
    max_leaves=5,
)
USUAL = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/tokenize": {"messages": HELLO},
}


def assert_answered_or_refused(it, path, fields):
    response = it.http.post(path, json=USUAL[path] | fields)
    assert response.status_code in (200, 400, 404), (fields, response.text)
    assert ('"error"' in response.text) == (response.status_code != 200), (fields, response.text)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(sorted(USUAL)), st.dictionaries(st.sampled_from(FIELDS), odd_values, max_size=2)
)
def test_odd_fields_are_answered_or_refused(it, path, fields):
    assert_answered_or_refused(it, path, fields)


@pytest.mark.parametrize("name", ["temperature", "top_p", "top_k", "seed", "stop_token_ids"])
def test_extreme_settings_do_not_harm_the_engine(it, name):
    for value in EXTREMES:
        fields = {name: [value] if name == "stop_token_ids" else value, "logprobs": 0}
        assert_answered_or_refused(it, "/v1/completions", fields)


@contextmanager
def command(*arguments, **variables):
    words = [BIN / "samestep", "serve", *arguments]
    environment = os.environ | variables
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_a_signal(long_model, number):
    flags = "--port", "0", "--served-model-name", "samestep", "--max-model-len", "30000"
    with command(long_model, *flags, SAMESTEP_API_KEY="secret") as process:
        line = process.stderr.readline()
        server = SimpleNamespace(url=re.fullmatch(r"Serving samestep at (\S+)/v1\n", line)[1])
        assert server.url.startswith("http://127.0.0.1:")
        with client_of(server, "guess") as client, pytest.raises(openai.AuthenticationError):
            chat(client)
        with client_of(server, "secret") as client:
            assert client.models.retrieve("samestep").max_model_len == 30000
            chunks = chat(client, stream=True, extra_body=ENDLESS)
            next(chunk for chunk in chunks if chunk.choices[0].delta.content)
            process.send_signal(number)
            with pytest.raises(openai.APIError, match="stopping"):
                list(chunks)
        assert (process.wait(60), process.stderr.read()) == (128 + number, "")


def test_the_command_refuses_bad_input_with_status_2(it, work, launch, tmp_path):
    cases = {
        "no model folder": [tmp_path / "absent"],
        "API key": [it.folder, "--api-key", ""],
        "unrecognised": [it.folder, "more"],
        "512": [it.folder, "--port", "0", "--max-model-len", "513"],
    }
    for words, arguments in cases.items():
        job = launch([BIN / "samestep", "serve", *arguments], work)
        assert (job.wait(), words in job.said, "Traceback" in job.said) == (2, True, False)
