mod asking;
mod composed;
mod counting;
mod routes;
mod splitting;

use http::Method;
use serde::Deserialize;

use super::*;
use crate::receipt::Tokens;

const RECEIPT: &str = r#"{"id":"r"}"#;
const COMMENT: &str = ": energy {\"id\":\"r\"}\n\n";

/// Input, cached and output tokens.
type Counted = (u64, Option<u64>, u64);

#[derive(Clone, Debug, Deserialize)]
struct Exchange {
    server: ServerKind,
    name: String,
    path: String,
    /// None where the server does not count all of it.
    tokens: Option<Counted>,
    request: String,
    response: String,
}

/// What llama.cpp 9222 and Ollama 0.24.0 sent, then what the other servers' source says that they send.
fn exchanges() -> Vec<Exchange> {
    let captured = include_str!("../../../tests/fixtures/captured.jsonl").lines();
    captured.map(|line| serde_json::from_str(line).unwrap()).chain(composed::exchanges()).collect()
}

fn exchange(server: ServerKind, name: &str) -> Exchange {
    exchanges().into_iter().find(|exchange| exchange.server == server && exchange.name == name).unwrap()
}

fn call(server: ServerKind, path: &str, body: &str) -> Call {
    let Route::Metered(endpoint) = Route::of(&Method::POST, path) else { unreachable!("{path} is not metered") };
    Call::read(endpoint, server, body.as_bytes())
}

struct Seen {
    tally: Tally,
    client: String,
}

impl Seen {
    fn counts(&self) -> Tokens {
        Estimator::default().count(&self.tally)
    }
}

impl Exchange {
    fn call(&self) -> Call {
        call(self.server, &self.path, &self.request)
    }

    fn framing(&self) -> Option<Framing> {
        let call = self.call();
        call.streamed.then_some(if call.endpoint.api == Api::Ollama { Framing::Lines } else { Framing::Events })
    }

    /// As if the client had asked for all that the response holds.
    fn read(&self) -> Seen {
        if self.framing().is_some() {
            return self.relay(Added::default(), false, || usize::MAX);
        }
        let mut tally = Tally::new(self.call());
        read_whole(self.response.as_bytes(), &mut tally);
        Seen { tally, client: self.response.clone() }
    }

    fn relay(&self, added: Added, inline: bool, mut chunk_size: impl FnMut() -> usize) -> Seen {
        let (mut tally, mut client) = (Tally::new(self.call()), Ready::new());
        let (mut relay, mut rest) =
            (Relay::new(self.framing().unwrap(), added, inline, 1 << 16), self.response.as_bytes());
        while !rest.is_empty() {
            let mut chunk = rest.split_off(..chunk_size().min(rest.len())).unwrap();
            while relay.step(&mut chunk, &mut tally, &mut client) {}
        }
        relay.finish(&mut tally, &mut client);
        client.extend(relay.close(tally.call.endpoint.api, RECEIPT));
        Seen { tally, client: String::from_utf8(client.into_vec()).unwrap() }
    }
}
