//! SGLang's native routes. Their counts are in every frame, so their text need not be measured.

use serde::Deserialize;

use super::Frame;
use crate::wire::Tally;

#[derive(Deserialize)]
struct Body {
    index: Option<u32>,
    meta_info: Meta,
}

#[derive(Deserialize)]
struct Meta {
    prompt_tokens: u64,
    completion_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
    finish_reason: Option<Reason>,
}

#[derive(Deserialize)]
struct Reason {
    #[serde(rename = "type")]
    kind: String,
}

pub fn read(json: &str, position: Option<u32>, tally: &mut Tally) -> Option<Frame> {
    let Body { index, meta_info: meta } = serde_json::from_str(json).ok()?;
    let index = position.or(index).unwrap_or(0);
    tally.count_prompt(index, meta.prompt_tokens, meta.cached_tokens);
    tally.count_choice(index, meta.completion_tokens.unwrap_or(0));
    let Some(reason) = meta.finish_reason else { return Some(Frame::default()) };
    if let Some(reasoning) = meta.reasoning_tokens {
        tally.reasoning = Some(tally.reasoning.unwrap_or(0).saturating_add(reasoning));
    }
    tally.failed |= reason.kind == "abort";
    tally.finish(index, Some(reason.kind));
    Some(Frame { has_usage: true, ..Frame::default() })
}
