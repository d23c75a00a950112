//! Reads a server's stream at the server's pace, so that a slow client is not billed for reading slowly.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Body;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::body::Inlet;
use super::headers;
use crate::receipt::Outcome;
use crate::settle::Open;
use crate::wire::Relay;

/// How long a server gets for its counts, or to end its body, once its client has all that it wanted.
const LINGER: Duration = Duration::from_secs(1);

pub struct Pump {
    pub body: Incoming,
    pub inlet: Inlet,
    /// None for a body that is passed on unread.
    pub relay: Option<Relay>,
    /// The server's, if the client takes trailers.
    pub trailers: Option<HeaderMap>,
    pub buffer: usize,
    /// The server marks the end of the body only by closing, as it would by dying.
    pub ends_by_closing: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    LastEvent,
    BodyEnded,
    ServerBroke,
    ClientLeft,
    ClientFellBehind,
}

impl Pump {
    pub async fn run(mut self, mut open: Box<Open>) {
        let mut stop = self.relay_all(&mut open, true).await;
        if stop == Stop::ClientLeft && open.tally.all_choices_finished() {
            // Generation is over, and the counts are about to arrive.
            stop = timeout(LINGER, self.relay_all(&mut open, false)).await.unwrap_or(Stop::ServerBroke);
        }
        let is_whole = match stop {
            Stop::LastEvent => true,
            // An event that could not be read may have been the last.
            Stop::BodyEnded => open.tally.all_choices_finished() || open.tally.has_gaps,
            Stop::ServerBroke => false,
            Stop::ClientLeft | Stop::ClientFellBehind if open.tally.failed => false,
            Stop::ClientLeft | Stop::ClientFellBehind => return self.inlet.discard(),
        };
        let is_cut = stop != Stop::LastEvent
            && (stop != Stop::BodyEnded || self.ends_by_closing && !is_whole && !open.tally.failed);
        let (api, outcome) = (
            open.tally.call.endpoint.api,
            if is_whole && !open.tally.failed { Outcome::Completed } else { Outcome::Failed },
        );
        let Some((receipt, commit)) = open.settle(outcome) else { return };
        commit.wait().await;

        if let Some(relay) = &mut self.relay {
            relay.close(api, &receipt.to_json());
            relay.take().into_iter().for_each(|bytes| self.inlet.send(bytes));
        }
        if stop == Stop::LastEvent {
            self.relay = None;
            // Reading to the end keeps the connection for the next request.
            timeout(LINGER, self.pass_rest()).await.ok();
        }
        if !is_cut {
            self.trailers.iter_mut().for_each(|trailers| headers::add_receipt(trailers, &receipt));
            self.inlet.finish(self.trailers);
        }
    }

    async fn relay_all(&mut self, open: &mut Open, heed_client: bool) -> Stop {
        loop {
            let chunk = match self.next_chunk(heed_client).await {
                Ok(chunk) => chunk,
                Err(Stop::BodyEnded) => return self.end_of_body(open),
                Err(stop) => return stop,
            };
            let Some(relay) = &mut self.relay else {
                self.inlet.send(chunk);
                // Nothing is learned from these bytes, so a large body can wait for its client.
                poll_fn(|context| self.inlet.poll_backlog_within(context, self.buffer)).await;
                continue;
            };
            if self.inlet.backlog() > self.buffer {
                return Stop::ClientFellBehind;
            }
            relay.push(chunk);
            while relay.step(&mut open.tally) {
                open.report_progress();
            }
            relay.take().into_iter().for_each(|bytes| self.inlet.send(bytes));
            if relay.has_ended() {
                return Stop::LastEvent;
            }
        }
    }

    fn end_of_body(&mut self, open: &mut Open) -> Stop {
        let has_ended = self.relay.as_mut().is_some_and(|relay| {
            let had_gaps = open.tally.has_gaps;
            relay.finish(&mut open.tally);
            // Half an event is a cut, not an event that cannot be read.
            open.tally.has_gaps = had_gaps;
            relay.has_ended()
        });
        if has_ended { Stop::LastEvent } else { Stop::BodyEnded }
    }

    async fn pass_rest(&mut self) {
        while let Ok(chunk) = self.next_chunk(false).await
            && self.inlet.backlog() <= self.buffer
        {
            self.inlet.send(chunk);
        }
    }

    async fn next_chunk(&mut self, heed_client: bool) -> Result<Bytes, Stop> {
        loop {
            let frame = poll_fn(|context| match heed_client && self.inlet.poll_client_left(context).is_ready() {
                true => Poll::Ready(Err(Stop::ClientLeft)),
                false => Pin::new(&mut self.body).poll_frame(context).map(|frame| frame.ok_or(Stop::BodyEnded)),
            });
            match frame.await?.map_err(|_| Stop::ServerBroke)?.into_data() {
                Ok(chunk) => return Ok(chunk),
                Err(other) => {
                    let mut theirs = other.into_trailers().unwrap_or_default();
                    headers::prepare_for_next_hop(&mut theirs);
                    self.trailers.iter_mut().for_each(|trailers| trailers.extend(theirs.clone()));
                }
            }
        }
    }
}
