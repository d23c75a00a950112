use serde_json::json;

use crate::support::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";

#[test]
fn a_span_has_the_receipts_figures_and_the_callers_parent_over_http_and_grpc() {
    for protocol in ["http/protobuf", "grpc"] {
        let (server, collector) = (Server::start("vllm"), Collector::start());
        let submeter = collector.receive_from(Site::new(""), protocol).serve(&server.url());
        // The caller's flag says not to sample.
        let traceparent = format!("00-{TRACE}-{PARENT}-00");
        let mut client = submeter.post(CHAT, &[&format!("traceparent: {traceparent}")], WHOLE);
        let mut served = server.next();
        assert_eq!(served.request.header("traceparent"), Some(traceparent.as_str()));
        served.json(200, ANSWER);
        let span = collector.wait_for(client.response().id());

        assert_has(
            &span,
            json!({"name": "chat m", "trace_id": TRACE, "parent_span_id": PARENT, "service.name": "submeter"}),
        );
        assert_has(
            &span,
            json!({"gen_ai.operation.name": "chat", "gen_ai.response.id": "a1", "gen_ai.usage.input_tokens": 9}),
        );
        let receipt = submeter.only_receipt();
        assert_eq!(span["gen_ai.usage.cost"], receipt["cost"]);
        for (name, value) in receipt.as_object().unwrap().iter().filter(|(name, _)| *name != "sequence") {
            let sent = &span[format!("submeter.{name}")];
            let as_json = sent.as_str().and_then(|text| serde_json::from_str(text).ok());
            let is_same_number = value.is_number() && sent.as_f64() == value.as_f64();
            assert!(sent == value || is_same_number || as_json.as_ref() == Some(value), "{name}: {sent} for {value}");
        }
    }
}

#[test]
fn a_cost_in_another_currency_is_not_passed_off_as_dollars() {
    let (server, collector) = (Server::start("vllm"), Collector::start());
    let submeter = collector.receive_from(Site::new("cost.currency = 'EUR'"), "grpc").serve(&server.url());
    let span = collector.wait_for(ask(&server, &submeter, &[]).id());
    assert_eq!((span.get("gen_ai.usage.cost"), &span["submeter.currency"]), (None, &json!("EUR")));
}
