//! Replays a batching server's schedule from when its requests came and went.
//!
//! The server is taken to admit requests in order up to a batch limit, to read their prompts one after another,
//! and otherwise to step all that it has admitted.

use super::work::Work;

/// A request, on its model's own clock: the seconds that other models left to it.
#[derive(Clone, Copy)]
pub struct Visit {
    pub arrived: f64,
    pub prefill: Work,
    pub prompt_tokens: f64,
    pub choices: f64,
    pub first_token: Option<f64>,
    pub ended: Option<f64>,
    /// Of each choice, if it ran to a counted end.
    pub steps: Option<f64>,
}

/// What the replay gave a visit.
#[derive(Clone, Copy, Default)]
pub struct Turn {
    /// When it left the queue, and when its prompt had been read. Either may be after its end.
    pub admitted: f64,
    pub prefilled: f64,
    /// The steps that it took part in. Negative if it ended before it could have had any.
    pub steps: f64,
    /// Its mean part of a step, for each choice.
    pub part: f64,
    /// All that the server did from its admission to its end, and its own part of that.
    pub all: Work,
    pub own: Work,
}

pub struct Trace {
    pub visits: Vec<Visit>,
    /// Indexes, in order of ending.
    ends: Vec<(f64, usize)>,
}

impl Trace {
    /// `visits` are in order of arrival.
    pub fn new(visits: Vec<Visit>) -> Self {
        let mut ends: Vec<_> = visits.iter().enumerate().filter_map(|(at, visit)| Some((visit.ended?, at))).collect();
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { visits, ends }
    }

    /// The most that were in flight at once.
    pub fn crowd(&self) -> usize {
        let ended_by = |time: f64| self.ends.partition_point(|(ended, _)| *ended < time);
        (1usize..)
            .zip(&self.visits)
            .map(|(arrived, visit)| arrived.saturating_sub(ended_by(visit.arrived)))
            .max()
            .unwrap_or(0)
    }

    /// Gives the turns, which mean something only for visits that have ended, and the work done by each of `marks`.
    pub fn replay(&self, seconds: Work, limit: usize, marks: &[f64]) -> (Vec<Turn>, Vec<Work>) {
        let (mut server, mut ends) = (Server::new(&self.visits, seconds, limit), self.ends.iter().peekable());
        let done = marks.iter().chain([&f64::INFINITY]).map(|mark| {
            while let Some((ended, index)) = ends.next_if(|(ended, _)| ended <= mark) {
                server.serve_until(*ended);
                server.end(*index);
                server.admit();
            }
            if mark.is_finite() {
                server.serve_until(*mark);
            }
            server.done
        });
        let done = done.collect();
        (server.turns, done)
    }
}

/// Visits before `decoding` have been prefilled, and those before `admitted` have left the queue.
#[derive(Default)]
struct Server<'a> {
    visits: &'a [Visit],
    seconds: Work,
    limit: usize,
    now: f64,
    decoding: usize,
    admitted: usize,
    arrived: usize,
    running: usize,
    has_ended: Vec<bool>,
    /// Until a visit ends, its turn holds the running totals as they stood when it began.
    turns: Vec<Turn>,
    /// The part of the current prompt that has been read.
    read: f64,
    choices: f64,
    context: f64,
    done: Work,
    /// Steps, each divided by the choices in it.
    shared_steps: f64,
}

impl<'a> Server<'a> {
    fn new(visits: &'a [Visit], seconds: Work, limit: usize) -> Self {
        let (has_ended, turns) = (vec![false; visits.len()], vec![Turn::default(); visits.len()]);
        Self { visits, seconds, limit, has_ended, turns, ..Self::default() }
    }

    fn serve_until(&mut self, until: f64) {
        while let Some(next) = self.visits.get(self.arrived).filter(|next| next.arrived <= until) {
            self.run_until(next.arrived);
            self.arrived += 1;
            self.admit();
        }
        self.run_until(until);
    }

    fn admit(&mut self) {
        while self.admitted < self.arrived && self.running < self.limit {
            if !self.has_ended[self.admitted] {
                self.turns[self.admitted] = Turn { admitted: self.now, all: self.done, ..Turn::default() };
                self.running += 1;
            }
            self.admitted += 1;
        }
    }

    fn run_until(&mut self, until: f64) {
        while self.decoding < self.admitted {
            if !self.has_ended[self.decoding] && !self.prefill_until(until) {
                return;
            }
            (self.decoding, self.read) = (self.decoding + 1, 0.0);
        }
        if self.choices > 0.0 {
            let step = self.step();
            let steps = (until - self.now).max(0.0) / step.priced(&self.seconds);
            self.done += step * steps;
            self.shared_steps += steps / self.choices;
            self.context += steps * self.choices;
        }
        self.now = until;
    }

    /// Returns whether the prompt was finished.
    fn prefill_until(&mut self, until: f64) -> bool {
        let (visit, time) = (&self.visits[self.decoding], (until - self.now).max(0.0));
        let whole = visit.prefill.priced(&self.seconds);
        let is_finished = whole * (1.0 - self.read) <= time;
        let more = if is_finished { 1.0 - self.read } else { time / whole };
        self.read += more;
        self.now += whole * more;
        self.done += visit.prefill * more;
        if is_finished {
            let turn = &mut self.turns[self.decoding];
            (turn.prefilled, turn.steps, turn.part) = (self.now, self.done.steps, self.shared_steps);
            self.choices += visit.choices;
            self.context += visit.choices * visit.prompt_tokens;
        }
        is_finished
    }

    fn step(&self) -> Work {
        Work { steps: 1.0, output: self.choices, context: self.context.max(0.0), ..Work::default() }
    }

    fn end(&mut self, index: usize) {
        let (visit, began) = (&self.visits[index], self.turns[index]);
        let (admitted, all) =
            if index < self.admitted { (began.admitted, self.done - began.all) } else { (self.now, Work::default()) };
        self.turns[index] = if index < self.decoding {
            let steps = self.done.steps - began.steps;
            let part = if steps > 1e-6 { (self.shared_steps - began.part) / steps } else { self.choices.recip() };
            self.choices -= visit.choices;
            self.context -= visit.choices * (visit.prompt_tokens + steps);
            Turn { steps, part, all, own: visit.work(steps, part), ..began }
        } else {
            let ahead = (self.decoding..=index).filter(|other| !self.has_ended[*other]);
            let unread = |other| if other == self.decoding { 1.0 - self.read } else { 1.0 };
            let wait: f64 = ahead.map(|other| self.visits[other].prefill.priced(&self.seconds) * unread(other)).sum();
            let (steps, part) = (-wait / self.step().priced(&self.seconds), (self.choices + visit.choices).recip());
            Turn { admitted, prefilled: self.now + wait, steps, part, all, own: visit.prefill * (1.0 - unread(index)) }
        };
        self.running -= usize::from(index < self.admitted);
        self.has_ended[index] = true;
    }
}

impl Visit {
    /// With `steps` for each choice, of which each choice bears `part`.
    pub fn work(&self, steps: f64, part: f64) -> Work {
        let tokens = steps * self.choices;
        self.prefill + Work { steps: tokens * part, ..Work::decode(tokens, tokens, self.prompt_tokens + steps / 2.0) }
    }
}
