//! A receipt as a span, with the GenAI conventions' attributes beside its own.

use std::time::SystemTime;

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState};
use opentelemetry::{Array, InstrumentationScope, KeyValue, Value};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

use crate::receipt::{Field, Outcome, Receipt};

pub fn span(receipt: &Receipt) -> SpanData {
    let details = &receipt.span;
    let state = details.trace_state.as_deref().and_then(|state| state.parse::<TraceState>().ok()).unwrap_or_default();
    let error = error_type(receipt);
    let own = receipt
        .fields()
        .into_iter()
        .filter_map(|(name, field)| Some(KeyValue::new(format!("submeter.{name}"), value(field?))));
    let conventional = conventions(receipt, error.as_deref())
        .into_iter()
        .filter_map(|(name, value)| Some(KeyValue::new(name, value?)));
    SpanData {
        // Sampled whatever the caller's flag: a bill cannot be.
        span_context: SpanContext::new(
            TraceId::from(receipt.trace_id),
            SpanId::from(details.span_id),
            TraceFlags::SAMPLED,
            false,
            state,
        ),
        parent_span_id: details.parent_span_id.map_or(SpanId::INVALID, SpanId::from),
        parent_span_is_remote: details.parent_span_id.is_some(),
        span_kind: SpanKind::Client,
        name: match details.requested_model.as_ref().or(receipt.model.as_ref()) {
            Some(model) => format!("{} {model}", receipt.operation).into(),
            None => receipt.operation.clone().into(),
        },
        start_time: SystemTime::try_from(receipt.started_at).unwrap_or(SystemTime::UNIX_EPOCH),
        end_time: SystemTime::try_from(receipt.ended_at).unwrap_or(SystemTime::UNIX_EPOCH),
        attributes: conventional.chain(own).collect(),
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links: SpanLinks::default(),
        status: error.map_or(Status::Unset, Status::error),
        instrumentation_scope: InstrumentationScope::builder("submeter")
            .with_version(env!("CARGO_PKG_VERSION"))
            .build(),
    }
}

/// A client that leaves is no error of the call.
fn error_type(receipt: &Receipt) -> Option<String> {
    match (receipt.outcome, receipt.http_status) {
        (Outcome::Completed | Outcome::Cancelled, _) => None,
        (_, Some(status)) if status >= 400 => Some(status.to_string()),
        (outcome, _) => Some(outcome.name().to_owned()),
    }
}

fn conventions(receipt: &Receipt, error: Option<&str>) -> [(&'static str, Option<Value>); 18] {
    let (details, tokens) = (&receipt.span, receipt.tokens);
    let text = |text: Option<&str>| text.map(|text| Value::from(text.to_owned()));
    let count = |count: Option<u64>| count.map(|count| value(Field::Count(count)));
    let reasons = details.finish_reason.clone().map(|reason| Value::Array(Array::String(vec![reason.into()])));
    [
        ("gen_ai.operation.name", text(Some(&receipt.operation))),
        ("gen_ai.provider.name", text(Some(&details.server_kind))),
        ("gen_ai.request.model", text(details.requested_model.as_deref())),
        ("gen_ai.request.stream", Some(details.streamed.into())),
        ("gen_ai.request.max_tokens", count(details.max_tokens)),
        ("gen_ai.response.id", text(details.response_id.as_deref())),
        ("gen_ai.response.model", text(receipt.model.as_deref())),
        ("gen_ai.response.finish_reasons", reasons),
        ("gen_ai.response.time_to_first_chunk", receipt.time_to_first_token.map(|seconds| seconds.to_f64().into())),
        ("gen_ai.usage.input_tokens", count(tokens.input)),
        ("gen_ai.usage.output_tokens", count(tokens.output)),
        ("gen_ai.usage.cache_read.input_tokens", count(tokens.cached)),
        ("gen_ai.usage.reasoning.output_tokens", count(tokens.reasoning)),
        // It has no currency, and backends take it for dollars.
        ("gen_ai.usage.cost", (receipt.rates.currency == "USD").then(|| receipt.price.cost().to_f64().into())),
        ("server.address", text(Some(&details.server_address))),
        ("server.port", count(Some(details.server_port.into()))),
        ("http.response.status_code", count(receipt.http_status.map(u64::from))),
        ("error.type", text(error)),
    ]
}

fn value(field: Field<'_>) -> Value {
    match field {
        Field::Count(count) => i64::try_from(count).unwrap_or(i64::MAX).into(),
        Field::Number(number) => number.to_f64().into(),
        text => text.to_string().into(),
    }
}
