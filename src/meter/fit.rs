//! Online least squares for the price of each quantity, jointly for all models.
//!
//! Weights are fitted as logarithms. That keeps them positive, and lets the prior say "within a factor
//! of three of the usual ratio" while leaving the scale to the first reading.

use super::work::{QUANTITIES, Work};

/// Rows are averaged over about this long, so that a reading's ragged edges cancel.
const SMOOTHING_SECONDS: f64 = 1.5;
/// Busy time after which a row has lost most of its say.
const MEMORY_SECONDS: f64 = 600.0;
/// The scatter of a second's row, relative to a typical one.
const NOISE: f64 = 0.08;
/// A row with this part of its work guessed counts half.
const GUESS_TOLERANCE: f64 = 0.15;
/// For each quantity, the one that its weight is expected to keep a ratio to, and that ratio's spread in
/// natural logarithms. Steps set the scale.
const TIES: [(Option<usize>, f64); QUANTITIES] =
    [(None, 3.0), (Some(0), 1.0), (Some(1), 0.5), (Some(0), 0.8), (Some(0), 0.8)];

/// What was done over a stretch of time, and what it took.
pub struct Row {
    pub seconds: f64,
    /// By model.
    pub work: Vec<Work>,
    pub took: f64,
    pub guessed_fraction: f64,
}

/// The normal equations of the rows so far.
#[derive(Clone, Default)]
pub struct Fit {
    gram: Vec<Vec<f64>>,
    moment: Vec<f64>,
    took_squared: f64,
    rows: f64,
    smooth_work: Vec<f64>,
    smooth_took: f64,
    smooth_guessed: f64,
}

impl Fit {
    pub fn add(&mut self, row: &Row) {
        self.grow(row.work.len() * QUANTITIES);
        let fresh = 1.0 - (-row.seconds / SMOOTHING_SECONDS).exp();
        let blend = |smooth: &mut f64, amount: f64| *smooth += fresh * (amount / row.seconds - *smooth);
        for (smooth, amount) in self.smooth_work.iter_mut().zip(row.work.iter().flat_map(|work| work.to_array())) {
            blend(smooth, amount);
        }
        blend(&mut self.smooth_took, row.took);
        blend(&mut self.smooth_guessed, row.took * row.guessed_fraction);
        if row.work.iter().all(|work| *work == Work::default()) {
            return;
        }

        let doubt = self.smooth_guessed / self.smooth_took.abs().max(f64::MIN_POSITIVE) / GUESS_TOLERANCE;
        let say = row.seconds.min(8.0) / (1.0 + doubt * doubt);
        self.accumulate(&self.smooth_work.clone(), self.smooth_took, say, (-row.seconds / MEMORY_SECONDS).exp());
    }

    fn accumulate(&mut self, work: &[f64], took: f64, say: f64, kept: f64) {
        for ((line, moment), own) in self.gram.iter_mut().zip(&mut self.moment).zip(work) {
            *moment = kept * *moment + say * own * took;
            for (cell, other) in line.iter_mut().zip(work) {
                *cell = kept * *cell + say * own * other;
            }
        }
        self.took_squared = kept * self.took_squared + say * took * took;
        self.rows = kept * self.rows + say;
    }

    pub fn has_seen(&self, model: usize) -> bool {
        (model * QUANTITIES..(model + 1) * QUANTITIES).any(|index| self.moment.get(index).is_some_and(|sum| *sum > 0.0))
    }

    /// Clears a model's place for another.
    pub fn forget(&mut self, model: usize) {
        self.grow((model + 1) * QUANTITIES);
        for index in model * QUANTITIES..(model + 1) * QUANTITIES {
            self.gram[index].fill(0.0);
            self.gram.iter_mut().for_each(|line| line[index] = 0.0);
            self.moment[index] = 0.0;
            self.smooth_work[index] = 0.0;
        }
    }

    /// The likeliest weights of each model, by Gauss-Newton steps from the prior.
    pub fn solve(mut self, priors: &[Work]) -> Vec<Work> {
        let prior: Vec<f64> = priors.iter().flat_map(|work| work.to_array()).collect();
        self.grow(prior.len());
        let mut offsets = vec![0.0; prior.len()];
        let weights = |offsets: &[f64]| -> Vec<f64> { prior.iter().zip(offsets).map(|(p, o)| p * o.exp()).collect() };
        if self.took_squared > 0.0 {
            for round in 0..40 {
                let step = self.newton_step(&weights(&offsets), &offsets);
                let longest = step.iter().fold(0.0, |most: f64, part| most.max(part.abs()));
                if !step.iter().all(|part| part.is_finite()) || longest < 1e-3 {
                    break;
                }
                // The reach shrinks, so that steps which overshoot cannot swing for ever.
                let reach = 0.9f64.powi(round);
                offsets.iter_mut().zip(step).for_each(|(offset, part)| *offset += part * (reach / longest).min(1.0));
            }
        }
        weights(&offsets).as_chunks().0.iter().copied().map(Work::from_array).collect()
    }

    fn newton_step(&self, weights: &[f64], offsets: &[f64]) -> Vec<f64> {
        let precision = self.rows / (NOISE * NOISE * self.took_squared);
        let size = weights.len();
        let mut curvature = vec![vec![0.0; size]; size];
        let mut slope = vec![0.0; size];
        for i in 0..size {
            let predicted: f64 = self.gram[i].iter().zip(weights).map(|(cell, weight)| cell * weight).sum();
            slope[i] += precision * weights[i] * (self.moment[i] - predicted);
            for j in 0..size {
                curvature[i][j] += precision * weights[i] * weights[j] * self.gram[i][j];
            }
        }
        pull_to_prior(offsets, &mut curvature, &mut slope);
        eliminate(curvature, slope)
    }

    fn grow(&mut self, size: usize) {
        if size > self.moment.len() {
            self.gram.resize(size, Vec::new());
            self.gram.iter_mut().for_each(|line| line.resize(size, 0.0));
            self.moment.resize(size, 0.0);
            self.smooth_work.resize(size, 0.0);
        }
    }
}

/// Adds the prior to the equations of a step, and returns the negative log-likelihood that it gives `offsets`.
pub fn pull_to_prior(offsets: &[f64], curvature: &mut [Vec<f64>], slope: &mut [f64]) -> f64 {
    let mut loss = 0.0;
    for (i, offset) in offsets.iter().enumerate() {
        let (anchor, spread) = TIES[i % QUANTITIES];
        let anchor = anchor.map(|quantity| i - i % QUANTITIES + quantity);
        let (stiffness, gap) = (spread.powi(-2), offset - anchor.map_or(0.0, |j| offsets[j]));
        loss += stiffness * gap * gap / 2.0;
        slope[i] -= stiffness * gap;
        curvature[i][i] += stiffness;
        if let Some(j) = anchor {
            slope[j] += stiffness * gap;
            curvature[j][j] += stiffness;
            curvature[i][j] -= stiffness;
            curvature[j][i] -= stiffness;
        }
    }
    loss
}

/// Solves a positive definite system, which needs no pivoting.
pub fn eliminate(mut matrix: Vec<Vec<f64>>, mut right: Vec<f64>) -> Vec<f64> {
    for pivot in 0..right.len() {
        let line = matrix[pivot].clone();
        for other in (0..right.len()).filter(|other| *other != pivot) {
            let factor = matrix[other][pivot] / line[pivot];
            matrix[other].iter_mut().zip(&line).for_each(|(cell, above)| *cell -= factor * above);
            right[other] -= factor * right[pivot];
        }
    }
    right.iter().enumerate().map(|(index, value)| value / matrix[index][index]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRIOR: Work = Work { steps: 1.0, prompt: 0.005, attention: 1e-7, output: 0.005, context: 5e-6 };

    fn fit_to(truth: Work, rows: usize, fit: &mut Fit) -> Work {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..rows {
            let steps = 80.0 * random.f64();
            let work = Work { steps, prompt: 400.0 * random.f64(), output: steps * 4.0, ..Work::default() };
            fit.add(&Row { seconds: 1.0, work: vec![work], took: work.priced(&truth), guessed_fraction: 0.0 });
        }
        fit.clone().solve(&[PRIOR])[0]
    }

    #[test]
    fn one_row_rescales_the_prior() {
        let fitted = fit_to(PRIOR * 40.0, 1, &mut Fit::default());
        assert!((fitted.steps / 40.0 - 1.0).abs() < 0.03, "{fitted:?}");
    }

    #[test]
    fn rows_overrule_a_prior_that_is_far_off() {
        let fitted = fit_to(Work { prompt: 0.25, ..PRIOR }, 100, &mut Fit::default());
        assert!((fitted.prompt / 0.25 - 1.0).abs() < 0.05, "{fitted:?}");
    }

    #[test]
    fn old_rows_are_forgotten() {
        let mut fit = Fit::default();
        fit_to(PRIOR, 3000, &mut fit);
        let fitted = fit_to(PRIOR * 2.0, 3000, &mut fit);
        assert!((fitted.steps / 2.0 - 1.0).abs() < 0.05, "{fitted:?}");
    }
}
