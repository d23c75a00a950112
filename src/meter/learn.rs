//! Keeps each model's weights fitted to the slices and readings so far.

use std::collections::BTreeMap;
use std::ops::Range;

use super::books::Period;
use super::fit::Row;
use super::models::{Model, Weights};
use super::request::Phase;
use super::timeline::start_of;
use super::work::Work;
use super::{Meter, Ticket};

/// The fit's cost grows with the cube of this. Models beyond it take over the place of an unused one.
const MOST_MODELS: usize = 12;
const MOST_SAVED: usize = 256;

/// Weights by model name.
pub type Learned = BTreeMap<String, Weights>;

impl Meter {
    pub fn learned(&self) -> Learned {
        let named = self.models.iter().filter(|model| !model.name.is_empty());
        let current = named.map(|model| (model.name.clone(), model.weights.clone()));
        self.saved.clone().into_iter().take(MOST_SAVED).chain(current).collect()
    }

    /// The server has said which model serves a request. This has no effect after its first token.
    pub fn identify(&mut self, ticket: &Ticket, name: &str) {
        let Some(from) =
            self.requests.get(&ticket.0).filter(|request| request.is_guessed()).map(|request| request.model)
        else {
            return;
        };
        if self.models[from].name == name {
            return;
        }
        let is_new = !self.saved.contains_key(name) && self.models.iter().all(|model| model.name != name);
        if self.models[from].name.is_empty() && is_new {
            return name.clone_into(&mut self.models[from].name);
        }
        let to = self.model_named(name);
        if let Some(request) = self.requests.get_mut(&ticket.0) {
            let guesses = request.unbook_all(&mut self.timeline);
            (request.model, request.phase) = (to, Phase::Prefill);
            self.models[from].queue.leave(request.place, self.now, None);
            request.place = self.models[to].queue.join(self.now, request.prompt.tokens as f64);
            request.last_progress.1 = self.models[to].clock;
            for (slice, work) in guesses {
                request.book(&mut self.timeline, slice, work.prefill_part());
            }
        }
    }

    pub(super) fn model_named(&mut self, name: &str) -> usize {
        let index = self.models.iter().position(|model| model.name == name).unwrap_or_else(|| self.add_model(name));
        self.models[index].last_used = self.now;
        index
    }

    fn add_model(&mut self, name: &str) -> usize {
        let mut index = self.models.len();
        if index == MOST_MODELS {
            let by_use = |a: &usize, b: &usize| self.models[*a].last_used.total_cmp(&self.models[*b].last_used);
            index = (0..MOST_MODELS).min_by(by_use).unwrap_or_default();
            // Work that is still held is priced by its model's place, so the newcomer can only share it.
            let held = self.timeline.range(self.timeline.first()..self.timeline.open() + 1);
            let has_work =
                held.filter_map(|slice| slice.batches().get(index)).any(|batch| batch.known != Work::default());
            if has_work || self.requests.values().any(|request| request.model == index) {
                return index;
            }
            let old = self.models.remove(index);
            self.saved.insert(old.name, old.weights);
            self.seconds_fit.forget(index);
            self.joules_fit.forget(index);
        }
        self.models.insert(index, Model::new(name, self.saved.remove(name).filter(Weights::is_usable)));
        self.publish_weights();
        index
    }

    pub(super) fn fit_seconds(&mut self) {
        let held = self.timeline.first()..self.timeline.open();
        if self.timeline.range(held.clone()).all(|slice| slice.busy == 0.0) {
            return;
        }
        let mut fit = self.seconds_fit.clone();
        self.seconds_rows(held).iter().for_each(|row| fit.add(row));
        let priors: Vec<Work> = self.models.iter().map(Model::prior_seconds).collect();
        for (model, seconds) in self.models.iter_mut().zip(fit.solve(&priors)) {
            // Until the next reading, each quantity keeps its power.
            let change = seconds.zip(model.weights.seconds, |new, old| new / old);
            let joules = model.weights.joules.map(|joules| joules.zip(change, |joules, change| joules * change));
            model.weights = Weights { seconds, joules };
        }
        self.publish_weights();
    }

    pub(super) fn fit_joules(&mut self) {
        let mut fit = self.joules_fit.clone();
        self.periods.iter().filter_map(|period| self.joules_row(period)).for_each(|row| fit.add(&row));
        let priors: Vec<Work> = self.models.iter().map(|model| model.prior_joules(self.busy_watts)).collect();
        let seen: Vec<bool> = (0..priors.len()).map(|model| fit.has_seen(model)).collect();
        for ((model, joules), seen) in self.models.iter_mut().zip(fit.solve(&priors)).zip(seen) {
            if seen {
                model.weights.joules = Some(joules);
            }
        }
        self.publish_weights();
    }

    pub(super) fn seconds_rows(&self, slices: Range<u64>) -> Vec<Row> {
        slices.map(|slice| self.row(slice..slice + 1, self.timeline[slice].busy)).collect()
    }

    pub(super) fn joules_row(&self, period: &Period) -> Option<Row> {
        let busy: f64 = self.timeline.range(period.slices.clone()).map(|slice| slice.busy).sum();
        let above_idle = period.joules?.to_f64() - period.idle_watts * (period.seconds() - busy);
        Some(self.row(period.slices.clone(), if busy > 0.0 { above_idle } else { 0.0 }))
    }

    /// An unstreamed request's count pins down the steps of its whole run, though not of any part of it.
    pub(super) fn learn_from_run(&mut self, model: usize, run: Range<f64>) {
        let mut row =
            Row { seconds: 0.0, work: vec![Work::default(); self.models.len()], took: 0.0, guessed_fraction: 0.0 };
        for (index, seconds) in self.timeline.overlaps(run) {
            let slice = &self.timeline[index];
            let part = seconds / slice.busy.max(seconds).max(f64::MIN_POSITIVE);
            for (sum, batch) in row.work.iter_mut().zip(slice.batches()) {
                *sum += batch.shared(batch.known + batch.guessed) * part;
            }
            row.took += slice.busy * part;
            if let Some(batch) = slice.batches().get(model).filter(|batch| batch.clock > 0.0) {
                row.seconds += seconds * batch.blind
                    / (batch.known.steps + batch.guessed.steps).max(batch.clock).sqrt()
                    / batch.clock.sqrt();
            }
        }
        self.seconds_fit.add_whole(&row);
    }

    fn row(&self, slices: Range<u64>, took: f64) -> Row {
        let mut work = vec![Work::default(); self.models.len()];
        let (mut known, mut guessed) = (0.0, 0.0);
        for slice in self.timeline.range(slices.clone()) {
            for (sum, batch) in work.iter_mut().zip(slice.batches()) {
                *sum += batch.shared(batch.known + batch.guessed);
            }
            // Steps that no stream showed were inferred from the weights, and would only confirm them.
            let is_blind = slice.batches().iter().any(|batch| batch.blind_fraction() > 0.5);
            *(if is_blind { &mut guessed } else { &mut known }) += slice.priced(&self.seconds, |batch| batch.known);
            guessed += slice.priced(&self.seconds, |batch| batch.guessed);
        }
        let guessed_fraction = if known > 0.0 { guessed / (known + guessed) } else { 1.0 };
        Row { seconds: start_of(slices.end) - start_of(slices.start), work, took, guessed_fraction }
    }

    fn publish_weights(&mut self) {
        self.seconds = self.models.iter().map(|model| model.weights.seconds).collect();
        self.joules = self.models.iter().map(|model| model.joules(self.busy_watts)).collect();
    }
}
