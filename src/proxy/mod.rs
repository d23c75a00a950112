//! The data path: takes a client's request to its server, and the response back with a receipt.

mod body;
mod exchange;
mod headers;
mod intake;
mod listener;
mod pump;
mod refusal;
mod respond;
mod trace_context;

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_TYPE, TE, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, Response};
use http_body::Body as _;
use http_body_util::Either;
use hyper::body::Incoming;
use serde::Deserialize;

use self::body::Body;
pub use self::listener::{Shutdown, serve};
use self::refusal::Refusal;
use crate::http_client::root_cause;
use crate::setting::{Size, Span};
use crate::settle::Books;
use crate::upstream::{SendError, Status, Upstream};
use crate::wire::{Api, Route, ServerKind};

const OWN_ROUTES: &str = "/submeter/";
const RECEIPTS: &str = "/submeter/v1/receipts/";

/// The `[limits]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub request_body: Size,
    pub event: Size,
    /// Of a response that is not streamed, which is held so that its headers can carry the receipt.
    pub response_body: Size,
    /// How far a client may fall behind its stream.
    pub stream_buffer: Size,
    /// How long a client may take over a head, or pause in a body. An idle connection is kept as long.
    pub client_timeout: Span,
    /// How long requests in flight may go on after SIGTERM.
    pub drain: Span,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_body: Size(64 << 20),
            event: Size(16 << 20),
            response_body: Size(128 << 20),
            stream_buffer: Size(32 << 20),
            // Load balancers keep idle connections for a minute, and must close first.
            client_timeout: Span(Duration::from_secs(75)),
            drain: Span(Duration::from_secs(25)),
        }
    }
}

/// One upstream's side of the process.
pub struct Proxy {
    pub upstream: Arc<Upstream>,
    pub books: Arc<Books>,
    pub limits: Limits,
}

impl Proxy {
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let route = Route::of(request.method(), request.uri().path());
        let (api, result) = match route {
            _ if request.uri().path().starts_with(OWN_ROUTES) => (Api::OpenAi, self.look_up(&request).await),
            _ if request.method() == Method::CONNECT || headers::asks_for_tunnel(request.headers()) => {
                (route.api(), Err(Refusal::tunnel()))
            }
            Route::Detached => (route.api(), Err(Refusal::detached())),
            Route::Free(api) => (api, self.pass_on(request).await),
            Route::Metered(endpoint) => (endpoint.api, self.meter(endpoint, request).await),
        };
        result.unwrap_or_else(|refusal| self.refuse(api, &refusal))
    }

    fn refuse(&self, api: Api, refusal: &Refusal) -> Response<Body> {
        let server =
            if let Some(Status::Ready(listing)) = self.upstream.status() { listing.kind } else { ServerKind::Unknown };
        refusal.response(api, server)
    }

    /// Neither body is held, so a model upload or a pull's progress streams through.
    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let wants_trailers = headers::accepts_trailers(&request);
        headers::prepare_for_next_hop(request.headers_mut());
        if wants_trailers {
            request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        }
        // Without this, hyper sends no body of unknown length with a GET.
        if !request.body().is_end_stream() && request.body().size_hint().exact().is_none() {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let response =
            self.upstream.send(request.map(Either::Right)).await.map_err(|error| self.unreachable(&error))?;
        let (mut head, body) = response.into_parts();
        headers::prepare_response(&mut head);
        Ok(Response::from_parts(head, Body::Passed(body)))
    }

    fn unreachable(&self, error: &SendError) -> Refusal {
        let cause = root_cause(error);
        if error.is_connect() {
            self.upstream.mark_unreachable(cause.clone());
        }
        Refusal::bad_gateway(&cause)
    }

    async fn look_up(&self, request: &Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let caller = headers::caller(request.headers())?;
        let id = request
            .uri()
            .path()
            .strip_prefix(RECEIPTS)
            .filter(|_| [Method::GET, Method::HEAD].contains(request.method()));
        let id = id.ok_or_else(Refusal::no_such_route)?.parse().map_err(|_| Refusal::no_such_receipt())?;
        // Another tenant's receipt looks like none at all.
        let receipt = self.books.ledger.find(id).await.filter(|receipt| receipt.tenant == caller.tenant);
        let mut response = Response::new(Body::whole(receipt.ok_or_else(Refusal::no_such_receipt)?.to_json()));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(response)
    }
}
