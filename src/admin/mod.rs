//! The admin port: health, readiness, metrics, and the dashboard with its JSON.

mod access;
mod budgets;
mod download;
mod fleet;
mod gauges;
mod grants;
mod history;
mod ledgers;
mod parameters;
mod search;
mod statements;
mod status;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderName, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, StatusCode};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::access::{Access, AdminSettings, Denied};
pub use self::fleet::fleet_routes;
pub use self::history::History;
use self::history::QueryError;
pub use self::ledgers::{Ledgers, ReportSettings};
use crate::accounting::Accountant;
use crate::delivery::Progress;
use crate::proxy::{MemoryBudget, SharedAuthenticator};
use crate::query_queue::QueryQueue;
use crate::sensor::LatestSamples;
use crate::signing_keys::SigningKeys;
use crate::telemetry::Metrics;
use crate::upstream::Upstream;

/// The path, the content type and the text of some files in `page`.
macro_rules! files {
    ($($kind:literal: $($name:literal)+;)+) => {
        [$($((concat!("/", $name), $kind, include_str!(concat!("page/", $name)))),+),+]
    };
}

const PAGE: &[(&str, &str, &str)] = &files! {
    "text/html; charset=utf-8": "index.html";
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "style.css" "charts.css" "receipt.css" "tables.css";
    "text/javascript; charset=utf-8": "main.js" "budgets.js" "dom.js" "fetch.js" "format.js" "heading.js" "instances.js"
        "models.js" "notices.js" "period.js" "power.js" "ranking.js" "receipt.js" "receipts.js" "spending.js"
        "statements.js" "table.js" "totals.js" "view.js";
};
const ON_EVERY_RESPONSE: [(HeaderName, &str); 3] = [
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (CACHE_CONTROL, "no-store"),
];

/// Everything that the admin port reports on.
pub struct Admin {
    pub access: Arc<Access>,
    pub accountant: Arc<Accountant>,
    pub authenticator: SharedAuthenticator,
    pub signing_keys: Arc<SigningKeys>,
    pub upstreams: Vec<Arc<Upstream>>,
    /// Where clients connect, for each upstream.
    pub addresses: Vec<SocketAddr>,
    pub metrics: Metrics,
    pub devices: LatestSamples,
    /// The progress of each destination of the ledger's records.
    pub deliveries: Arc<[Arc<Progress>]>,
    pub settings_are_applied: Arc<AtomicBool>,
    pub memory: Arc<MemoryBudget>,
    pub connections: TaskTracker,
    pub workers: Handle,
    pub draining: CancellationToken,
    pub has_panicked: CancellationToken,
    pub history: Arc<History>,
    /// For what is read from memory. The ledger has its own in `History`, so a slow report holds up no scrape.
    pub queries: QueryQueue,
}

/// The admin port's routes. This also registers the metrics that are read from `admin`.
pub fn routes(admin: Arc<Admin>) -> Router {
    gauges::register(&admin);
    let routes = Router::new()
        .route("/readyz", get(status::readiness))
        .route("/metrics", get(metrics))
        .route("/api/v1/status", get(status::status))
        .route("/api/v1/budgets", get(budgets::budgets))
        .route("/api/v1/tenants/{name}/grants", post(grants::grant));
    with_dashboard(routes.with_state(Arc::clone(&admin)), Arc::clone(&admin.history), Arc::clone(&admin.access))
}

/// Adds what a sidecar and `submeter dashboard` both serve, and guards all of it.
fn with_dashboard(routes: Router, history: Arc<History>, access: Arc<Access>) -> Router {
    let mut dashboard = Router::new()
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/api/v1/overview", get(history::overview))
        .route("/api/v1/usage", get(history::usage))
        .route("/api/v1/report", get(history::report))
        .route("/api/v1/report.csv", get(history::report_csv))
        .route("/api/v1/statement", get(statements::statement))
        .route("/api/v1/search", get(search::search))
        .route("/api/v1/receipts", get(search::latest))
        .route("/api/v1/receipts/{id}", get(search::receipt));
    for &(path, kind, text) in PAGE {
        let path = path.trim_end_matches("index.html");
        dashboard = dashboard.route(path, get(move || async move { ([(CONTENT_TYPE, kind)], text) }));
    }
    routes.merge(dashboard.with_state(history)).layer(from_fn_with_state(access, guard))
}

async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let mut response = match access.check(request.uri().path(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(denied @ Denied::WrongToken) => {
            let challenge = [(WWW_AUTHENTICATE, "Basic realm=\"submeter\", charset=\"UTF-8\"")];
            (StatusCode::UNAUTHORIZED, challenge, format!("{denied}\n")).into_response()
        }
        Err(denied) => (StatusCode::FORBIDDEN, format!("{denied}\n")).into_response(),
    };
    response.headers_mut().extend(ON_EVERY_RESPONSE.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn metrics(State(admin): State<Arc<Admin>>) -> Result<Response, QueryError> {
    let metrics = admin.metrics.clone();
    let page = admin.queries.run(move || metrics.page()).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response())
}
