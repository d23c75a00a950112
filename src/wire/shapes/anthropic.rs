//! Anthropic Messages.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Frame;
use crate::wire::json::parse;
use crate::wire::text::TextSize;
use crate::wire::{ServerKind, Tally};

/// An event, or the message itself.
#[derive(Deserialize)]
struct Body<'a> {
    #[serde(rename = "type")]
    kind: Option<&'a str>,
    message: Option<&'a RawValue>,
    delta: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
    stop_reason: Option<&'a RawValue>,
    usage: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Usage {
    /// Without those read from or written to the cache.
    input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    output_tokens: Option<u64>,
}

pub fn read(json: &str, tally: &mut Tally) -> Option<Frame> {
    let body: Body<'_> = serde_json::from_str(json).ok()?;
    tally.failed |= body.error.is_some();
    match body.kind {
        Some("message_start") => {
            let message: Body<'_> = parse(body.message)?;
            tally.name(message.model, message.id);
            // Ollama's figure here is a guess from the text's length.
            if let Some(usage) = parse::<Usage>(message.usage).filter(|_| tally.call.server != ServerKind::Ollama) {
                usage.count_input(tally);
            }
        }
        Some("content_block_delta") => tally.add_text(0, TextSize::of(body.delta)),
        Some("message_delta") => {
            finish(parse::<Body<'_>>(body.delta).and_then(|delta| delta.stop_reason), body.usage, tally);
            return Some(Frame { has_usage: true, ..Frame::default() });
        }
        Some("message_stop") => return Some(Frame { is_last: true, ..Frame::default() }),
        Some("message") | None => {
            tally.name(body.model, body.id);
            tally.add_text(0, TextSize::of(body.content));
            finish(body.stop_reason, body.usage, tally);
        }
        Some(_) => {}
    }
    Some(Frame::default())
}

fn finish(reason: Option<&RawValue>, usage: Option<&RawValue>, tally: &mut Tally) {
    tally.finish(0, parse(reason));
    if let Some(usage) = parse::<Usage>(usage) {
        usage.count_input(tally);
        if let Some(output) = usage.output_tokens {
            tally.count_output(output);
        }
    }
}

impl Usage {
    /// A later event repeats the input, in part or whole, and replaces what it repeats.
    fn count_input(&self, tally: &mut Tally) {
        let Some(uncached) = self.input_tokens else { return };
        let cached = self.cache_read_input_tokens.or(tally.counted_input().and_then(|input| input.cached));
        let tokens =
            [cached, self.cache_creation_input_tokens].into_iter().flatten().fold(uncached, u64::saturating_add);
        let is_whole =
            self.cache_read_input_tokens.is_some() || tally.call.server == ServerKind::Unknown && cached.is_none();
        if tokens > 0 && (is_whole || tally.counted_input().is_none_or(|earlier| earlier.tokens < tokens)) {
            tally.count_input(tokens, cached);
        }
    }
}
