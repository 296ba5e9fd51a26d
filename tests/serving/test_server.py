"""The server on loopback, through the openai client."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest

import mtf_embed
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.serving import batcher
from mtf_embed.serving.choices import ChoiceFactory
from mtf_embed.serving.detokenizer import Detokenizer
from mtf_embed.serving.protocol import CompletionRequest

GREEDY = {"temperature": 0, "max_tokens": 8}


@contextlib.contextmanager
def start_server(directory, *flags, **options):
    """Yields the port."""
    command = [sys.executable, "-m", "mtf_embed", "serve", f"--model_dir={directory}", "--port=0"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True, **options) as job:
        try:
            yield int(next(filter(None, (re.search(r"port (\d+)", x) for x in job.stderr)))[1])
        finally:
            job.terminate()


@pytest.fixture(scope="module")
def port(language_model_dir):
    with start_server(language_model_dir) as port:
        yield port


def connect(port, api_key="unused"):
    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=api_key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    (model,) = client.models.list()
    return lambda prompt, **options: client.completions.create(
        model=model.id, prompt=prompt, **options
    )


def post(port, path, body, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(
            "POST",
            path,
            body if isinstance(body, bytes) else json.dumps(body),
            {"Content-Type": "application/json"} | headers,
        )
        response = connection.getresponse()
        return response.status, json.load(response)


def test_completions_equal_generate(port, language_model):
    complete = connect(port)
    response = complete(["the old cat", "the old dog "], **GREEDY)
    assert [(x.text, x.finish_reason) for x in response.choices] == [
        (" meows.", "stop"),
        ("barks.", "stop"),
    ]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (6, 6)
    choices = complete("the", n=3, temperature=3, seed=5, max_tokens=30).choices
    assert [x.text.lstrip() for x in choices] == language_model.generate(["the"] * 3, 30, 3, seed=5)
    (choice,) = complete("the old cat", **GREEDY, stop="ows").choices
    assert (choice.text, choice.finish_reason) == (" me", "stop")
    assert complete("the old cat", temperature=0, max_tokens=1).choices[0].finish_reason == "length"


def test_echo_and_logprobs_equal_score_and_predict(port, language_model):
    (choice,) = connect(port)("the  old cow", echo=True, logprobs=2, **GREEDY).choices
    assert choice.text == "the  old cow moos."
    assert choice.logprobs.tokens == ["the", "  old", " cow", " moos", ".", "\n"]
    assert choice.logprobs.text_offset == [0, 3, 8, 12, 17, 18]
    assert choice.logprobs.token_logprobs == pytest.approx(
        language_model.score([choice.text])[0]["token_log_probs"], abs=1e-5
    )
    expected = {
        x["token"]: x["log_prob"] for x in language_model.predict_next_tokens(["the old"], 17)[0]
    }
    kept = [*list(expected)[:2], "cow"]
    assert choice.logprobs.top_logprobs[2] == pytest.approx(
        {x: expected[x] for x in kept}, abs=1e-5
    )


def test_requests_of_an_evaluation_harness_give_the_score(port, language_model):
    ids, end = (
        post(port, "/tokenize", {"prompt": x})[1]["tokens"] for x in ("the old cow moos", "\n")
    )
    assert post(port, "/detokenize", {"tokens": ids + end}) == (
        200,
        {"prompt": "the old cow moos\n"},
    )
    (choice,) = connect(port)(
        [end + ids], echo=True, logprobs=1, max_tokens=1, temperature=0
    ).choices
    start, *values, _ = choice.logprobs.token_logprobs
    assert start is None
    assert sum(values) == pytest.approx(
        language_model.score(["the old cow moos"], include_eos=False)[0]["log_prob"], 1e-5
    )
    is_greedy = [
        x == max(top.values())
        for x, top in zip(values, choice.logprobs.top_logprobs[1:], strict=False)
    ]
    assert is_greedy[2:] == [False, True]


def test_stream_adds_up_to_the_response(port):
    complete = connect(port)
    options = {
        "temperature": 3,
        "seed": 2,
        "max_tokens": 30,
        "logprobs": 0,
        "stop": ["x y z"],
        "extra_body": {"min_tokens": 20},
    }
    (expected,) = complete("the", **options).choices
    *chunks, last = complete("the", **options, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > 2 and "".join(x.text for x in choices) == expected.text
    assert [x for choice in choices for x in choice.logprobs.token_logprobs] == pytest.approx(
        expected.logprobs.token_logprobs, abs=1e-4
    )
    assert last.usage.completion_tokens == len(expected.logprobs.tokens)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"prompt": "a", "max_tokens": 5000}, 400, "max_tokens.* 4096"),
        ({"prompt": "a " * 70_000}, 400, "70000 tokens, but the limit is 65536"),
        ({"prompt": ["a"] * 200, "n": 2}, 400, "limit is 256"),
        ({"prompt": [3, 99]}, 400, "from 1 to 16"),
        ({"prompt": "\ud800"}, 400, "text|unicode"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "frequency_penalty": 1.0}, 400, "frequency_penalty"),
        ({"prompt": "a", "max_token": 1}, 400, "max_token"),
        ({"prompt": "a", "model": "other"}, 404, "other"),
        (b"{", 400, "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_refused_and_harms_no_other(body, status, message, port):
    bodies = [{"prompt": "the old cat", **GREEDY}, body] * 3
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda x: post(port, "/v1/completions", x), bodies))
    assert [x["choices"][0]["text"] for _, x in responses[::2]] == [" meows."] * 3
    assert all(
        code == status and re.search(message, x["error"]["message"]) for code, x in responses[1::2]
    )


def test_oversized_request_is_refused_before_its_body_arrives(port):
    status, response = post(port, "/v1/completions", b"", **{"Content-Length": str(2**30)})
    assert (status, "limit is 1048576" in response["error"]["message"]) == (413, True)


@pytest.mark.parametrize("headers", [{"Host": "example.test"}, {"Origin": "http://example.test"}])
def test_web_page_is_refused_without_an_api_key(headers, port):
    assert post(port, "/v1/completions", {"prompt": "the"}, **headers)[0] == 403


def test_other_address_needs_an_api_key(language_model_dir, monkeypatch):
    monkeypatch.delenv("MTF_EMBED_API_KEY", raising=False)
    with (
        mock.patch("socket.create_server", side_effect=AssertionError),
        pytest.raises(mtf_embed.UsageError, match="MTF_EMBED_API_KEY must be set"),
    ):
        mtf_embed.serve(language_model_dir, "0.0.0.0")


def test_api_key_is_checked_and_a_translator_is_served(translator_dir, monkeypatch):
    monkeypatch.setenv("MTF_EMBED_API_KEY", "secret")
    with start_server(translator_dir) as port:
        with pytest.raises(openai.AuthenticationError):
            connect(port, "wrong")
        (choice,) = connect(port, "secret")("one two", logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("eins zwei", ["eins", " zwei", "\n"])


def test_concurrent_requests_share_a_batch_and_a_failure_stays_with_its_request(
    language_model, monkeypatch
):
    monkeypatch.setattr(batcher, "_ARRIVAL_SECONDS", 0.5)
    monkeypatch.setattr(batcher, "_MAX_WAIT_SECONDS", 5)
    factory, run_rows, sizes, results = ChoiceFactory(language_model), BatchRunner.run_rows, [], {}

    def fail_on_long_prompt(runner, rows, **options):
        sizes.append(len(rows))
        assert all(len(row["inputs"]) < 5 for row in rows)
        return run_rows(runner, rows, **options)

    monkeypatch.setattr(BatchRunner, "run_rows", fail_on_long_prompt)
    prompts, finished = (
        ["the old cat", "the the the the", "the old dog", "the"],
        threading.Semaphore(0),
    )
    with contextlib.closing(batcher.Batcher(language_model)) as worker:
        for prompt in prompts:
            (choice,) = factory.create_choices(CompletionRequest(prompt=prompt, **GREEDY))
            choice.is_cancelled = prompt == "the"
            worker.submit(
                [choice], lambda x, key=prompt: (results.update({key: x}), finished.release())
            )
        assert all(finished.acquire(timeout=60) for _ in range(3))
    assert [size for size in sizes if size] == [3, 1, 1, 1]
    assert isinstance(results.pop(prompts[1]), AssertionError)
    assert [x["text"] for x in results.values()] == [" meows.", " barks."]


def test_detokenizer_holds_back_the_bytes_of_a_word():
    vocabulary = mtf_embed.WordVocabulary.build({"a": 2}, 2, None, True, True)
    detokenizer = Detokenizer(
        vocabulary, frozenset(vocabulary.list_byte_ids()), vocabulary.encode("a")
    )
    texts = [detokenizer.push(id_) for id_ in vocabulary.encode("語x¿ a")]
    assert [text for text in texts if text] == [" 語x", "¿", " a"]


def test_stream_holds_back_the_start_of_a_stop_string(port):
    complete, options = (
        connect(port),
        {"temperature": 5, "seed": 1, "extra_body": {"min_tokens": 9}},
    )
    (choice,) = complete("the", **options, logprobs=0).choices
    # The first round ends inside the stop string.
    kept, stop = ("".join(x) for x in (choice.logprobs.tokens[:3], choice.logprobs.tokens[3:6]))
    chunks = complete("the", **options, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == kept
