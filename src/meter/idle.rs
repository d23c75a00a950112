//! The devices' power with a model resident and nothing to do.

use std::collections::VecDeque;

/// Power can take this long to fall after work.
pub const COOLING_SECONDS: f64 = 5.0;
/// For this long after work the model is surely resident, so a higher idle level is believed.
const RESIDENT_SECONDS: f64 = 20.0;
const SAMPLES: usize = 15;

pub struct IdlePower {
    configured: Option<f64>,
    assumed: f64,
    samples: VecDeque<f64>,
}

impl IdlePower {
    pub fn new(configured: Option<f64>, assumed: f64) -> Self {
        Self { configured, assumed, samples: VecDeque::new() }
    }

    pub fn watts(&self) -> f64 {
        let mut sorted = Vec::from(self.samples.clone());
        sorted.sort_by(f64::total_cmp);
        self.configured.or(sorted.get(sorted.len() / 2).copied()).unwrap_or(self.assumed)
    }

    /// The margin covers a counter that moves in jumps of a tenth of a reading.
    pub fn is_exceeded_by(&self, watts: f64) -> bool {
        watts > self.watts() * 1.25 + 2.0
    }

    /// `quiet_for` is the time from the last work to the start of the reading: zero if it holds work, and
    /// infinite if there has been none.
    pub fn observe(&mut self, watts: f64, quiet_for: f64) {
        let believed = if quiet_for < COOLING_SECONDS {
            watts < self.watts()
        } else {
            self.samples.is_empty() || quiet_for < RESIDENT_SECONDS || !self.is_exceeded_by(watts)
        };
        if believed {
            if self.samples.len() == SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(watts);
        }
    }
}
