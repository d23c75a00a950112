//! Sends each receipt as a span over OTLP.
//!
//! Spans are read from the ledger behind a cursor, since the SDK's batch processor drops them when its queue
//! fills or an export fails.

mod span;

use std::path::Path;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SpanExporter as _;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::http_client::{TlsError, Url, connector};
use crate::ledger::{Filter, Ledger, LedgerError, Reader, State};

const BATCH: u32 = 256;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    #[error("the OTLP protocol {0:?} is not supported; set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc")]
    Protocol(String),
    #[error("cannot export spans: {0}; check the OTEL_EXPORTER_OTLP_* variables")]
    Exporter(String),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Ledger(#[from] LedgerError),
}

/// Where the standard variables say to send spans.
pub struct Destination {
    pub endpoint: Url,
    pub is_grpc: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn otlp_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn milliseconds(value: Option<String>, default: u64) -> Duration {
    Duration::from_millis(value.and_then(|value| value.parse().ok()).filter(|value| *value > 0).unwrap_or(default))
}

impl Destination {
    pub fn from_environment() -> Result<Option<Self>, TelemetryError> {
        let is = |name, value: &str| variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
        let is_on = !is("OTEL_SDK_DISABLED", "true") && !is("OTEL_TRACES_EXPORTER", "none");
        let Some(typed) = otlp_variable("ENDPOINT").filter(|_| is_on) else { return Ok(None) };
        let is_grpc = match otlp_variable("PROTOCOL").map(|protocol| protocol.to_ascii_lowercase()).as_deref() {
            None | Some("http/protobuf") => false,
            Some("grpc") => true,
            Some(other) => return Err(TelemetryError::Protocol(other.to_owned())),
        };
        // For gRPC, the specification reads an address without a scheme as one with TLS.
        let is_secure = is_grpc && !otlp_variable("INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let whole = match typed.contains("://") {
            true => typed,
            false if is_grpc => format!("{}://{typed}", if is_secure { "https" } else { "http" }),
            false => return Err(TelemetryError::Exporter(format!("the endpoint {typed:?} lacks http:// or https://"))),
        };
        Ok(Some(Self { endpoint: whole.parse().map_err(TelemetryError::Exporter)?, is_grpc }))
    }

    /// The exporter reads the endpoint, headers and compression from the variables itself.
    fn exporter(&self, instance: String) -> Result<SpanExporter, TelemetryError> {
        let built = match (self.is_grpc, self.endpoint.is_tls()) {
            (true, false) => SpanExporter::builder().with_tonic().build(),
            (true, true) => {
                let tls = opentelemetry_otlp::tonic_types::transport::ClientTlsConfig::new().with_native_roots();
                SpanExporter::builder().with_tonic().with_tls_config(tls).build()
            }
            (false, tls) => {
                let client = HyperClient::new(connector(tls)?, milliseconds(otlp_variable("TIMEOUT"), 10_000), None);
                SpanExporter::builder().with_http().with_http_client(client).build()
            }
        };
        let mut exporter = built.map_err(|error| TelemetryError::Exporter(error.to_string()))?;
        let given = Resource::builder().build();
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
        let defaults = [
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", instance),
        ];
        let given = given.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
        let name = (!is_named).then(|| KeyValue::new("service.name", "submeter"));
        exporter.set_resource(
            &Resource::builder_empty().with_attributes(defaults.into_iter().chain(given).chain(name)).build(),
        );
        Ok(exporter)
    }
}

pub struct SpanExport {
    stop: CancellationToken,
    stopped: oneshot::Receiver<()>,
}

impl SpanExport {
    /// On a thread of its own, so that encoding a batch delays no token.
    pub fn start(
        destination: &Destination,
        folder: &Path,
        ledger: Ledger,
        instance: String,
    ) -> Result<Self, TelemetryError> {
        let failed = |error: std::io::Error| TelemetryError::Exporter(error.to_string());
        let reader = Reader::open(folder)?;
        let cursor = reader.state(State::SpanCursor)?.and_then(|cursor| cursor.parse().ok()).unwrap_or(0);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let exporter = {
            let _inside = runtime.enter();
            destination.exporter(instance)
        };
        let exporter = match exporter {
            Ok(exporter) => exporter,
            Err(error) => {
                runtime.shutdown_background();
                return Err(error);
            }
        };
        let (stop, (has_stopped, stopped)) = (CancellationToken::new(), oneshot::channel());
        let (sender, should_stop) = (Sender { exporter, reader, ledger, cursor }, stop.clone());
        let thread = std::thread::Builder::new().name("spans".to_owned()).spawn(move || {
            runtime.block_on(sender.run(&should_stop));
            has_stopped.send(()).ok();
        });
        thread.map(|_| Self { stop, stopped }).map_err(failed)
    }

    /// Sends what it can in a few seconds. The rest waits in the ledger for the next start.
    pub async fn stop(self) {
        self.stop.cancel();
        tokio::time::timeout(LAST_EXPORT_TIMEOUT, self.stopped).await.ok();
    }
}

struct Sender {
    exporter: SpanExporter,
    reader: Reader,
    ledger: Ledger,
    cursor: u64,
}

impl Sender {
    async fn run(mut self, stop: &CancellationToken) {
        let usual_pause = milliseconds(variable("OTEL_BSP_SCHEDULE_DELAY"), 1000);
        let (mut pause, mut is_failing) = (usual_pause, false);
        loop {
            let is_last = stop.is_cancelled();
            let result = self.send_backlog().await;
            match (&result, is_failing) {
                (Err(error), false) => {
                    tracing::warn!("spans wait in the ledger until the collector takes them: {error}")
                }
                (Ok(()), true) => tracing::info!("the collector takes spans again"),
                _ => {}
            }
            if is_last {
                return;
            }
            is_failing = result.is_err();
            pause = if is_failing { (pause * 2).min(LONGEST_PAUSE) } else { usual_pause };
            stop.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    async fn send_backlog(&mut self) -> Result<(), Box<dyn std::error::Error>> {
        loop {
            let (mut spans, mut last) = (Vec::new(), self.cursor);
            self.reader.receipts(
                Filter { after: self.cursor, limit: Some(BATCH), ..Filter::default() },
                |receipt| {
                    spans.push(span::span(&receipt));
                    last = receipt.sequence.unwrap_or(last);
                    Ok::<_, LedgerError>(())
                },
            )?;
            let is_full = spans.len() == BATCH as usize;
            if !spans.is_empty() {
                self.exporter.export(spans).await?;
                self.cursor = last;
                self.ledger.keep(State::SpanCursor, last.to_string());
            }
            if !is_full {
                return Ok(());
            }
        }
    }
}
