//! An OTLP receiver for HTTP and gRPC on one port.

use std::collections::{HashMap, HashSet};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};

use super::{Site, eventually};

/// An HTTP status, and the gRPC code that stands for it.
type Verdict = (u16, u8);
pub const ACCEPT: Verdict = (200, 0);

type Judge = Box<dyn Fn(&[Value]) -> Verdict + Send>;

#[derive(Default)]
pub struct Received {
    /// Each as one object of its name, ids and attributes, with its resource's.
    spans: Vec<Value>,
    pub headers: HeaderMap,
    /// Their names.
    pub metrics: HashSet<String>,
    judge: Option<Judge>,
}

pub struct Collector {
    pub address: SocketAddr,
    pub received: Arc<Mutex<Received>>,
}

impl Collector {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let received = Arc::default();
        let collector = Self { address: listener.local_addr().unwrap(), received: Arc::clone(&received) };
        std::thread::spawn(move || {
            super::runtime().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                while let Ok((socket, _)) = listener.accept().await {
                    let received = Arc::clone(&received);
                    let service = hyper::service::service_fn(move |request| receive(request, Arc::clone(&received)));
                    let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
                    tokio::spawn(builder.serve_connection(TokioIo::new(socket), service).into_owned());
                }
            });
        });
        collector
    }

    pub fn receive_from(&self, site: Site, protocol: &str) -> Site {
        site.with("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", self.address))
            .with("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .with("OTEL_BSP_SCHEDULE_DELAY", 50)
    }

    /// How it answers each batch of spans from now on.
    pub fn judge(&self, judge: impl Fn(&[Value]) -> Verdict + Send + 'static) {
        self.received.lock().judge = Some(Box::new(judge));
    }

    /// By their ids. One that came several times must have been the same each time.
    pub fn spans(&self) -> HashMap<String, Value> {
        let mut spans = HashMap::new();
        for span in &self.received.lock().spans {
            assert_eq!(spans.entry(span["submeter.id"].as_str().unwrap().to_owned()).or_insert(span.clone()), span);
        }
        spans
    }

    pub fn wait_for(&self, id: &str) -> Value {
        eventually("a span", || self.received.lock().spans.iter().find(|span| span["submeter.id"] == id).cloned())
    }
}

async fn receive(
    request: Request<Incoming>,
    received: Arc<Mutex<Received>>,
) -> hyper::Result<Response<impl http_body::Body<Data = Bytes, Error = std::convert::Infallible>>> {
    let (head, body) = request.into_parts();
    let is_grpc = head.headers["content-type"] == "application/grpc";
    // gRPC frames a message with a flag and its length.
    let frame = if is_grpc { &[0; 5][..] } else { &[] };
    let body = body.collect().await?.to_bytes().split_off(frame.len());

    let mut received = received.lock();
    let mut spans = Vec::new();
    if head.uri.path().contains("metrics") {
        let scopes = ExportMetricsServiceRequest::decode(body).unwrap().resource_metrics.remove(0).scope_metrics;
        received.metrics.extend(scopes.into_iter().flat_map(|scope| scope.metrics).map(|metric| metric.name));
    } else {
        spans = decode(body);
    }
    let (status, code) = received.judge.as_ref().map_or(ACCEPT, |judge| judge(&spans));
    if (status, code) == ACCEPT {
        received.spans.extend(spans);
    }
    received.headers = head.headers;
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), u16::from(code).into())]);
    let body = Full::from(frame).with_trailers(std::future::ready(is_grpc.then_some(Ok(trailers))));
    Ok(Response::builder().status(if is_grpc { 200 } else { status }).body(body).unwrap())
}

fn decode(body: Bytes) -> Vec<Value> {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let mut spans = Vec::new();
    for batch in ExportTraceServiceRequest::decode(body).unwrap().resource_spans {
        for span in batch.scope_spans.iter().flat_map(|scope| &scope.spans) {
            let mut flat = json!({"name": span.name, "trace_id": hex(&span.trace_id), "span_id": hex(&span.span_id), "parent_span_id": hex(&span.parent_span_id)});
            for KeyValue { key, value, .. } in
                batch.resource.iter().flat_map(|own| &own.attributes).chain(&span.attributes)
            {
                flat[key] = match value.clone().unwrap().value.unwrap() {
                    any_value::Value::StringValue(text) => json!(text),
                    any_value::Value::IntValue(count) => json!(count),
                    any_value::Value::DoubleValue(number) => json!(number),
                    other => json!(format!("{other:?}")),
                };
            }
            spans.push(flat);
        }
    }
    spans
}
