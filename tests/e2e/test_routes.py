"""Whatever a server would serve is metered, and what does not run the model is not."""

import json

import pytest
from checks import assert_exact, frames, llama_cpp_work, steady
from prompts import CHAT, MESSAGES, OLLAMA_CHAT, QUESTION, RESPONSE, STREAM
from servers import MODEL

CHAT_PATH = "/v1/chat/completions"
STREAMED_CHAT = json.dumps({**CHAT, **STREAM})


def form(label, path=CHAT_PATH, body=STREAMED_CHAT, content_type="application/json"):
    return pytest.param(path, body, {"content-type": content_type} if content_type else {}, id=label)


FORMS_OF_BOTH = [
    form("encoded-letter", path="/v1/chat/%63ompletions"),
    form("encoded-slashes", path="/v1%2Fchat%2Fcompletions"),
    form("query", path=f"{CHAT_PATH}?next=/tokenize"),
    form("no-content-type", content_type=None),
    form("plain-text", content_type="text/plain"),
    form("urlencoded", content_type="application/x-www-form-urlencoded"),
    form("key-case", body=json.dumps({**CHAT, "STREAM": True})),
    form("escaped-key", body=STREAMED_CHAT.replace('"stream"', r'"\u0073tream"')),
    form("duplicate-key", body='{"stream": false, ' + STREAMED_CHAT[1:]),
    form("usage-declined", body=json.dumps({**CHAT, **STREAM, "stream_options": {"include_usage": False}})),
]
FORMS_OF_LLAMA_CPP = [
    form("chat-alias", path="/chat/completions"),
    form("responses-alias", path="/responses", body=json.dumps({**RESPONSE, **STREAM})),
    form("timings-declined", body=json.dumps({**CHAT, **STREAM, "timings_per_token": False})),
]
FORMS_OF_OLLAMA = [
    form("multipart", content_type="multipart/form-data"),
    form("text-after-json", body=STREAMED_CHAT + " and more"),
    form("usage-key-case", body=json.dumps({**CHAT, **STREAM, "Stream_Options": {"Include_Usage": False}})),
    form("redirected", path="/v1/chat/completions/"),
    form("native-encoded", path="/api/%63hat", body=json.dumps(OLLAMA_CHAT)),
    form("native-key-case", path="/api/chat", body=json.dumps({key.upper(): OLLAMA_CHAT[key] for key in OLLAMA_CHAT})),
]


def shape(response):
    """The keys of each frame."""
    return response.status_code, [list(frame) for frame in frames(response.text)]


@pytest.mark.parametrize("server", ["llama_cpp"], indirect=True)
@pytest.mark.parametrize(("path", "body", "headers"), FORMS_OF_BOTH + FORMS_OF_LLAMA_CPP)
def test_every_form_that_llama_cpp_serves_is_counted(server, meter, http, path, body, headers):
    direct = http.post(server.url + path, content=body, headers=headers)
    metered, work = llama_cpp_work(server, lambda: http.post(meter.url + path, content=body, headers=headers))

    assert shape(metered) == shape(direct)
    assert_exact(meter.new_receipt(), work)


@pytest.mark.parametrize("server", ["ollama"], indirect=True)
@pytest.mark.parametrize(("path", "body", "headers"), FORMS_OF_BOTH + FORMS_OF_OLLAMA)
def test_every_form_that_ollama_serves_is_counted(server, meter, http, path, body, headers):
    usage = http.post(server.url + CHAT_PATH, json=CHAT).json()["usage"]
    direct, metered = (
        http.post(url + path, content=body, headers=headers, follow_redirects=True) for url in (server.url, meter.url)
    )

    assert shape(metered) == shape(direct)
    *redirects, receipt = meter.new_receipts()
    assert [redirect["energy_joules"] for redirect in redirects] == [0] * len(direct.history)
    assert_exact(receipt, (usage["prompt_tokens"], usage["completion_tokens"]))


@pytest.mark.parametrize("server", ["llama_cpp", "ollama"], indirect=True)
def test_a_chunked_request_for_a_foreign_host_is_counted(server, meter, http):
    # Ollama refuses a Host that is not its own, so submeter must rewrite it.
    body = json.dumps(CHAT).encode()
    response = http.post(meter.url + CHAT_PATH, content=iter([body[:9], body[9:]]), headers={"host": "llm.example"})

    usage = response.json()["usage"]
    assert_exact(meter.new_receipt(), (usage["prompt_tokens"], usage["completion_tokens"]))


FREE_ROUTES = [
    ("llama_cpp", "/v1/models", None),
    ("llama_cpp", "/health", None),
    ("llama_cpp", "/props", None),
    ("llama_cpp", "/tokenize", {"content": QUESTION}),
    ("llama_cpp", "/detokenize", {"tokens": [100, 200]}),
    ("llama_cpp", "/apply-template", {"messages": MESSAGES}),
    ("llama_cpp", "/v1/messages/count_tokens", CHAT),
    ("ollama", "/", None),
    ("ollama", "/v1/models", None),
    ("ollama", "/api/tags", None),
    ("ollama", "/api/version", None),
]


@pytest.mark.parametrize(("server", "path", "body"), FREE_ROUTES, indirect=["server"])
def test_a_route_that_does_not_run_the_model_has_no_receipt(server, meter, http, path, body):
    direct, metered = (
        http.request("POST" if body else "GET", url + path, json=body) for url in (server.url, meter.url)
    )

    assert (direct.status_code, metered.status_code) == (200, 200)
    assert steady(metered.text) == steady(direct.text)
    assert "x-submeter-id" not in metered.headers
    assert meter.new_receipts() == []


@pytest.mark.parametrize("server", ["ollama"], indirect=True)
def test_showing_a_model_has_no_receipt(server, meter, http):
    direct, metered = (http.post(f"{url}/api/show", json={"model": MODEL}) for url in (server.url, meter.url))

    # Ollama lists the model's parameters in a new order each time, so the bodies differ.
    assert metered.json()["model_info"] == direct.json()["model_info"]
    assert meter.new_receipts() == []
