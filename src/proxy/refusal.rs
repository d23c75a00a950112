//! Every response that submeter makes in place of the server's.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};

use super::body::Body;
use crate::setting::Size;
use crate::tenant::CallerError;
use crate::wire::{Api, ServerKind, error_body};

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    kind: &'static str,
    message: String,
}

impl Refusal {
    fn new(status: StatusCode, kind: &'static str, message: impl std::fmt::Display) -> Self {
        Self { status, kind, message: format!("submeter: {message}") }
    }

    fn invalid(message: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request_error", message)
    }

    pub fn tunnel() -> Self {
        Self::invalid("WebSockets and other tunnels cannot be metered, so they are refused; use the HTTP routes")
    }

    pub fn detached() -> Self {
        Self::invalid(
            "work that goes on after the response cannot be metered, so it is refused; send it in the foreground",
        )
    }

    pub fn broken_body() -> Self {
        Self::invalid("the request's body was cut short or malformed")
    }

    pub fn too_large(limit: Size) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "request_too_large",
            format!("the request is over the limit of {limit} ([limits] request_body)"),
        )
    }

    pub fn too_slow() -> Self {
        Self::new(StatusCode::REQUEST_TIMEOUT, "timeout_error", "the request's body stopped arriving")
    }

    pub fn no_such_route() -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "not_found_error",
            "no such route; receipts are at GET /submeter/v1/receipts/{id}",
        )
    }

    pub fn no_such_receipt() -> Self {
        let message = "no such receipt; it exists once its request has ended, and needs the same x-submeter-tenant";
        Self::new(StatusCode::NOT_FOUND, "not_found_error", message)
    }

    pub fn bad_gateway(cause: &str) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "api_error", format!("the model server did not answer: {cause}"))
    }

    pub fn ledger_failing() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "api_error",
            "receipts cannot be written, so no inference is accepted; the disk may be full",
        )
    }

    pub fn response(&self, api: Api, server: ServerKind) -> Response<Body> {
        let mut response =
            Response::new(Body::whole(error_body(api, server, self.status.as_u16(), self.kind, &self.message)));
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

impl From<CallerError> for Refusal {
    fn from(error: CallerError) -> Self {
        Self::invalid(error)
    }
}
