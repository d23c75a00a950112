//! Places the work of a request that showed nothing until its end, from its counts.

use std::time::Duration;

use super::Meter;
use super::prefill::place_before;
use super::request::Request;
use super::timeline::start_of;
use super::work::Work;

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
    /// Its steps are the last that its model took, and its prompt was read before them but after `earliest`.
    pub(super) fn place_unseen(&mut self, request: &mut Request, output: f64, earliest: f64, decode: Option<Duration>) {
        if !request.plan.generates || output == 0.0 {
            return self.place_one_pass(request, earliest);
        }
        let needed = output / self.models[request.model].tokens_per_step.get() / request.choices();
        let decoding_from = decode.map(|decode| earliest.max(self.now - decode.as_secs_f64()));
        let mut spans = self.spans(request.model, decoding_from.unwrap_or(earliest));
        let offered = steps_in(&spans);

        let first_step = if request.past.output > 0.0 {
            // It began before the oldest slice held, and keeps as much of that charge as its count bears out.
            let earlier = output * (1.0 - offered / needed).max(0.0);
            let unearned = request.charge.keep((earlier / request.past.output).min(1.0));
            self.post_now().adjustment += unearned;
            self.place_steps(request, &spans, needed.min(offered), output - earlier)
        } else {
            if decode.is_some() || offered < needed {
                self.repace(request.model, &mut spans, needed);
            }
            self.place_steps(request, &spans, needed, output)
        };
        place_before(request, &mut self.timeline, &self.seconds, earliest..decoding_from.unwrap_or(first_step));
    }

    pub(super) fn is_paced_by_streams(&mut self, request: &Request) -> bool {
        let spans = self.spans(request.model, request.arrived);
        let blind = |span: &Span| {
            self.timeline[span.slice]
                .batches()
                .get(request.model)
                .map_or(0.0, |batch| span.steps * batch.blind_fraction())
        };
        spans.iter().map(blind).sum::<f64>() < steps_in(&spans) / 2.0
    }

    fn place_one_pass(&mut self, request: &mut Request, began: f64) {
        let open = self.timeline.open();
        self.timeline[open].batch(request.model).step(1.0);
        request.book(&mut self.timeline, open, Work { steps: 1.0, ..Work::default() });
        request.prompt.cached.get_or_insert(0);
        place_before(request, &mut self.timeline, &self.seconds, began..self.now);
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
