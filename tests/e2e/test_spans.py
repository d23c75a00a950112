"""A real OTLP receiver decodes each receipt as a span in the caller's trace."""

import json

import openai
import otlp
import pytest
from checks import HEADER_FIELDS, RECEIPT_COMMENT, header_figures
from process import wait_for
from prompts import CHAT, QUESTION

TRACE_ID = "5c0ffee0000000000000000000000001"
PARENT_IDS = ["00000000000000a1", "00000000000000b2"]


@pytest.fixture
def collector(tmp_path):
    with otlp.collector(tmp_path) as running:
        yield running


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_spans_have_the_figures_that_the_client_saw(llama_cpp, serve, collector, protocol):
    variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints[protocol]}
    meter = serve(variables, only=llama_cpp.url)
    completions = openai.OpenAI(base_url=f"{meter.url}/v1", api_key="unused", max_retries=0).chat.completions

    whole = completions.with_raw_response.create(
        **CHAT, extra_headers={"traceparent": f"00-{TRACE_ID}-{PARENT_IDS[0]}-01"}
    )
    # This caller does not sample, and its request must still be billed.
    with completions.with_streaming_response.create(
        **CHAT, stream=True, extra_headers={"traceparent": f"00-{TRACE_ID}-{PARENT_IDS[1]}-00"}
    ) as stream:
        comment = json.loads(RECEIPT_COMMENT.search(stream.text())[1])

    def calls():
        return [span for span in collector.spans() if "submeter.tenant" in span]

    wait_for("two spans", lambda: len(calls()) >= 2)

    usage = whole.parse().usage
    seen = [header_figures(whole.headers), {field: comment[field] for field in HEADER_FIELDS}]
    for span, figures, parent_id in zip(calls(), seen, PARENT_IDS, strict=True):
        assert (span["Name"], span["Trace ID"], span["Parent ID"]) == ("chat smollm2", TRACE_ID, parent_id)
        assert {field: span[f"submeter.{field}"] for field in HEADER_FIELDS} == figures
        assert span["gen_ai.usage.input_tokens"] == figures["input_tokens"] == usage.prompt_tokens
        assert span["gen_ai.usage.output_tokens"] == figures["output_tokens"] == usage.completion_tokens
        assert span["gen_ai.usage.cost"] == figures["cost"] > 0
    assert QUESTION not in collector.process.log()
