//! Carries readings to the meter, and its overhead accounts to the ledger.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Books;
use crate::ledger::{Account, Posting};
use crate::meter::Overhead;
use crate::sensor::Update;
use crate::units::{Seconds, Usage};

const POSTING_SECONDS: u64 = 5;
const SAVING_SECONDS: u64 = 60;
/// Beyond its interval, a sensor that has not answered for this long has hung.
const HUNG_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct SensorState {
    last_answer: Duration,
    last_reading: Duration,
    is_failing: bool,
    unmeasured: Seconds,
}

#[derive(Clone, Copy, Debug)]
pub struct SensorHealth {
    pub is_up: bool,
    /// Since the end of the last reading.
    pub age: Duration,
    /// Time in the ledger, since the start, that no reading covered.
    pub unmeasured: Seconds,
}

impl Books {
    pub fn sensor_update(&self, update: Update) {
        let now = self.epoch.elapsed();
        match update {
            Update::Read(reading) => self.meter.lock().read(now, reading),
            Update::Lost(until) => self.meter.lock().skip(now, until),
            Update::Waiting | Update::Failing => {}
        }
        let mut state = self.sensor.lock();
        state.last_answer = now;
        match update {
            Update::Read(reading) => (state.last_reading, state.is_failing) = (reading.until, false),
            Update::Lost(_) | Update::Failing => state.is_failing = true,
            Update::Waiting => {}
        }
    }

    pub fn sensor_health(&self) -> SensorHealth {
        let (now, state) = (self.epoch.elapsed(), self.sensor.lock());
        let has_hung = now.saturating_sub(state.last_answer) > self.setup.reading_interval + HUNG_AFTER;
        SensorHealth {
            is_up: !state.is_failing && !has_hung && self.setup.energy_source != "estimate",
            age: now.saturating_sub(state.last_reading),
            unmeasured: state.unmeasured,
        }
    }

    /// Runs for as long as the process serves.
    pub async fn keep(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        for second in 1u64.. {
            ticks.tick().await;
            self.meter.lock().advance(self.epoch.elapsed());
            if second % POSTING_SECONDS == 0 {
                self.post_overhead();
            }
            if second % SAVING_SECONDS == 0 {
                self.save_weights();
            }
        }
    }

    /// Posts all that is left. Every request must be settled, and the sensor stopped, which outlasts their last slice.
    pub fn close(&self) {
        let now = self.epoch.elapsed();
        self.meter.lock().skip(now, now);
        self.post_overhead();
        self.save_weights();
    }

    fn post_overhead(&self) {
        let parts = self.meter.lock().take_overhead();
        let Some((ended, _)) = parts.last() else { return };
        let ended_at = Timestamp::now()
            .checked_sub(self.epoch.elapsed().saturating_sub(*ended))
            .unwrap_or_else(|_| Timestamp::now());
        let mut sum = Overhead::default();
        parts.iter().for_each(|(_, part)| sum += *part);
        self.sensor.lock().unmeasured += sum.unmeasured;
        for (account, usage) in Account::ALL.into_iter().zip([sum.idle, sum.loading, sum.unattributed, sum.adjustment])
        {
            let unmeasured = if account == Account::Idle { sum.unmeasured } else { Seconds::default() };
            if usage != Usage::default() || unmeasured != Seconds::default() {
                let (price, rates) = (self.setup.rates.price(usage), Arc::clone(&self.stated_rates));
                self.ledger.post(Posting { account, ended_at, usage, unmeasured, price, rates });
            }
        }
    }
}
