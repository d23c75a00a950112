"""Four requests in one batch each get their own frames and their own counts."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from checks import assert_exact, llama_cpp_work, steady
from process import wait_for
from prompts import CHAT, repeating

# Each has its own lengths, so that receipts cannot be swapped unnoticed.
WORDS = {" red": 8, " green": 12, " blue": 16, " white": 20}


def ask(url, word, stream):
    """Gives the receipt's id, every object that the SDK yields, and llama.cpp's own counts."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": "Say" + word * WORDS[word]}]
    request = {**CHAT, "messages": messages, **repeating(word, WORDS[word]), "stream": stream}
    response = client.chat.completions.with_raw_response.create(**request)
    parts = list(response.parse()) if stream else [response.parse()]
    timings = parts[-1].timings
    seen = [steady(part.to_json(indent=None)) for part in parts]
    return response.headers.get("x-submeter-id"), seen, (timings["prompt_n"], timings["predicted_n"])


@pytest.mark.parametrize("server", ["llama_cpp"], indirect=True)
@pytest.mark.parametrize("streams", [[False] * 4, [True] * 4, [False, True] * 2], ids=["whole", "streamed", "mixed"])
def test_four_requests_at_once(server, meter, http, streams):
    def ask_all_through_submeter():
        with server.process.frozen():
            answers = pool.map(ask, [meter.url] * 4, WORDS, streams)
            wait_for("four requests in flight", lambda: meter.requests_in_flight() == 4)
        return list(answers)

    # submeter must have recognised the server before that is frozen.
    assert http.get(f"{meter.admin_url}/readyz").status_code == 200
    with ThreadPoolExecutor(4) as pool:
        direct = list(pool.map(ask, [server.url] * 4, WORDS, streams))
        metered, server_totals = llama_cpp_work(server, ask_all_through_submeter)

    receipts = {receipt["id"]: receipt for receipt in meter.new_receipts()}
    assert len(receipts) == 4
    for (_, direct_frames, counts), (receipt_id, metered_frames, _) in zip(direct, metered, strict=True):
        assert metered_frames == direct_frames
        assert_exact(receipts[receipt_id], counts)
    totals = meter.report()["totals"]
    assert (totals["input_tokens"], totals["output_tokens"]) == server_totals
    assert totals["output_tokens"] == sum(WORDS.values())
