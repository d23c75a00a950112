//! Where a response's bytes are split changes nothing, and what submeter did not ask for reaches the client unchanged.

use http::{Method, Response};

use super::Choices;
use crate::receipt::Tokens;
use crate::upstream::Decoder;
use crate::wire::{Added, Api, Call, Estimator, Framing, Ready, Relay, Route, ServerKind, Tally, read_whole};

const RECEIPT: &str = "{\"id\":\"\u{1}receipt\"}";

impl Choices<'_> {
    pub(super) fn call(&mut self, body: impl FnOnce(&Self) -> Vec<u8>) -> Call {
        use ServerKind::*;
        let paths = [
            "/v1/chat/completions",
            "/v1/completions",
            "/v1/responses",
            "/v1/messages",
            "/api/chat",
            "/generate",
            "/embed",
        ];
        let Route::Metered(endpoint) = Route::of(&Method::POST, self.of(&paths)) else { panic!("it is not metered") };
        let server = self.of(&[Vllm, Sglang, LlamaCpp, Ollama, Tgi, TensorRtLlm, Unknown]);
        Call::read(endpoint, server, &body(self))
    }
}

/// What the client gets, and the counts. In one piece, every event is parsed.
fn relay(call: &Call, (added, inline): (Added, bool), stream: &[u8], piece: usize) -> (Vec<u8>, Tokens) {
    let framing = if call.endpoint.api == Api::Ollama { Framing::Lines } else { Framing::Events };
    let (mut relay, mut tally) = (Relay::new(framing, added, inline, 700), Tally::new(call.clone()));
    if piece == usize::MAX {
        relay.forget_patterns();
    }
    let (mut client, mut progress) = (Ready::new(), 0);
    for mut chunk in stream.chunks(piece) {
        while relay.step(&mut chunk, &mut tally, &mut client) {
            assert!(std::mem::replace(&mut progress, tally.progress()) <= progress, "progress fell");
        }
    }
    relay.finish(&mut tally, &mut client);
    client.extend(relay.close(call.endpoint.api, RECEIPT));
    (client.into_vec(), sound_counts(&tally))
}

fn sound_counts(tally: &Tally) -> Tokens {
    let counts = Estimator::default().count(tally);
    assert!(counts.cached <= counts.input && counts.reasoning <= counts.output, "{counts:?}");
    assert!(!counts.from_server || counts.input.is_some() && counts.output.is_some(), "{counts:?}");
    counts
}

/// Four bytes of choices, then a server's events.
pub fn streams(input: &[u8]) {
    let mut choose = Choices(input);
    let call = choose.call(|_| br#"{"stream":true,"prompt":"Hello"}"#.to_vec());
    let (flags, piece, stream) = (choose.byte(), usize::from(choose.byte()) + 1, choose.0);
    let [final_usage, live_usage, live_timings, details, inline] = [1, 2, 4, 8, 16].map(|bit| flags & bit != 0);
    let asked = (Added { final_usage, live_usage, live_timings, details }, inline);
    let (whole, split) = (relay(&call, asked, stream, usize::MAX), relay(&call, asked, stream, piece));
    assert_eq!(whole, split);

    let (mut plain, counts) = relay(&call, Default::default(), stream, piece);
    let comment = format!(": energy {RECEIPT}\n\n");
    if memchr::memmem::find(stream, RECEIPT.as_bytes()).is_none() {
        if let Some(at) = memchr::memmem::find(&plain, comment.as_bytes()) {
            plain.drain(at..at + comment.len());
        }
        assert_eq!(plain, stream);
    }
    assert_eq!(counts, whole.1, "hiding counts from the client must not change them");

    let mut tally = Tally::new(Call { streamed: false, ..call });
    read_whole(stream, &mut tally);
    sound_counts(&tally);
}

/// Four bytes of choices, then what follows the head of an HTTP response.
pub fn responses(input: &[u8]) {
    let mut choose = Choices(input);
    let (name, value) = choose.of(&[("transfer-encoding", "chunked"), ("content-length", "40"), ("server", "closes")]);
    let (head, ()) = Response::builder().header(name, value).body(()).unwrap().into_parts();
    let [piece, size, _] = [(); 3].map(|()| usize::from(choose.byte()) + 1);
    let decode = |bytes: &[u8], piece: usize| {
        let (mut decoder, mut body) = (Decoder::new(&head).unwrap(), Vec::new());
        let after_end: Result<usize, _> =
            bytes.chunks(piece).map(|piece| decoder.decode(piece, |own| body.extend_from_slice(own))).sum();
        (after_end, decoder.is_done(), body, decoder.trailers)
    };
    assert_eq!(decode(choose.0, piece), decode(choose.0, usize::MAX));

    if name == "transfer-encoding" {
        let chunks = choose
            .0
            .chunks(size)
            .map(|chunk| [format!("{:X};x=y\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        let encoded = [chunks.collect::<Vec<_>>().concat(), b"0\r\n\r\nnext".to_vec()].concat();
        assert_eq!(decode(&encoded, piece), (Ok(4), true, choose.0.to_vec(), None));
    }
}
