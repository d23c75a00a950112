//! The recent past in quarter seconds: what work was done in each, and what has been paid for it.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};

use super::work::Work;
use crate::units::Usage;

pub const SLICE_SECONDS: f64 = 0.25;

/// One model's work in one slice.
#[derive(Clone, Default)]
pub struct Batch {
    /// Steps as they were counted at the time: the unit of every request's `steps` here.
    pub clock: f64,
    /// The part of `clock` that no stream bore out.
    pub blind: f64,
    /// The steps that the server took, as corrected since.
    pub steps: f64,
    /// Work seen in a stream or confirmed by final counts.
    pub known: Work,
    /// The part of `known` whose requests have paid.
    pub settled: Work,
    /// The part of `settled` that was only ever guessed.
    pub unconfirmed: Work,
    /// Work supposed of requests that have shown nothing yet.
    pub guessed: Work,
}

impl Batch {
    pub fn step(&mut self, steps: f64) {
        self.clock += steps;
        self.steps += steps;
    }

    pub fn blind_fraction(&self) -> f64 {
        if self.clock > 0.0 { self.blind / self.clock } else { 0.0 }
    }

    /// Turns steps taken part in into a share of them: a step shared by n gives each 1/n.
    pub fn shared(&self, work: Work) -> Work {
        let taking_part = (self.known.steps + self.guessed.steps).max(self.clock);
        let steps = if taking_part > 0.0 { work.steps * self.steps / taking_part } else { 0.0 };
        Work { steps, ..work }
    }
}

#[derive(Default)]
pub struct Slice {
    /// Seconds with a request at work.
    pub busy: f64,
    /// Seconds spent starting the server or loading a model.
    pub loading: f64,
    /// The sensor showed that nothing ran, whatever was in flight.
    pub dormant: bool,
    pub paid: Usage,
    batches: Vec<Batch>,
}

impl Slice {
    pub fn batch(&mut self, model: usize) -> &mut Batch {
        if self.batches.len() <= model {
            self.batches.resize(model + 1, Batch::default());
        }
        &mut self.batches[model]
    }

    /// By model, as far as the last one that has worked here.
    pub fn batches(&self) -> &[Batch] {
        &self.batches
    }

    /// The price of one part of every model's work.
    pub fn priced(&self, weights: &[Work], part: impl Fn(&Batch) -> Work) -> f64 {
        self.batches.iter().zip(weights).map(|(batch, weights)| batch.shared(part(batch)).priced(weights)).sum()
    }

    /// The busy seconds that other models' work leaves to `model`.
    pub fn left_to(&self, model: usize, seconds: &[Work]) -> f64 {
        let others = self.batches.iter().zip(seconds).enumerate().filter(|(other, _)| *other != model);
        let taken = others.map(|(_, (batch, seconds))| batch.shared(batch.known + batch.guessed).priced(seconds));
        // Some is always left, or a model that is priced too low would be given no time, and be priced lower still.
        (self.busy - taken.sum::<f64>()).max(self.busy * 0.1)
    }

    pub fn has_known_work(&self) -> bool {
        self.batches.iter().any(|batch| batch.known != Work::default())
    }

    pub fn fall_dormant(&mut self) {
        self.dormant = true;
        self.busy = 0.0;
        self.batches.clear();
    }
}

/// Slices are numbered from the meter's start. The last is still open.
pub struct Timeline {
    first: u64,
    slices: VecDeque<Slice>,
}

impl Timeline {
    pub fn new() -> Self {
        Self { first: 0, slices: VecDeque::from([Slice::default()]) }
    }

    pub fn first(&self) -> u64 {
        self.first
    }

    pub fn open(&self) -> u64 {
        self.first + self.slices.len() as u64 - 1
    }

    pub fn close_slice(&mut self) {
        self.slices.push_back(Slice::default());
    }

    pub fn drop_before(&mut self, slice: u64) {
        self.slices.drain(..(slice - self.first) as usize);
        self.first = slice;
    }

    pub fn range(&self, slices: Range<u64>) -> impl Iterator<Item = &Slice> {
        self.slices.range((slices.start - self.first) as usize..(slices.end - self.first) as usize)
    }

    /// The slices still held that `time` touches, each with the seconds of it that fall there.
    pub fn overlaps(&self, time: Range<f64>) -> impl DoubleEndedIterator<Item = (u64, f64)> + use<> {
        let slices = slice_at(time.start).max(self.first)..slice_at(time.end).min(self.open()) + 1;
        slices.map(move |slice| (slice, (time.end.min(start_of(slice + 1)) - time.start.max(start_of(slice))).max(0.0)))
    }
}

impl Index<u64> for Timeline {
    type Output = Slice;
    fn index(&self, slice: u64) -> &Slice {
        &self.slices[(slice - self.first) as usize]
    }
}

impl IndexMut<u64> for Timeline {
    fn index_mut(&mut self, slice: u64) -> &mut Slice {
        &mut self.slices[(slice - self.first) as usize]
    }
}

pub fn slice_at(seconds: f64) -> u64 {
    (seconds / SLICE_SECONDS) as u64
}

pub fn start_of(slice: u64) -> f64 {
    slice as f64 * SLICE_SECONDS
}
