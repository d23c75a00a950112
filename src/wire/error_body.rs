//! submeter's own errors, in the shape that the caller's SDK expects.

use serde_json::json;

use super::{Api, ServerKind};

pub fn error_body(api: Api, server: ServerKind, status: u16, kind: &str, message: &str) -> String {
    let body = match api {
        Api::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        Api::Ollama => json!({"error": message}),
        Api::Native if matches!(server, ServerKind::Tgi | ServerKind::Tei) => {
            json!({"error": message, "error_type": kind})
        }
        Api::Native => json!({"error": {"message": message, "type": kind, "code": status}}),
        _ => json!({"error": {"message": message, "type": kind, "param": null, "code": kind}}),
    };
    body.to_string()
}
