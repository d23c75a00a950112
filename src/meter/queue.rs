//! Learns how many requests a server runs at once, so that a queued one is not taken for a running one.
//!
//! Under first come, first served, a batch limit fixes when each request began (at its arrival, or at the end
//! of an earlier one) and whose prompts were read while it ran. Its running time should then be a price for
//! each of its steps plus a price for those prompts. The limit under which that fits best is the one believed.

use std::collections::VecDeque;

const LIMITS: [usize; 28] = [
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    10,
    12,
    14,
    16,
    20,
    24,
    28,
    32,
    40,
    48,
    56,
    64,
    80,
    96,
    128,
    192,
    256,
    384,
    512,
    usize::MAX,
];
/// Arrivals and ends that are remembered.
const KEPT: usize = 2048;
const MEMORY: f64 = 0.995;
/// The relative error of a running time under the true limit.
const SCATTER: f64 = 0.1;
/// Twice the log-likelihood by which a limit must beat having none.
const EVIDENCE: f64 = 4.0;

/// Where a request joined.
#[derive(Clone, Copy)]
pub struct Place {
    pub ahead: usize,
    number: usize,
    at: f64,
}

impl Place {
    /// When it would have begun under `limit`, given the ends since it joined.
    fn began(self, limit: usize, freed: &[(usize, f64)]) -> Option<f64> {
        self.ahead.checked_sub(limit).map_or(Some(self.at), |ends| freed.get(ends).map(|(_, at)| *at))
    }
}

#[derive(Default)]
pub struct Queue {
    arrivals: usize,
    /// Uncached tokens of the latest arrivals.
    prompts: VecDeque<f64>,
    ended: usize,
    /// The number and end time of the latest to end.
    ends: VecDeque<(usize, f64)>,
    /// The most requests that have provably run at once, lately.
    at_least: f64,
    rows: f64,
    fits: [Sums; LIMITS.len()],
    limit: Option<usize>,
}

impl Queue {
    pub fn join(&mut self, now: f64, uncached: f64) -> Place {
        let place = Place { ahead: self.in_flight(), number: self.arrivals, at: now };
        self.arrivals += 1;
        remember(&mut self.prompts, uncached);
        place
    }

    pub fn in_flight(&self) -> usize {
        self.arrivals - self.ended
    }

    /// None until requests have been seen to wait.
    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    pub fn correct_prompt(&mut self, place: Place, uncached: f64) {
        if let Some(index) = self.prompts.len().checked_sub(self.arrivals - place.number) {
            self.prompts[index] = uncached;
        }
    }

    /// At least `running` requests are in the batch now.
    pub fn witness(&mut self, running: usize) {
        self.at_least = self.at_least.max(running as f64);
        if self.limit.is_some_and(|limit| limit < running) {
            self.choose();
        }
    }

    /// `steps` is None for a request that did not run to a counted end. Returns when it is thought to have begun.
    pub fn leave(&mut self, place: Place, now: f64, steps: Option<f64>) -> f64 {
        let freed = self.ends.range(self.ends.partition_point(|(_, at)| *at < place.at)..);
        let freed: Vec<(usize, f64)> = freed.copied().collect();
        let first_prompt = self.prompts.len().checked_sub(self.arrivals - place.number);
        if let Some((steps, first_prompt)) = steps.zip(first_prompt).filter(|_| now > place.at) {
            self.observe(place, now, steps, first_prompt, &freed);
            self.choose();
        }
        self.ended += 1;
        remember(&mut self.ends, (place.number, now));
        place.began(self.limit.unwrap_or(usize::MAX), &freed).unwrap_or(place.at)
    }

    fn observe(&mut self, place: Place, now: f64, steps: f64, first_prompt: usize, freed: &[(usize, f64)]) {
        let earlier_ones = freed.iter().filter(|(number, _)| *number < place.number).count();
        let still_ahead = place.ahead.saturating_sub(earlier_ones);
        self.at_least = (self.at_least * MEMORY.powf(0.1)).max(still_ahead as f64 + 1.0);

        let elapsed = now - place.at;
        let (mut prompts, mut read) = (0.0, 0);
        self.rows = self.rows * MEMORY + 1.0;
        for (limit, fit) in LIMITS.iter().zip(&mut self.fits) {
            let began = place.began(*limit, freed).unwrap_or(now);
            let started_since =
                self.ended.saturating_add(*limit).min(self.arrivals).saturating_sub(place.number).max(1);
            prompts += self.prompts.range(first_prompt + read..first_prompt + started_since).sum::<f64>();
            read = started_since;
            fit.add(steps / elapsed, prompts / elapsed, (now - began) / elapsed);
        }
    }

    fn choose(&mut self) {
        let misfit = |fit: &Sums| self.rows * (fit.residual() + self.rows * SCATTER * SCATTER).ln();
        let possible = LIMITS.iter().zip(&self.fits).filter(|(limit, _)| **limit as f64 >= self.at_least.round());
        let best = possible.map(|(limit, fit)| (*limit, misfit(fit))).min_by(|a, b| a.1.total_cmp(&b.1));
        let unlimited = misfit(&self.fits[LIMITS.len() - 1]);
        self.limit = best.filter(|(_, misfit)| unlimited - misfit > EVIDENCE).map(|(limit, _)| limit);
    }
}

fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == KEPT {
        latest.pop_front();
    }
    latest.push_back(item);
}

/// Sums of products for fitting y to a and b.
#[derive(Clone, Copy, Default)]
struct Sums([f64; 6]);

impl Sums {
    fn add(&mut self, a: f64, b: f64, y: f64) {
        for (sum, product) in self.0.iter_mut().zip([a * a, a * b, b * b, a * y, b * y, y * y]) {
            *sum = *sum * MEMORY + product;
        }
    }

    /// What the best non-negative prices leave unexplained.
    fn residual(&self) -> f64 {
        let [aa, ab, bb, ay, by, yy] = self.0;
        let (for_a, for_b, determinant) = (ay * bb - by * ab, by * aa - ay * ab, aa * bb - ab * ab);
        let explained = if for_a > 0.0 && for_b > 0.0 && determinant > 0.0 {
            (for_a * ay + for_b * by) / determinant
        } else {
            (ay * ay / aa).max(by * by / bb)
        };
        (yy - explained).max(0.0)
    }
}
