//! The pots: what a request takes of the seconds and the readings that it worked in.

use std::ops::Range;

use super::Meter;
use super::request::{Charge, Request};
use super::timeline::Timeline;
use super::work::Work;
use crate::units::{Joules, Seconds, Usage};

/// Busy time is divided a second at a time. Less would show the bursts in which a busy host delivers chunks.
const SLICES_PER_TIME_POT: u64 = 4;
/// How much more of what the fit fails to predict falls on guessed work than on known work.
const GUESS_DOUBT: f64 = 6.0;

/// The fitted price of the work that has yet to pay from a pot.
#[derive(Clone, Copy)]
pub(super) struct Claims {
    known: f64,
    guessed: f64,
}

impl Claims {
    pub fn on(timeline: &Timeline, slices: Range<u64>, weights: &[Work]) -> Self {
        let mut claims = Self { known: 0.0, guessed: 0.0 };
        for slice in timeline.range(slices) {
            claims.known += slice.priced(weights, |batch| batch.known - batch.settled);
            claims.guessed += slice.priced(weights, |batch| batch.guessed);
        }
        claims
    }

    pub fn and_known(self, more: f64) -> Self {
        Self { known: self.known + more, ..self }
    }

    pub fn total(self) -> f64 {
        self.known + self.guessed
    }

    /// What a pot pays for each unit of fitted price. With no guesses, that is the pot over the claims.
    pub fn rate(self, pot: f64, for_guess: bool) -> f64 {
        if pot <= 0.0 || self.total() <= 0.0 {
            return 0.0;
        }
        let surplus = (pot - self.total()) / (self.known + GUESS_DOUBT * self.guessed);
        let guess_rate = (1.0 + GUESS_DOUBT * surplus).max(0.0);
        if for_guess {
            guess_rate
        } else if self.known > 0.0 {
            ((pot - guess_rate * self.guessed) / self.known).max(0.0)
        } else {
            0.0
        }
    }
}

/// What a slice's pots pay for each unit of fitted price.
#[derive(Clone, Copy, Default)]
pub(super) struct PotRates {
    time: f64,
    /// None where no reading covers the slice.
    energy: Option<f64>,
}

impl Meter {
    /// For each of `slices`, which are in order.
    pub(super) fn pot_rates(
        &self,
        slices: impl Iterator<Item = u64>,
        for_guess: bool,
    ) -> impl Iterator<Item = (u64, PotRates)> {
        let (mut time_pot, mut energy_pot, mut rates) = (0..0, 0..0, PotRates::default());
        slices.map(move |slice| {
            if !time_pot.contains(&slice) {
                let start = slice - slice % SLICES_PER_TIME_POT;
                time_pot =
                    start.max(self.timeline.first())..(start + SLICES_PER_TIME_POT).min(self.timeline.open() + 1);
                let pot = self.timeline.range(time_pot.clone()).map(|slice| slice.busy - slice.paid.seconds.to_f64());
                rates.time = Claims::on(&self.timeline, time_pot.clone(), &self.seconds).rate(pot.sum(), for_guess);
            }
            if !energy_pot.contains(&slice) {
                (energy_pot, rates.energy) = self.energy_rate(slice, for_guess);
            }
            (slice, rates)
        })
    }

    /// Of a request's work in one slice.
    pub(super) fn price(&self, request: &Request, slice: u64, rates: PotRates) -> Charge {
        let work = self.timeline[slice].batches()[request.model].shared(request.work_in(slice));
        let seconds = rates.time * work.priced(&self.seconds[request.model]);
        // Without a reading, the fit gives the power, and the clock the time for which it was drawn.
        let fitted = work.priced(&self.joules[request.model]);
        let joules = rates.energy.map_or((rates.time * fitted).min(seconds * self.most_watts()), |rate| rate * fitted);
        let usage = Usage { joules: Joules::from_f64(joules), seconds: Seconds::from_f64(seconds) };
        Charge { usage, measured: rates.energy.map_or(Joules::default(), |_| usage.joules) }
    }

    /// Charges a request for its work in `slices`.
    pub(super) fn charge(&mut self, request: &mut Request, slices: Range<u64>) {
        let (guessed, worked) =
            (request.is_guessed(), slices.filter(|slice| request.work_in(*slice) != Work::default()));
        // Rates are taken before any payment from their pot, so payments are made afterwards.
        let payments: Vec<(u64, Charge)> =
            self.pot_rates(worked, guessed).map(|(slice, rates)| (slice, self.price(request, slice, rates))).collect();
        for (index, payment) in payments {
            let slice = &mut self.timeline[index];
            slice.paid += payment.usage;
            request.charge += payment;
            let (work, batch) = (request.work_in(index), slice.batch(request.model));
            if guessed {
                batch.guessed = batch.guessed - work;
                batch.known += work;
                batch.unconfirmed += work;
            }
            batch.settled += work;
        }
    }

    /// However far off the weights are, work that no reading covers is charged no more power than this.
    pub(super) fn most_watts(&self) -> f64 {
        2.0 * self.busy_watts.max(self.peak_watts)
    }

    /// The slices that share a reading with `slice`, and its rate if there is one.
    fn energy_rate(&self, slice: u64, for_guess: bool) -> (Range<u64>, Option<f64>) {
        let Some(period) = self.periods.get(self.periods.partition_point(|period| period.slices.end <= slice)) else {
            return (slice..u64::MAX, None);
        };
        let rate = self.busy_joules(period).map(|busy| {
            let paid: Joules = self.timeline.range(period.slices.clone()).map(|slice| slice.paid.joules).sum();
            let pot = busy - paid.to_f64() - period.bridging_error;
            Claims::on(&self.timeline, period.slices.clone(), &self.joules).rate(pot, for_guess)
        });
        (period.slices.clone(), rate)
    }
}
