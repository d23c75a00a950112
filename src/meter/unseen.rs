//! Places the work of a request that showed nothing until its end, from its counts.

use std::ops::Range;
use std::time::Duration;

use super::Meter;
use super::prefill::{place_after, place_before};
use super::request::Request;
use super::timeline::start_of;
use super::work::Work;

/// A request that had this many times the steps that it needed, and these few more, was queued unnoticed.
const QUEUED_FACTOR: f64 = 1.6;
const QUEUED_STEPS: f64 = 10.0;

/// A model's steps in the part of a slice that a request lived in.
struct Span {
    slice: u64,
    seconds: f64,
    steps: f64,
}

fn steps_in(spans: &[Span]) -> f64 {
    spans.iter().map(|span| span.steps).sum()
}

impl Meter {
    /// It cannot have begun before `start.start`, and is thought to have left the queue at `start.end`.
    pub(super) fn place_unseen(
        &mut self,
        request: &mut Request,
        output: f64,
        start: Range<f64>,
        decode: Option<Duration>,
    ) {
        let (earliest, began) = (start.start, start.end);
        if !request.plan.generates || output == 0.0 {
            return self.place_one_pass(request, began);
        }
        let model = &self.models[request.model];
        let needed = output / model.tokens_per_step.get() / request.choices();
        let may_have_queued = request.place.ahead > 0 && model.queue.limit().is_none();
        let decoding_from = decode.map(|decode| earliest.max(self.now - decode.as_secs_f64()));
        let mut spans = self.spans(request.model, decoding_from.unwrap_or(began));
        let offered = steps_in(&spans);

        if request.past.output > 0.0 {
            // It began before the oldest slice held, and keeps as much of that charge as its count bears out.
            let earlier = output * (1.0 - offered / needed).max(0.0);
            let unearned = request.charge.keep((earlier / request.past.output).min(1.0));
            self.post_now().adjustment += unearned;
            let first_step = self.place_steps(request, &spans, needed.min(offered), output - earlier);
            place_before(request, &mut self.timeline, &self.seconds, began..first_step);
        } else if let Some(decoding_from) = decoding_from {
            self.repace(request.model, &mut spans, needed);
            self.place_steps(request, &spans, needed, output);
            place_before(request, &mut self.timeline, &self.seconds, earliest..decoding_from);
            self.learn_from_run(request.model, decoding_from..self.now);
        } else if self.is_paced_by_streams(request.model, &spans)
            || may_have_queued && offered > needed * QUEUED_FACTOR + QUEUED_STEPS
        {
            // The steps say when it began, whatever was thought of the queue.
            let mut spans = self.spans(request.model, earliest);
            if steps_in(&spans) < needed {
                self.repace(request.model, &mut spans, needed);
            }
            let first_step = self.place_steps(request, &spans, needed, output);
            place_before(request, &mut self.timeline, &self.seconds, earliest..first_step);
        } else {
            let prefill = self.prefill_that_fits(request, &spans, needed);
            let prefilled = place_after(request, &mut self.timeline, &self.seconds, began..self.now, prefill);
            let mut spans = self.spans(request.model, prefilled);
            self.repace(request.model, &mut spans, needed);
            self.place_steps(request, &spans, needed, output);
            self.learn_from_run(request.model, began..self.now);
        }
    }

    fn place_one_pass(&mut self, request: &mut Request, began: f64) {
        let open = self.timeline.open();
        self.timeline[open].batch(request.model).step(1.0);
        request.book(&mut self.timeline, open, Work { steps: 1.0, ..Work::default() });
        request.prompt.cached.get_or_insert(0);
        place_before(request, &mut self.timeline, &self.seconds, began..self.now);
    }

    /// Without a cached count, a prompt is charged for the time that its request's steps leave over.
    fn prefill_that_fits(&self, request: &Request, spans: &[Span], needed: f64) -> Work {
        let (whole, weights) = (request.prompt.tokens as f64, &self.seconds[request.model]);
        let prefill = Work::prefill(request.prompt.uncached(), whole);
        if request.prompt.cached.is_some() {
            return prefill;
        }
        let unexplained = spans.iter().map(|span| {
            let slice = &self.timeline[span.slice];
            span.seconds.min(slice.busy - slice.priced(&self.seconds, |batch| batch.known + batch.guessed))
        });
        let room = unexplained.sum::<f64>() + (steps_in(spans) - needed) * weights.steps;
        Work::prefill(whole * (room / prefill.priced(weights)).clamp(0.0, 1.0).max(0.0), whole)
    }

    fn is_paced_by_streams(&self, model: usize, spans: &[Span]) -> bool {
        let blind = |span: &Span| {
            self.timeline[span.slice].batches().get(model).map_or(0.0, |batch| span.steps * batch.blind_fraction())
        };
        spans.iter().map(blind).sum::<f64>() < steps_in(spans) / 2.0
    }

    /// Books the last `needed` steps of `spans`, and returns the end of the slice of the first.
    fn place_steps(&mut self, request: &mut Request, spans: &[Span], needed: f64, output: f64) -> f64 {
        let (mut left, mut first_step) = (needed, self.now);
        let output_at_end = output + request.past.output;
        for span in spans.iter().rev().filter(|span| span.steps > 0.0) {
            if left <= needed * 1e-9 {
                break;
            }
            let steps = span.steps.min(left);
            let context = request.context_after(output_at_end - output * (needed - left + steps / 2.0) / needed);
            let mut work = Work::decode(steps * request.choices(), output * steps / needed, context);
            let batch = self.timeline[span.slice].batch(request.model);
            work.steps *= batch.clock / batch.steps;
            request.book(&mut self.timeline, span.slice, work);
            left -= steps;
            first_step = self.now.min(start_of(span.slice + 1));
        }
        first_step
    }

    fn spans(&mut self, model: usize, from: f64) -> Vec<Span> {
        let spans = self.timeline.overlaps(from..self.now).filter_map(|(slice, seconds)| {
            let held = &mut self.timeline[slice];
            // Steps fall in the busy part of a slice, which the request's own time is part of.
            let part = seconds / held.busy.max(seconds);
            (seconds > 0.0 && !held.dormant).then(|| Span { slice, seconds, steps: held.batch(model).steps * part })
        });
        spans.collect()
    }

    /// Corrects the steps in `spans` to `needed`. Steps that streams bore out are not taken away.
    fn repace(&mut self, model: usize, spans: &mut [Span], needed: f64) {
        let (offered, seconds) = (steps_in(spans), spans.iter().map(|span| span.seconds).sum::<f64>());
        // Too few supposed steps say little of where the true ones fell, so time has a say.
        let by_time = (needed / 2.0 - offered).max(0.0);
        for span in spans {
            let batch = self.timeline[span.slice].batch(model);
            let steps = (span.steps + by_time * span.seconds / seconds) * needed / (offered + by_time);
            let steps = steps.max(span.steps * (1.0 - batch.blind_fraction()));
            batch.steps += steps - span.steps;
            if batch.known.steps + batch.guessed.steps == 0.0 {
                (batch.clock, batch.blind) = (batch.steps, batch.steps);
            }
            span.steps = steps;
        }
    }
}
