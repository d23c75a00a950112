//! Learns a server's pace and batch limit from its latest requests: those under which a replay gives each the
//! steps that it truly took.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Mul, Range};

use super::fit::{Fit, Row, eliminate, pull_to_prior};
use super::replay::{Trace, Turn, Visit};
use super::work::{QUANTITIES, Work};

const UNLIMITED: usize = usize::MAX;
const LIMITS: [usize; 27] =
    [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128, 192, 256, 384, 512];
/// Ended visits that are kept, and how many more for each in flight, so that a long one's company is known.
const KEPT: usize = 192;
const KEPT_FOR_EACH: usize = 6;
const MOST_KEPT: usize = 4096;
const READINGS_KEPT: usize = 128;
/// How far off a replay may be for a request, as a part of its time and in steps.
const SCATTER: f64 = 0.04;
const SCATTER_STEPS: f64 = 3.0;
/// The log-likelihood by which a limit must beat having none.
const EVIDENCE: f64 = 1.0;
/// Visits replayed in a second, on average, and in refining the limits of one fit. They bound its cost.
const EFFORT_A_SECOND: f64 = 50_000.0;
const EFFORT_A_FIT: usize = 1024;

/// A reading's time and joules, and the work that the replay puts in it.
pub type Read = (Range<f64>, f64, Work);

pub struct Schedule {
    /// By ticket.
    visits: BTreeMap<u64, Visit>,
    ended: VecDeque<u64>,
    /// The latest, each with its joules.
    readings: VecDeque<(Range<f64>, f64)>,
    /// The first visit since none was in flight.
    busy_since: u64,
    /// Before this, some visits are missing.
    whole_from: f64,
    /// The most requests that have provably run at once, lately.
    at_least: f64,
    prior: Work,
    /// From the prior, as logarithms.
    offsets: [f64; QUANTITIES],
    limit: usize,
    pub watts: Option<Work>,
    is_stale: bool,
    next_fit: f64,
}

impl Schedule {
    pub fn new(prior: Work) -> Self {
        Self {
            visits: BTreeMap::new(),
            ended: VecDeque::new(),
            readings: VecDeque::new(),
            busy_since: 0,
            whole_from: 0.0,
            at_least: 0.0,
            prior,
            offsets: [0.0; QUANTITIES],
            limit: UNLIMITED,
            watts: None,
            is_stale: false,
            next_fit: 0.0,
        }
    }

    pub fn seconds(&self) -> Work {
        self.weights(self.offsets)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn is_young(&self) -> bool {
        self.ended.len() <= KEPT / 3
    }

    pub fn join(&mut self, ticket: u64, visit: Visit) {
        if self.visits.len() == self.ended.len() {
            self.busy_since = ticket;
        }
        self.busy_since = self.busy_since.min(ticket);
        self.visits.insert(ticket, visit);
    }

    pub fn visit(&mut self, ticket: u64) -> Option<&mut Visit> {
        self.visits.get_mut(&ticket)
    }

    /// For one that is in flight, and turns out to have had no part in this schedule.
    pub fn strike(&mut self, ticket: u64) -> Option<Visit> {
        self.visits.remove(&ticket)
    }

    /// At least `running` requests are in the batch now.
    pub fn witness(&mut self, running: usize) {
        self.at_least = self.at_least.max(running as f64);
        if self.limit < running {
            self.limit = LIMITS.into_iter().find(|limit| *limit >= running).unwrap_or(UNLIMITED);
        }
    }

    pub fn leave(&mut self, ticket: u64, at: f64, steps: Option<f64>) {
        let Some(visit) = self.visits.get_mut(&ticket) else { return };
        (visit.ended, visit.steps) = (Some(at), steps);
        self.is_stale |= steps.is_some();
        self.at_least *= 0.9995;
        self.ended.push_back(ticket);
        let kept = (KEPT + KEPT_FOR_EACH * (self.visits.len() - self.ended.len())).min(MOST_KEPT);
        for old in self.ended.drain(..self.ended.len().saturating_sub(kept)) {
            self.whole_from = self.visits.remove(&old).and_then(|old| old.ended).unwrap_or(self.whole_from);
        }
    }

    pub fn read(&mut self, time: Range<f64>, joules: f64) {
        if !time.is_empty() && self.visits.values().next_back().is_some() {
            self.readings.push_back((time, joules));
        }
        while self.readings.len() > READINGS_KEPT
            || self.readings.front().is_some_and(|(time, _)| time.start < self.whole_from)
        {
            self.readings.pop_front();
        }
    }

    /// The power of each kind of work that explains the readings, if there are any.
    pub fn fit_watts(&mut self, prior: Work) -> Option<Work> {
        let (mut fit, seconds) = (Fit::default(), self.seconds());
        for (time, joules, work) in self.replay(0, 0.0).1 {
            fit.add(&Row {
                seconds: time.end - time.start,
                work: vec![work.zip(seconds, Mul::mul)],
                took: joules,
                guessed_fraction: 0.0,
            });
        }
        self.watts = fit.has_seen(0).then(|| fit.solve(&[prior])[0]).or(self.watts);
        self.watts
    }

    /// From the visit `first` on, with the readings after `since` and the work in each.
    fn replay(&self, first: u64, since: f64) -> (Vec<Turn>, Vec<Read>) {
        let trace = Trace::new(self.visits.range(first..).map(|(_, visit)| *visit).collect());
        let readings = self.readings.range(self.readings.partition_point(|(time, _)| time.end <= since)..);
        let marks: Vec<f64> = readings.clone().flat_map(|(time, _)| [time.start, time.end]).collect();
        let (turns, done) = trace.replay(self.seconds(), self.limit, &marks);
        let read = readings
            .zip(done.as_chunks().0)
            .map(|((time, joules), [from, until])| (time.clone(), *joules, *until - *from));
        (turns, read.collect())
    }

    /// With the readings since it came. None if too little is known of the company that it had.
    pub fn turn(&self, ticket: u64) -> Option<(Visit, Turn, Vec<Read>)> {
        let visit = *self.visits.get(&ticket).filter(|visit| visit.arrived >= self.whole_from)?;
        let (turns, read) = self.replay(self.busy_since, visit.arrived);
        Some((visit, *turns.get(self.visits.range(self.busy_since..ticket).count())?, read))
    }

    /// Does nothing if there is no news, or the last fit was too recent for its cost. Returns whether it fitted.
    pub fn fit(&mut self, now: f64) -> bool {
        if !self.is_stale || now < self.next_fit {
            return false;
        }
        let mut search =
            Search { trace: Trace::new(self.visits.values().copied().collect()), schedule: self, replays: 0 };
        let (limit, offsets) = search.best();
        let effort = search.replays * self.visits.len();
        (self.limit, self.offsets, self.is_stale) = (limit, offsets, false);
        self.next_fit = now + effort as f64 / EFFORT_A_SECOND * (1.0 + self.ended.len() as f64 / 32.0);
        true
    }

    fn weights(&self, offsets: [f64; QUANTITIES]) -> Work {
        self.prior.zip(Work::from_array(offsets), |prior, offset| prior * offset.exp())
    }
}

struct Search<'a> {
    schedule: &'a Schedule,
    trace: Trace,
    replays: usize,
}

impl Search<'_> {
    fn best(&mut self) -> (usize, [f64; QUANTITIES]) {
        let (start, possible) = (self.schedule.offsets, self.schedule.at_least.round() as usize..self.trace.crowd());
        let limits = LIMITS.into_iter().filter(|limit| possible.contains(limit)).chain([UNLIMITED]);
        let mut ranked: Vec<(f64, usize)> = limits.map(|limit| (self.misfit(limit, start), limit)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.truncate((EFFORT_A_FIT / self.trace.visits.len()).max(2));
        let refined = ranked.into_iter().map(|(misfit, limit)| (self.refine(limit, start, misfit), limit));
        let best = refined.min_by(|a, b| a.0.0.total_cmp(&b.0.0));
        best.map_or((UNLIMITED, start), |((_, offsets), limit)| (limit, offsets))
    }

    /// Gauss-Newton steps, for as long as they help.
    fn refine(&mut self, limit: usize, mut offsets: [f64; QUANTITIES], mut misfit: f64) -> (f64, [f64; QUANTITIES]) {
        for _ in 0..6 {
            let step = self.newton_step(limit, offsets);
            let reach = step.iter().fold(0.7, |most: f64, part| most.max(part.abs())).recip() * 0.7;
            let next = std::array::from_fn(|index| offsets[index] + step[index] * reach);
            let gain = misfit - self.misfit(limit, next);
            if gain > 0.0 {
                (misfit, offsets) = (misfit - gain, next);
            }
            if gain.is_nan() || gain < 0.2 {
                break;
            }
        }
        (misfit, offsets)
    }

    fn newton_step(&mut self, limit: usize, offsets: [f64; QUANTITIES]) -> Vec<f64> {
        const NUDGE: f64 = 0.02;
        let errors = self.errors(limit, offsets);
        let nudged: [Vec<f64>; QUANTITIES] = std::array::from_fn(|quantity| {
            let mut offsets = offsets;
            offsets[quantity] += NUDGE;
            self.errors(limit, offsets)
        });
        let (mut curvature, mut slope) = (vec![vec![0.0; QUANTITIES]; QUANTITIES], vec![0.0; QUANTITIES]);
        for (row, error) in errors.iter().enumerate() {
            let (change, say) = (nudged.each_ref().map(|nudged| (nudged[row] - error) / NUDGE), robust(*error).1);
            for (i, line) in curvature.iter_mut().enumerate() {
                slope[i] -= say * change[i] * error;
                line.iter_mut().zip(change).for_each(|(cell, other)| *cell += say * change[i] * other);
            }
        }
        pull_to_prior(&offsets, &mut curvature, &mut slope);
        eliminate(curvature, slope)
    }

    /// The negative log-likelihood.
    fn misfit(&mut self, limit: usize, offsets: [f64; QUANTITIES]) -> f64 {
        let (mut curvature, mut slope) = (vec![vec![0.0; QUANTITIES]; QUANTITIES], vec![0.0; QUANTITIES]);
        let prior = pull_to_prior(&offsets, &mut curvature, &mut slope);
        let errors: f64 = self.errors(limit, offsets).into_iter().map(|error| robust(error).0).sum();
        prior + errors + if limit == UNLIMITED { 0.0 } else { EVIDENCE }
    }

    /// How late the replay is with each end and first token that is known, in units of the expected scatter.
    fn errors(&mut self, limit: usize, offsets: [f64; QUANTITIES]) -> Vec<f64> {
        self.replays += 1;
        let (seconds, mut errors) = (self.schedule.weights(offsets), Vec::new());
        for (visit, turn) in self.trace.visits.iter().zip(self.trace.replay(seconds, limit, &[]).0) {
            let Some((steps, ended)) = visit.steps.zip(visit.ended) else { continue };
            if visit.arrived >= self.schedule.whole_from {
                let step = (ended - visit.arrived).max(1e-6) / steps.max(1.0);
                let scatter = |seconds: f64| SCATTER * seconds + SCATTER_STEPS * step.min(seconds.max(1e-3));
                errors.push((steps - turn.steps) * seconds.steps / scatter(ended - visit.arrived));
                errors.extend(visit.first_token.map(|at| (turn.prefilled - at) / scatter(4.0 * (at - visit.arrived))));
            }
        }
        errors
    }
}

/// The loss of an error, and its say in a step. Long tails, since no server follows the replay every time.
fn robust(error: f64) -> (f64, f64) {
    let stretch = 1.0 + error * error / 4.0;
    (2.0 * stretch.ln(), stretch.recip())
}
