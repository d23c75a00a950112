"""Servers that start late, share a process, or load a model."""

import pytest
import servers
from checks import assert_exact, frames, llama_cpp_work
from process import free_ports, wait_for
from prompts import CHAT, EMBEDDING, OLLAMA_CHAT, STREAM
from servers import EMBEDDING_MODEL, MODEL

ACCOUNTS = ["request", "idle", "loading", "unattributed", "adjustment"]
# The meter's resolution. The slice in which a load ends is shared with the request's own work.
SLICE_SECONDS = 0.25


def closed_books(meter):
    """Stopping posts the last reading."""
    assert meter.process.stop() == 0
    totals = meter.report()["totals"]
    microjoules = {account: round(totals[f"{account}_joules"] * 1e6) for account in [*ACCOUNTS, "metered"]}
    assert microjoules.pop("metered") == sum(microjoules.values())
    return totals


def unload(server, http):
    http.post(f"{server.url}/api/generate", json={"model": MODEL, "keep_alive": 0}).raise_for_status()
    wait_for("Ollama to unload", lambda: f"{MODEL}:" not in http.get(f"{server.url}/api/ps").text)


def test_a_server_that_starts_after_submeter_is_recognised(serve, http, tmp_path):
    (port,) = free_ports(1)
    meter = serve(only=f"http://127.0.0.1:{port}")
    chat_url, ready_url = f"{meter.url}/v1/chat/completions", f"{meter.admin_url}/readyz"

    assert http.get(ready_url).status_code == 503
    assert http.post(chat_url, json=CHAT).status_code == 502
    refused = meter.new_receipt()
    assert (refused["outcome"], refused["energy_joules"]) == ("failed", 0)

    with servers.llama_cpp(tmp_path, port=port) as server:
        response, work = llama_cpp_work(server, lambda: http.post(chat_url, json={**CHAT, **STREAM}))
        assert http.get(ready_url).status_code == 200

    assert_exact(meter.new_receipt(), work)
    # An unknown server is asked for usage, which would take llama.cpp's timings off its last frame.
    assert "timings" in frames(response.text)[-1]
    assert "server kind: llama.cpp" in meter.process.log()


def test_several_servers_share_one_process_and_one_ledger(serve, http, llama_cpp, llama_cpp_embeddings, ollama):
    meter = serve(chat=llama_cpp.url, embeddings=llama_cpp_embeddings.url, ollama=ollama.url)
    requests = [
        ("chat", MODEL, "/v1/chat/completions", CHAT),
        ("embeddings", EMBEDDING_MODEL, "/v1/embeddings", EMBEDDING),
        ("ollama", MODEL, "/v1/chat/completions", CHAT),
    ]
    joules = 0
    for upstream, model, path, body in requests:
        usage = http.post(meter.urls[upstream] + path, json=body).json()["usage"]

        receipt = meter.new_receipt()
        assert (receipt["upstream"], receipt["model"]) == (upstream, model)
        assert_exact(receipt, (usage["prompt_tokens"], usage.get("completion_tokens", 0)))
        joules += receipt["energy_joules"]

    totals = closed_books(meter)
    assert (totals["requests"], totals["request_joules"]) == (3, pytest.approx(joules))


@pytest.mark.parametrize("server", ["ollama"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
def test_loading_a_model_is_overhead_and_not_the_requests(server, meter, http, stream):
    unload(server, http)

    last = frames(http.post(f"{meter.url}/api/chat", json={**OLLAMA_CHAT, "stream": stream}).text)[-1]

    receipt, totals, load_seconds = meter.new_receipt(), closed_books(meter), last["load_duration"] / 1e9
    assert_exact(receipt, (last["prompt_eval_count"], last["eval_count"]))
    assert totals["loading_joules"] > 0
    assert load_seconds - SLICE_SECONDS <= totals["loading_seconds"] <= load_seconds + 1e-5
    assert receipt["busy_seconds"] + totals["loading_seconds"] <= receipt["duration_seconds"] + 1e-3


@pytest.mark.parametrize("server", ["ollama"], indirect=True)
def test_preloading_a_model_is_overhead(server, meter, http):
    unload(server, http)

    # This reply has no load_duration.
    assert http.post(f"{meter.url}/api/generate", json={"model": MODEL}).json()["done_reason"] == "load"

    receipt, totals = meter.new_receipt(), closed_books(meter)
    assert (receipt["input_tokens"], receipt["output_tokens"]) == (0, 0)
    assert totals["loading_seconds"] == pytest.approx(receipt["duration_seconds"], rel=0.1)
