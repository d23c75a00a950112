//! What the meter knows of each model that it serves.

use serde::{Deserialize, Serialize};

use super::schedule::Schedule;
use super::work::Work;

/// Seconds per unit before anything is known, from the roofline of a transformer on a GPU. The step is
/// on the slow side: an unstreamed request proves a pace too slow, but one too fast looks like a queue.
const USUAL_SECONDS: Work = Work { steps: 0.03, prompt: 1e-4, attention: 3e-9, output: 6e-5, context: 1.5e-7 };
/// Power while doing each kind of work, relative to a bare step. Arithmetic draws more than waiting for memory.
const USUAL_POWER: Work = Work { steps: 1.0, prompt: 1.8, attention: 1.8, output: 3.0, context: 1.4 };
/// Tokens over which the recent ratios below are averaged.
const RECENT_TOKENS: f64 = 20_000.0;

/// A model's weights, as they are kept across restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Weights {
    pub seconds: Work,
    /// None until a reading has covered some of the model's work.
    pub joules: Option<Work>,
}

pub struct Model {
    pub name: String,
    pub weights: Weights,
    prior: Weights,
    /// Steps since the meter started.
    pub clock: f64,
    /// Choices that are being streamed and have not stalled.
    pub streaming: u32,
    /// The latest arrival that has had a token.
    pub last_served: u64,
    pub last_used: f64,
    pub tokens_per_step: Ratio,
    /// The busy seconds of closed slices that other models left to it.
    pub own_seconds: f64,
    pub schedule: Schedule,
}

impl Model {
    pub fn new(name: &str, saved: Option<Weights>) -> Self {
        let prior = saved.unwrap_or(Weights { seconds: USUAL_SECONDS, joules: None });
        Self {
            name: name.to_owned(),
            weights: prior.clone(),
            own_seconds: 0.0,
            schedule: Schedule::new(prior.seconds),
            prior,
            clock: 0.0,
            streaming: 0,
            last_served: 0,
            last_used: 0.0,
            tokens_per_step: Ratio::default(),
        }
    }

    /// The power of each kind of work.
    pub fn prior_watts(&self, busy_watts: f64) -> Work {
        match self.prior.joules {
            Some(joules) => joules.zip(self.prior.seconds, |joules, seconds| joules / seconds),
            None => USUAL_POWER * busy_watts,
        }
    }

    /// Without readings, all work is taken to draw `busy_watts`.
    pub fn joules(&self, busy_watts: f64) -> Work {
        self.weights.joules.unwrap_or(self.weights.seconds * busy_watts)
    }
}

impl Weights {
    pub fn is_usable(&self) -> bool {
        let weights = self.joules.iter().chain([&self.seconds]);
        weights.flat_map(|work| work.to_array()).all(|weight| weight.is_normal() && weight > 0.0)
    }
}

/// How much of their prompts callers usually find cached. Callers beyond its size share an entry.
pub struct Habits([Ratio; 251]);

impl Habits {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Ratio::default()))
    }

    pub fn uncached_fraction(&self, caller: u64) -> f64 {
        self.0[caller as usize % self.0.len()].get()
    }

    pub fn observe(&mut self, caller: u64, uncached: f64, whole: f64) {
        self.0[caller as usize % self.0.len()].observe(uncached, whole);
    }
}

/// A recent ratio of two sums, which is 1 until it has been observed.
#[derive(Default)]
pub struct Ratio {
    above: f64,
    below: f64,
}

impl Ratio {
    pub fn observe(&mut self, above: f64, below: f64) {
        let kept = RECENT_TOKENS / (RECENT_TOKENS + below);
        self.above = self.above * kept + above;
        self.below = self.below * kept + below;
    }

    pub fn get(&self) -> f64 {
        (self.above + 1.0) / (self.below + 1.0)
    }
}
