"""Real SDKs get the same results with submeter as without, and the receipt has the counts that they show.

Each call takes a base URL, and gives what a program would use of the answer, and the input and output tokens.
"""

import json

import anthropic
import langchain_openai
import ollama as ollama_sdk
import openai
import pytest
from checks import assert_exact, both_ways, llama_cpp_work
from prompts import (
    CHAT,
    COMPLETION,
    EMBEDDING,
    MESSAGES,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    QUESTION,
    RESPONSE,
    STREAM,
    STREAM_WITH_USAGE,
    TEXTS,
    TOOL_CALL,
    repeating,
)
from servers import EMBEDDING_MODEL, MODEL

# A retry would hide a fault, and get a second receipt.
CLIENT = {"api_key": "unused", "max_retries": 0}
ANTHROPIC_MESSAGE = {"model": MODEL, "messages": MESSAGES, "max_tokens": 6, "extra_body": {"temperature": 0}}


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", **CLIENT)


def openai_counts(usage):
    return usage.prompt_tokens, usage.completion_tokens


def openai_chat(url):
    answer = openai_client(url).chat.completions.create(**CHAT)
    return answer.choices[0].message.content, openai_counts(answer.usage)


def openai_chat_stream(url):
    *chunks, last = openai_client(url).chat.completions.create(**CHAT, **STREAM_WITH_USAGE)
    return [chunk.choices for chunk in chunks], openai_counts(last.usage)


def weather_call(choice):
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("get_weather", "tool_calls")
    return json.loads(call.function.arguments)


def openai_tool_call(url):
    answer = openai_client(url).chat.completions.create(**TOOL_CALL)
    return weather_call(answer.choices[0]), openai_counts(answer.usage)


def openai_tool_call_stream(url):
    with openai_client(url).chat.completions.stream(**TOOL_CALL, stream_options={"include_usage": True}) as stream:
        answer = stream.get_final_completion()
    return weather_call(answer.choices[0]), openai_counts(answer.usage)


def openai_completion(url):
    answer = openai_client(url).completions.create(**COMPLETION)
    return answer.choices[0].text, openai_counts(answer.usage)


def openai_completion_stream(url):
    chunks = list(openai_client(url).completions.create(**COMPLETION, **STREAM_WITH_USAGE))
    return [chunk.choices for chunk in chunks], openai_counts(chunks[-1].usage)


def openai_response(url):
    answer = openai_client(url).responses.create(**RESPONSE)
    return answer.output_text, (answer.usage.input_tokens, answer.usage.output_tokens)


def openai_response_stream(url):
    events = list(openai_client(url).responses.create(**RESPONSE, **STREAM))
    usage = events[-1].response.usage
    return [(event.type, getattr(event, "delta", None)) for event in events], (usage.input_tokens, usage.output_tokens)


def openai_embeddings(url):
    answer = openai_client(url).embeddings.create(**EMBEDDING)
    return [item.embedding for item in answer.data], (answer.usage.prompt_tokens, 0)


def anthropic_result(message):
    usage = message.usage
    return message.content[0].text, (usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens)


def anthropic_message(url):
    return anthropic_result(anthropic.Anthropic(base_url=url, **CLIENT).messages.create(**ANTHROPIC_MESSAGE))


def anthropic_message_stream(url):
    with anthropic.Anthropic(base_url=url, **CLIENT).messages.stream(**ANTHROPIC_MESSAGE) as stream:
        return anthropic_result(stream.get_final_message())


def langchain_model(url):
    # It sends max_tokens under a newer name, which Ollama ignores.
    limit = {"max_tokens": 6}
    return langchain_openai.ChatOpenAI(base_url=f"{url}/v1", model=MODEL, temperature=0, extra_body=limit, **CLIENT)


def langchain_result(message):
    return message.content, (message.usage_metadata["input_tokens"], message.usage_metadata["output_tokens"])


def langchain_invoke(url):
    return langchain_result(langchain_model(url).invoke(QUESTION))


def langchain_stream(url):
    first, *rest = langchain_model(url).stream(QUESTION, stream_usage=True)
    return langchain_result(sum(rest, first))


def ollama_chat(url):
    answer = ollama_sdk.Client(url).chat(**OLLAMA_CHAT)
    return answer.message.content, (answer.prompt_eval_count, answer.eval_count)


def ollama_chat_stream(url):
    parts = list(ollama_sdk.Client(url).chat(**OLLAMA_CHAT, **STREAM))
    return [part.message for part in parts], (parts[-1].prompt_eval_count, parts[-1].eval_count)


def ollama_generate(url):
    answer = ollama_sdk.Client(url).generate(**OLLAMA_GENERATE)
    return answer.response, (answer.prompt_eval_count, answer.eval_count)


def ollama_generate_stream(url):
    parts = list(ollama_sdk.Client(url).generate(**OLLAMA_GENERATE, **STREAM))
    return [part.response for part in parts], (parts[-1].prompt_eval_count, parts[-1].eval_count)


def ollama_embed(url):
    answer = ollama_sdk.Client(url).embed(**EMBEDDING)
    return answer.embeddings, (answer.prompt_eval_count, 0)


ON_BOTH_SERVERS = [
    openai_chat,
    openai_chat_stream,
    openai_tool_call,
    openai_tool_call_stream,
    openai_completion,
    openai_completion_stream,
    openai_response,
    openai_response_stream,
    anthropic_message,
    anthropic_message_stream,
    langchain_invoke,
    langchain_stream,
]
ON_OLLAMA = [openai_embeddings, ollama_chat, ollama_chat_stream, ollama_generate, ollama_generate_stream, ollama_embed]
CALLS = [
    *[("llama_cpp", call) for call in ON_BOTH_SERVERS],
    ("llama_cpp_embeddings", openai_embeddings),
    *[("ollama", call) for call in ON_BOTH_SERVERS + ON_OLLAMA],
]


@pytest.mark.parametrize(("server", "call"), CALLS, indirect=["server"])
def test_an_sdk_gets_the_same_result_and_the_receipt_has_its_counts(server, meter, call):
    direct, metered = both_ways(server, meter, call)

    result, counts = direct
    assert result
    assert metered == direct
    assert_exact(meter.new_receipt(), counts)


@pytest.mark.parametrize("server", ["llama_cpp_embeddings", "ollama"], indirect=True)
def test_langchain_gets_the_same_embeddings(server, meter):
    def embed(url):
        # Checking the length would download OpenAI's tokeniser, and send its tokens in place of text.
        settings = {"base_url": f"{url}/v1", "model": EMBEDDING_MODEL, "check_embedding_ctx_length": False}
        return langchain_openai.OpenAIEmbeddings(**settings, **CLIENT).embed_documents(TEXTS)

    direct, metered = both_ways(server, meter, embed)

    assert len(direct) == len(TEXTS)
    assert metered == direct
    assert_exact(meter.new_receipt(), openai_embeddings(server.url)[1])


@pytest.mark.parametrize("server", ["llama_cpp", "ollama"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
def test_an_inline_receipt_reaches_the_openai_sdk(server, meter, stream):
    headers = {"x-submeter-receipt": "inline"}
    answer = openai_client(meter.url).chat.completions.create(**CHAT, stream=stream, extra_headers=headers)
    last = list(answer)[-1] if stream else answer

    receipt = meter.new_receipt()
    assert last.submeter == receipt
    assert_exact(receipt, openai_counts(last.usage))


SEVERAL_CHOICES = [
    pytest.param({"prompt": TEXTS[0], "n": 2}, id="n"),
    pytest.param({"prompt": TEXTS}, id="prompts"),
    pytest.param({"prompt": TEXTS, "n": 2}, id="prompts-and-n"),
]


def texts_by_choice(url, request, stream):
    answer = openai_client(url).completions.create(model=MODEL, **request, **repeating(" blue", 6), stream=stream)
    texts = {}
    for part in answer if stream else [answer]:
        for choice in part.choices:
            texts[choice.index] = texts.get(choice.index, "") + choice.text
    return texts


@pytest.mark.parametrize("server", ["llama_cpp"], indirect=True)
@pytest.mark.parametrize("choices", SEVERAL_CHOICES)
def test_streamed_choices_are_summed_and_each_prompt_is_counted_once(server, meter, http, choices):
    direct = texts_by_choice(server.url, choices, stream=True)
    metered, (_, written) = llama_cpp_work(server, lambda: texts_by_choice(meter.url, choices, stream=True))

    assert metered == direct
    assert written == 6 * len(direct) > 6
    prompts = choices["prompt"] if isinstance(choices["prompt"], list) else [choices["prompt"]]
    tokens = [http.post(f"{server.url}/tokenize", json={"content": prompt}).json()["tokens"] for prompt in prompts]
    assert_exact(meter.new_receipt(), (sum(map(len, tokens)), written))


@pytest.mark.parametrize("server", ["llama_cpp"], indirect=True)
@pytest.mark.parametrize("choices", SEVERAL_CHOICES)
def test_choices_that_llama_cpp_leaves_out_of_its_usage_are_estimated(server, meter, choices):
    direct = texts_by_choice(server.url, choices, stream=False)
    metered, (_, written) = llama_cpp_work(server, lambda: texts_by_choice(meter.url, choices, stream=False))

    assert metered == direct
    assert written == 6 * len(direct) > 6
    receipt = meter.new_receipt()
    assert receipt["token_source"] == "estimate"
    assert receipt["output_tokens"] == pytest.approx(written, rel=0.25)


@pytest.mark.parametrize("server", ["llama_cpp"], indirect=True)
def test_two_streamed_chat_choices_are_summed(server, meter):
    def chat(url):
        request = {**CHAT, **STREAM_WITH_USAGE, **repeating(" blue", 6), "n": 2}
        chunks = list(openai_client(url).chat.completions.create(**request))
        pieces = sorted((choice.index, choice.delta.content or "") for chunk in chunks for choice in chunk.choices)
        return pieces, [openai_counts(chunk.usage) for chunk in chunks if chunk.usage]

    direct, metered = both_ways(server, meter, chat)

    assert metered == direct
    (prompt_tokens, first), (_, second) = direct[1]
    assert_exact(meter.new_receipt(), (prompt_tokens, first + second))


@pytest.mark.parametrize("server", ["ollama"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
def test_ollama_ignores_n_and_so_does_the_receipt(server, meter, stream):
    answer = openai_client(meter.url).chat.completions.create(**CHAT, n=2, **(STREAM_WITH_USAGE if stream else {}))
    parts = list(answer) if stream else [answer]

    assert {choice.index for part in parts for choice in part.choices} == {0}
    assert_exact(meter.new_receipt(), openai_counts(parts[-1].usage))
