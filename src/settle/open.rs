//! A request in flight. However it is let go of, it gets exactly one receipt.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use super::Books;
use crate::ledger::Commit;
use crate::meter::{Ending, Plan, Prompt, Ticket, Timings};
use crate::receipt::{Outcome, Receipt, SpanDetails, Tokens};
use crate::tenant::Caller;
use crate::units::Seconds;
use crate::wire::{Call, Counts, Tally, Task};

pub struct Admission {
    pub upstream: Arc<str>,
    pub caller: Caller,
    pub trace_id: u128,
    pub span: SpanDetails,
}

pub struct Open {
    pub id: Uuid,
    pub tally: Tally,
    /// What the client was answered, once it has been.
    pub http_status: Option<u16>,
    /// The server refused the request or never got it, so it did no work for it.
    pub is_void: bool,
    books: Arc<Books>,
    admission: Admission,
    /// None once it is settled.
    ticket: Option<Ticket>,
    started: (Timestamp, Duration),
    first_token: Option<(Duration, Prompt)>,
    progress: u64,
    _in_flight: TaskTrackerToken,
}

impl Books {
    pub fn admit(self: &Arc<Self>, admission: Admission, call: Call) -> Box<Open> {
        let mut open = Box::new(Open {
            id: Uuid::now_v7(),
            tally: Tally::new(call),
            http_status: None,
            is_void: false,
            books: Arc::clone(self),
            admission,
            ticket: None,
            started: (Timestamp::now(), self.epoch.elapsed()),
            first_token: None,
            progress: 0,
            _in_flight: self.in_flight.token(),
        });
        let ((engine, prompt), call) = (open.identify(), &open.tally.call);
        let mut caller = DefaultHasher::new();
        (&open.admission.caller.tenant, &engine).hash(&mut caller);
        let plan = Plan {
            caller: caller.finish(),
            prompt_tokens: prompt.tokens,
            streamed: call.streamed && call.endpoint.task == Task::Generate,
            generates: call.endpoint.task != Task::OnePass,
            choices: call.choices(),
            max_output_tokens: call.max_output_tokens,
        };
        open.ticket = Some(self.meter.lock().admit(open.started.1, &engine, plan));
        open
    }
}

impl Open {
    /// Tells the meter what the tally has gained. Call it after each event.
    pub fn report_progress(&mut self) {
        let tokens = self.tally.progress() - self.progress;
        let Some(ticket) =
            self.ticket.as_ref().filter(|_| tokens > 0 && self.tally.call.endpoint.task == Task::Generate)
        else {
            return;
        };
        let now = self.books.epoch.elapsed();
        let (_, prompt) = self.first_token.unwrap_or_else(|| {
            let (engine, prompt) = self.identify();
            self.books.meter.lock().identify(ticket, &engine);
            (now, prompt)
        });
        self.books.meter.lock().progress(now, ticket, tokens, prompt);
        self.first_token.get_or_insert((now, prompt));
        self.progress += tokens;
    }

    /// The receipt must not reach the client before its commit is done.
    pub fn settle(mut self: Box<Self>, outcome: Outcome) -> Option<(Arc<Receipt>, Commit)> {
        self.issue(outcome)
    }

    /// The meter's name for what serves the request, and the best count of its prompt.
    fn identify(&self) -> (String, Prompt) {
        let (call, upstream) = (&self.tally.call, &self.admission.upstream);
        let mut names = self.books.names.lock();
        let served = names.of(upstream);
        if let Some(reported) = &self.tally.model {
            served.learn(call.model.as_deref(), reported);
        }
        let model = served.expected(call.model.as_deref()).cloned();
        let (tokens, cached) = served.estimator(model.as_deref()).input(&self.tally);
        let engine = match model {
            _ if call.endpoint.task == Task::Other => {
                return (format!("{upstream} {}", call.endpoint.operation), Prompt { tokens: 0, cached: Some(0) });
            }
            _ if call.server.has_one_engine() => upstream.to_string(),
            Some(model) => format!("{upstream}/{model}"),
            None => String::new(),
        };
        (engine, Prompt { tokens, cached })
    }

    /// The model's name for the receipt, and the tokens.
    fn count(&self) -> (Option<String>, Counts) {
        let (mut names, requested) = (self.books.names.lock(), self.tally.call.model.as_deref());
        let served = names.of(&self.admission.upstream);
        let name = served.reported_for(requested).map(String::as_str).or(requested).map(str::to_owned);
        let expected = served.expected(requested).cloned();
        (name, if self.is_void { Counts::default() } else { served.estimator(expected.as_deref()).count(&self.tally) })
    }

    fn issue(&mut self, outcome: Outcome) -> Option<(Arc<Receipt>, Commit)> {
        let (ticket, books, tally) = (self.ticket.take()?, &self.books, &self.tally);
        let ((engine, _), (model, counts)) = (self.identify(), self.count());
        let ending = match counts.input.zip(counts.output) {
            _ if self.is_void => Ending::Void,
            // A prompt that was cut short cannot be charged whole.
            _ if outcome != Outcome::Completed && !counts.exact && self.first_token.is_none() => Ending::Uncounted,
            Some((tokens, output_tokens)) if tally.call.endpoint.task != Task::Other => Ending::Counted {
                prompt: Prompt { tokens, cached: counts.cached },
                output_tokens,
                timings: Timings { load: tally.load_time, decode: tally.decode_time },
            },
            _ => Ending::Uncounted,
        };
        let now = books.epoch.elapsed();
        let share = {
            let mut meter = books.meter.lock();
            meter.identify(&ticket, &engine);
            meter.finish(now, ticket, ending)
        };

        let since_start = |moment: Duration| Seconds::from_f64(moment.saturating_sub(self.started.1).as_secs_f64());
        let is_estimate = share.measured_fraction == 0.0 && !books.sensor_health().is_up;
        let receipt = Arc::new(Receipt {
            id: self.id,
            sequence: None,
            instance: books.setup.instance.clone(),
            upstream: self.admission.upstream.to_string(),
            tenant: std::mem::take(&mut self.admission.caller.tenant),
            tags: std::mem::take(&mut self.admission.caller.tags),
            trace_id: self.admission.trace_id,
            model,
            operation: tally.call.endpoint.operation.to_owned(),
            http_status: self.http_status,
            outcome,
            started_at: self.started.0,
            ended_at: Timestamp::now().max(self.started.0),
            duration: since_start(now),
            time_to_first_token: self.first_token.map(|(at, _)| since_start(at)),
            tokens: Tokens {
                input: counts.input,
                cached: counts.cached,
                // Where no text was seen, the time that the request ran is all there is to go by.
                output: counts.input.map(|_| counts.output.unwrap_or(share.output_tokens)),
                reasoning: counts.reasoning,
                from_server: counts.exact,
            },
            usage: share.usage,
            energy_source: if is_estimate { "estimate" } else { books.setup.energy_source }.to_owned(),
            energy_measured_fraction: (share.measured_fraction * 1e3).round() / 1e3,
            price: books.setup.rates.price(share.usage),
            charge: None,
            rates: Arc::clone(&books.stated_rates),
            span: SpanDetails {
                requested_model: tally.call.model.clone(),
                streamed: tally.call.streamed,
                max_tokens: tally.call.max_output_tokens,
                response_id: tally.response_id.clone(),
                finish_reason: tally.finish_reason.clone(),
                ..std::mem::take(&mut self.admission.span)
            },
        });
        Some((Arc::clone(&receipt), books.ledger.record(receipt)))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.issue(if self.books.is_cutting_off.load(Ordering::Relaxed) {
            Outcome::Interrupted
        } else {
            Outcome::Cancelled
        });
    }
}
