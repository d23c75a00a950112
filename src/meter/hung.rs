//! Finds the requests that are in flight while the server does nothing for them.

use std::ops::Range;

use super::Meter;
use super::request::Phase;
use super::timeline::{SLICE_SECONDS, start_of};

impl Meter {
    /// Idle power without progress means that nothing ran, unless work is known to draw no more here.
    pub(super) fn notice_dormancy(&mut self, slices: Range<u64>, watts: f64) {
        let step_watts = self.seconds.iter().zip(&self.joules).map(|(seconds, joules)| joules.steps / seconds.steps);
        let would_show = step_watts.into_iter().all(|watts| self.idle.is_exceeded_by(watts * 0.8));
        let waited = self
            .timeline
            .range(slices.clone())
            .all(|slice| slice.busy > SLICE_SECONDS * 0.99 && !slice.has_known_work());
        let rested = self.timeline.range(slices.clone()).all(|slice| slice.busy == 0.0);
        if would_show && (waited || rested) && !self.idle.is_exceeded_by(watts) {
            for request in self.requests.values_mut() {
                request.unbook(&mut self.timeline, slices.clone(), |work| work);
                if waited && request.is_guessed() && request.arrived <= start_of(slices.start) {
                    request.phase = Phase::Hung;
                    self.models[request.model].schedule.strike(request.ticket);
                }
            }
            slices.for_each(|slice| self.timeline[slice].fall_dormant());
        }
    }

    /// Beside others' work, which explains a reading, the time that was put down to a hung request was idle.
    pub(super) fn acquit_hung(&mut self, slices: Range<u64>) {
        let has_company =
            self.timeline.range(slices.clone()).flat_map(|slice| slice.batches()).any(|batch| batch.steps > 0.0);
        for request in self.requests.values_mut().filter(|request| has_company && request.phase == Phase::Hung) {
            for (slice, work) in request.unbook(&mut self.timeline, slices.clone(), |work| work) {
                let slice = &mut self.timeline[slice];
                slice.busy = (slice.busy - work.priced(&self.seconds[request.model])).max(0.0);
            }
        }
    }
}
