//! Selects benchmark cases, runs them and collects their results.

use std::{
    cell::{Cell, RefCell},
    cmp::Ordering,
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{
    FutureExt, TryFutureExt,
    future::{LocalBoxFuture, Shared},
};

use crate::{
    Options,
    report::{Baseline, CaseResult, Measurement, MeasurementError, Target, Unit},
    suites::Suite,
};

type MeasurementFuture<'a> = LocalBoxFuture<'a, Result<f64>>;

pub struct Runner {
    pub options: Options,
    pub current_suite: Cell<Suite>,
    is_interleaving: Cell<bool>,
    results: RefCell<Vec<CaseResult>>,
    /// Keyed by case or baseline name, so that a baseline that several cases share is measured once.
    measurement_cache: RefCell<HashMap<String, Measurement>>,
}

impl Runner {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            current_suite: Cell::new(Suite::Library),
            is_interleaving: Cell::new(false),
            results: RefCell::default(),
            measurement_cache: RefCell::default(),
        }
    }

    /// Returns `quick_value` under `--quick`, and otherwise `full_value`.
    pub fn select_scale<T>(&self, full_value: T, quick_value: T) -> T {
        if self.options.quick { quick_value } else { full_value }
    }

    /// Returns the duration of one load. It is shorter for interleaved cases, which repeat, and for the `wide` suite,
    /// which has over a hundred loads and only detects large differences.
    pub fn get_load_duration(&self) -> Duration {
        let is_short = self.current_suite.get() == Suite::Wide || self.is_interleaving.get();
        Duration::from_secs(if is_short { 1 } else { self.select_scale(2, 1) })
    }

    pub fn define_case(&self, name: impl Into<String>, unit: Unit) -> Case<'_> {
        Case { runner: self, name: name.into(), unit, target: None, baseline: None }
    }

    /// Defines a case that measures cycles or messages per second.
    pub fn define_rate_case(&self, name: impl Into<String>) -> Case<'_> {
        self.define_case(name, Unit::PerSecond)
    }

    pub fn get_results(&self) -> Vec<CaseResult> {
        self.results.borrow().clone()
    }

    /// Sorts the results of the current suite by ascending speedup. Results without a baseline go last.
    pub fn sort_suite_results(&self) {
        let mut results = self.results.borrow_mut();
        let suite = self.current_suite.get();
        let start_index = results.iter().position(|result| result.suite == suite).unwrap_or(results.len());
        let get_sort_key = |result: &CaseResult| result.compute_speedup().unwrap_or(f64::INFINITY);
        results[start_index..].sort_by(|left, right| get_sort_key(left).total_cmp(&get_sort_key(right)));
    }

    async fn measure_cached(&self, name: &str, future: MeasurementFuture<'_>) -> Measurement {
        if let Some(cached) = self.measurement_cache.borrow().get(name) {
            return cached.clone();
        }
        let measurement = self.measure_with_timeout(future).await;
        self.measurement_cache.borrow_mut().insert(name.to_owned(), measurement.clone());
        measurement
    }

    async fn measure_with_timeout(&self, future: MeasurementFuture<'_>) -> Measurement {
        let timeout = Duration::from_secs(self.select_scale(600, 90));
        match tokio::time::timeout(timeout, future).await {
            Ok(result) => result.map_err(MeasurementError::from),
            Err(_) => Err(MeasurementError::Failed(format!("the measurement timed out after {timeout:?}"))),
        }
    }
}

/// A builder for one row of the report. Its futures run only if `--only` selects the case.
#[must_use]
pub struct Case<'a> {
    runner: &'a Runner,
    name: String,
    unit: Unit,
    target: Option<Target>,
    baseline: Option<(String, MeasurementFuture<'a>)>,
}

/// One round of an interleaved case.
struct Round {
    siding: Measurement,
    baseline: Measurement,
}

impl Round {
    /// Returns `None` if either measurement failed or was skipped.
    fn compute_ratio(&self) -> Option<f64> {
        Some(self.siding.as_ref().ok()? / self.baseline.as_ref().ok()?)
    }
}

impl<'a> Case<'a> {
    /// Sets the target for the measured value: a minimum for a rate, and a maximum for any other unit.
    pub fn target_value(self, value: f64) -> Self {
        Self { target: Some(Target::Value(value)), ..self }
    }

    /// Sets the target for the measured value divided by the baseline's, in the same direction as `target_value`.
    pub fn target_ratio(self, ratio: f64) -> Self {
        Self { target: Some(Target::Ratio(ratio)), ..self }
    }

    pub fn baseline(self, name: impl Into<String>, future: impl Future<Output = Result<f64>> + 'a) -> Self {
        Self { baseline: Some((name.into(), future.boxed_local())), ..self }
    }

    /// Measures Siding with `future`, then the baseline, and records the result. The future is boxed so that a suite's
    /// future does not contain the state of all its cases.
    pub fn run_once(self, future: impl Future<Output = Result<f64>> + 'a) -> LocalBoxFuture<'a, ()> {
        self.run_boxed(future.boxed_local()).boxed_local()
    }

    async fn run_boxed(mut self, future: MeasurementFuture<'a>) {
        if !self.is_selected() {
            return;
        }
        let started_at = Instant::now();
        let siding = self.runner.measure_cached(&self.name, future).await;
        let is_skipped = matches!(siding, Err(MeasurementError::Skipped(_)));
        let mut baseline = None;
        if !is_skipped && let Some((name, future)) = self.baseline.take() {
            let measurement = self.runner.measure_cached(&name, future).await;
            baseline = Some(Baseline { name, measurement });
        }
        self.record_result(siding, baseline, started_at);
    }

    /// Alternates between Siding and the baseline, and records the round with the median ratio. This cancels drift in
    /// the machine's speed, which matters when the ratio is close to its target.
    pub async fn run_interleaved(
        self,
        baseline_name: impl Into<String>,
        measure_baseline: impl AsyncFn() -> Result<f64>,
        measure_siding: impl AsyncFn() -> Result<f64>,
    ) {
        if !self.is_selected() {
            return;
        }
        let runner = self.runner;
        let started_at = Instant::now();
        let mut rounds: Vec<Round> = Vec::new();
        runner.is_interleaving.set(true);
        while rounds.len() < runner.select_scale(5, 1) && rounds.iter().all(|round| round.compute_ratio().is_some()) {
            let siding = runner.measure_with_timeout(measure_siding().boxed_local()).await;
            let baseline = runner.measure_with_timeout(measure_baseline().boxed_local()).await;
            rounds.push(Round { siding, baseline });
        }
        runner.is_interleaving.set(false);

        // A round with an error has no ratio, so it sorts first. It is reported instead of the median.
        rounds
            .sort_by(|left, right| left.compute_ratio().partial_cmp(&right.compute_ratio()).unwrap_or(Ordering::Equal));
        let has_error = rounds[0].compute_ratio().is_none();
        let round = rounds.swap_remove(if has_error { 0 } else { rounds.len() / 2 });
        let baseline = Baseline { name: baseline_name.into(), measurement: round.baseline };
        self.record_result(round.siding, Some(baseline), started_at);
    }

    fn is_selected(&self) -> bool {
        let filter = self.runner.options.only.as_ref();
        filter.is_none_or(|text| self.name.to_lowercase().contains(&text.to_lowercase()))
    }

    fn record_result(self, siding: Measurement, baseline: Option<Baseline>, started_at: Instant) {
        let Self { runner, name, unit, target, .. } = self;
        let result = CaseResult { suite: runner.current_suite.get(), name, unit, siding, baseline, target };
        eprintln!("[{:5.1} s] {}", started_at.elapsed().as_secs_f64(), result.format_cells().join("  "));
        runner.results.borrow_mut().push(result);
    }
}

/// A fixture or measurement that several cases share. It is computed on first use, so unselected cases cost nothing.
pub struct LazyResult<'a, T>(Shared<LocalBoxFuture<'a, Result<T, MeasurementError>>>);

impl<'a, T: Clone + 'a> LazyResult<'a, T> {
    pub fn new(future: impl Future<Output = Result<T>> + 'a) -> Self {
        Self(future.map_err(MeasurementError::from).boxed_local().shared())
    }

    pub async fn get_value(&self) -> Result<T> {
        Ok(self.0.clone().await?)
    }

    pub async fn select_field(&self, select: impl FnOnce(T) -> f64) -> Result<f64> {
        self.get_value().await.map(select)
    }
}

/// Returns the value of the command-line option `flag`, or an error that skips the case if the option is not set.
pub fn require_option<'a, T>(value: &'a Option<T>, flag: &str) -> Result<&'a T> {
    Ok(value.as_ref().ok_or_else(|| MeasurementError::Skipped(format!("{flag} is not set")))?)
}
