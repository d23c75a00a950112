//! The quantities of work that energy and time are fitted to.

use std::ops::{Add, AddAssign, Mul, Sub};

use serde::{Deserialize, Serialize};

pub const QUANTITIES: usize = 5;

/// An amount of each quantity or, as weights, the price of one unit of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// Decode steps. A request records the steps that it took part in; its slice turns them into a share.
    pub steps: f64,
    /// Prompt tokens that were not cached.
    pub prompt: f64,
    /// Pairs of such a token and an earlier one. They dominate very long prompts.
    pub attention: f64,
    pub output: f64,
    /// Context length, summed over steps.
    pub context: f64,
}

impl Work {
    /// `uncached` prompt tokens at the end of a prompt of `whole`.
    pub fn prefill(uncached: f64, whole: f64) -> Self {
        Self { prompt: uncached, attention: uncached * (whole - uncached / 2.0).max(0.0), ..Self::default() }
    }

    pub fn decode(steps: f64, tokens: f64, context_length: f64) -> Self {
        Self { steps, output: tokens, context: steps * context_length, ..Self::default() }
    }

    pub fn prefill_part(self) -> Self {
        Self { prompt: self.prompt, attention: self.attention, ..Self::default() }
    }

    pub fn decode_part(self) -> Self {
        Self { prompt: 0.0, attention: 0.0, ..self }
    }

    pub fn priced(self, weights: &Self) -> f64 {
        self.zip(*weights, Mul::mul).to_array().iter().sum()
    }

    pub fn to_array(self) -> [f64; QUANTITIES] {
        [self.steps, self.prompt, self.attention, self.output, self.context]
    }

    pub fn from_array([steps, prompt, attention, output, context]: [f64; QUANTITIES]) -> Self {
        Self { steps, prompt, attention, output, context }
    }

    pub fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        let (ours, theirs) = (self.to_array(), other.to_array());
        Self::from_array(std::array::from_fn(|index| join(ours[index], theirs[index])))
    }
}

impl Add for Work {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, Add::add)
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Work {
    type Output = Self;
    /// Rounding must not leave a trace of work behind, which could claim a whole pot.
    fn sub(self, other: Self) -> Self {
        self.zip(other, |ours, theirs| if ours - theirs > ours * 1e-9 { ours - theirs } else { 0.0 })
    }
}

impl Mul<f64> for Work {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        Self::from_array(self.to_array().map(|amount| amount * factor))
    }
}
