//! Case results, and their output as tables and JSON.

use serde::Serialize;
use serde_json::json;
use sysinfo::System;

use crate::suites::Suite;

const COLUMN_HEADERS: [&str; 6] = ["Workload", "Siding", "Baseline", "Ratio", "Target", "Result"];
/// The number of leading columns that contain measurements rather than targets.
const MEASUREMENT_COLUMN_COUNT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    PerSecond,
    Millis,
    Bytes,
    Megabytes,
    PercentOfCore,
}

impl Unit {
    fn is_higher_better(self) -> bool {
        self == Self::PerSecond
    }

    fn format_value(self, value: f64) -> String {
        let suffix = match self {
            Self::PerSecond => "/s",
            Self::Millis => " ms",
            Self::Bytes => " B",
            Self::Megabytes => " MB",
            Self::PercentOfCore => "% of a core",
        };
        format_number(value) + suffix
    }
}

/// Formats `value` with about three significant digits, or as an integer with thousands separators from 100 up.
pub fn format_number(value: f64) -> String {
    match value {
        100.0.. => format_count(value.round() as u64),
        10.0.. => format!("{value:.1}"),
        0.1.. | ..=0.0 => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

/// Formats `count` with thousands separators.
pub fn format_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// A minimum for a rate, and a maximum for any other unit.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    #[serde(rename = "figure")]
    Value(f64),
    Ratio(f64),
}

/// The reason that a measurement has no value.
#[derive(Clone, Debug, thiserror::Error)]
pub enum MeasurementError {
    #[error("skipped: {0}")]
    Skipped(String),
    #[error("failed: {0}")]
    Failed(String),
}

impl From<anyhow::Error> for MeasurementError {
    /// Preserves a wrapped `MeasurementError`. Any other error becomes one line, to fit in a table cell.
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Failed(format!("{error:#}").replace('\n', " ")))
    }
}

pub type Measurement = Result<f64, MeasurementError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CaseStatus {
    Met,
    Missed,
    /// The case has no target.
    Measured,
    Skipped,
    Failed,
}

#[derive(Clone)]
pub struct Baseline {
    pub name: String,
    pub measurement: Measurement,
}

#[derive(Clone)]
pub struct CaseResult {
    pub suite: Suite,
    pub name: String,
    pub unit: Unit,
    pub siding: Measurement,
    pub baseline: Option<Baseline>,
    pub target: Option<Target>,
}

impl CaseResult {
    fn get_baseline_value(&self) -> Option<f64> {
        self.baseline.as_ref()?.measurement.as_ref().ok().copied()
    }

    fn compute_ratio(&self) -> Option<f64> {
        Some(self.siding.as_ref().ok()? / self.get_baseline_value()?)
    }

    /// Returns the ratio to the baseline, inverted if necessary so that a higher value is better.
    pub fn compute_speedup(&self) -> Option<f64> {
        let ratio = self.compute_ratio()?;
        Some(if self.unit.is_higher_better() { ratio } else { ratio.recip() })
    }

    fn get_error(&self) -> Option<&MeasurementError> {
        self.siding.as_ref().err().or_else(|| self.baseline.as_ref()?.measurement.as_ref().err())
    }

    /// A failure of either measurement fails the case. A skipped baseline does not affect a `Target::Value`.
    pub fn compute_status(&self) -> CaseStatus {
        if matches!(self.get_error(), Some(MeasurementError::Failed(_))) {
            return CaseStatus::Failed;
        }
        let (actual, expected) = match self.target {
            Some(Target::Value(expected)) => (self.siding.clone().ok(), expected),
            Some(Target::Ratio(expected)) => (self.compute_ratio(), expected),
            None if self.get_error().is_some() => return CaseStatus::Skipped,
            None => return CaseStatus::Measured,
        };
        let Some(actual) = actual else { return CaseStatus::Skipped };
        let is_met = if self.unit.is_higher_better() { actual >= expected } else { actual <= expected };
        if is_met { CaseStatus::Met } else { CaseStatus::Missed }
    }

    /// Returns one cell for each of [`COLUMN_HEADERS`].
    pub fn format_cells(&self) -> [String; 6] {
        let format_measurement = |measurement: &Measurement| match measurement {
            Ok(value) => self.unit.format_value(*value),
            Err(_) => "-".to_owned(),
        };
        let baseline = match &self.baseline {
            Some(baseline) => format!("{} ({})", format_measurement(&baseline.measurement), baseline.name),
            None => String::new(),
        };
        let ratio = self.compute_ratio().map(|ratio| format_number(ratio) + "×").unwrap_or_default();
        let comparison = if self.unit.is_higher_better() { "≥" } else { "≤" };
        let target = match self.target {
            Some(Target::Value(value)) => format!("{comparison} {}", self.unit.format_value(value)),
            Some(Target::Ratio(ratio)) => format!("{comparison} {}×", format_number(ratio)),
            None => String::new(),
        };
        let status = match self.compute_status() {
            CaseStatus::Met => "met".to_owned(),
            CaseStatus::Missed => "missed".to_owned(),
            _ => self.get_error().map(MeasurementError::to_string).unwrap_or_default(),
        };
        [self.name.clone(), format_measurement(&self.siding), baseline, ratio, target, status]
    }
}

fn group_by_suite(results: &[CaseResult]) -> impl Iterator<Item = &[CaseResult]> {
    results.chunk_by(|left, right| left.suite == right.suite)
}

/// Formats a table for each suite, with targets and statuses, and with the columns aligned for a terminal.
pub fn format_terminal_report(results: &[CaseResult]) -> String {
    let mut report = String::new();
    for suite_results in group_by_suite(results) {
        let mut rows = vec![COLUMN_HEADERS.map(str::to_owned)];
        rows.extend(suite_results.iter().map(CaseResult::format_cells));
        let column_widths: [usize; 6] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        rows.insert(1, column_widths.map(|width| "-".repeat(width)));
        report += &format!("\n### {:?}\n\n", suite_results[0].suite);
        for row in rows {
            report.extend(row.iter().zip(column_widths).map(|(cell, width)| format!("| {cell:width$} ")));
            report += "|\n";
        }
    }
    report
}

/// Formats a Markdown table for each suite as the manual shows it: measurements and ratios, without targets. A value
/// that was skipped or failed appears as `-`.
pub fn format_markdown_report(results: &[CaseResult]) -> String {
    let mut report = String::new();
    for suite_results in group_by_suite(results) {
        report += &format!("## {:?}\n\n", suite_results[0].suite);
        report += &format_markdown_row(&COLUMN_HEADERS[..MEASUREMENT_COLUMN_COUNT]);
        report += &format_markdown_row(&["---"; MEASUREMENT_COLUMN_COUNT]);
        for result in suite_results {
            report += &format_markdown_row(&result.format_cells()[..MEASUREMENT_COLUMN_COUNT]);
        }
        report += "\n";
    }
    report
}

fn format_markdown_row(cells: &[impl AsRef<str>]) -> String {
    let mut row = "|".to_owned();
    for cell in cells.iter().map(AsRef::as_ref) {
        if !cell.is_empty() {
            row += " ";
            row += cell;
        }
        row += " |";
    }
    row + "\n"
}

pub fn format_json_report(results: &[CaseResult], is_quick: bool) -> String {
    let encode_case = |result: &CaseResult| {
        let baseline = result.baseline.as_ref();
        json!({
            "suite": result.suite,
            "work": result.name,
            "unit": result.unit,
            "siding": result.siding.as_ref().ok(),
            "baseline": baseline.map(|baseline| json!({"name": baseline.name, "figure": result.get_baseline_value()})),
            "ratio": result.compute_ratio(),
            "target": result.target,
            "verdict": result.compute_status(),
            "trouble": result.get_error().map(MeasurementError::to_string),
        })
    };
    let cases: Vec<_> = results.iter().map(encode_case).collect();
    let mut system = System::new();
    system.refresh_cpu_all();
    system.refresh_memory();
    let machine = json!({
        "system": System::long_os_version(),
        "processor": system.cpus().first().map(|cpu| cpu.brand()),
        "cores": system.cpus().len(),
        "memory_bytes": system.total_memory(),
    });
    format!("{:#}\n", json!({"machine": machine, "quick": is_quick, "cases": cases}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_result(unit: Unit, siding: f64, baseline: Measurement, target: Target) -> CaseResult {
        CaseResult {
            suite: Suite::Library,
            name: "push".to_owned(),
            unit,
            siding: Ok(siding),
            baseline: Some(Baseline { name: "channel".to_owned(), measurement: baseline }),
            target: Some(target),
        }
    }

    #[test]
    fn target_is_minimum_for_rate_and_maximum_for_other_units() {
        let compute_status =
            |unit, siding, baseline, target| build_result(unit, siding, Ok(baseline), target).compute_status();
        assert_eq!(compute_status(Unit::PerSecond, 30.0, 10.0, Target::Ratio(2.0)), CaseStatus::Met);
        assert_eq!(compute_status(Unit::PerSecond, 19.0, 10.0, Target::Ratio(2.0)), CaseStatus::Missed);
        assert_eq!(compute_status(Unit::Millis, 4.0, 10.0, Target::Ratio(0.5)), CaseStatus::Met);
        assert_eq!(compute_status(Unit::Millis, 11.0, 50.0, Target::Value(10.0)), CaseStatus::Missed);
    }

    #[test]
    fn ratio_target_is_not_met_without_baseline_value() {
        let compute_status =
            |error| build_result(Unit::PerSecond, 30.0, Err(error), Target::Ratio(2.0)).compute_status();
        assert_eq!(compute_status(MeasurementError::Skipped(String::new())), CaseStatus::Skipped);
        assert_eq!(compute_status(MeasurementError::Failed(String::new())), CaseStatus::Failed);
    }

    #[test]
    fn markdown_report_has_measurements_and_no_targets() {
        let with_baseline = build_result(Unit::PerSecond, 1500.0, Ok(1000.0), Target::Ratio(2.0));
        let without_baseline = CaseResult { baseline: None, ..with_baseline.clone() };
        let expected = "## Library\n\n\
                        | Workload | Siding | Baseline | Ratio |\n\
                        | --- | --- | --- | --- |\n\
                        | push | 1,500/s | 1,000/s (channel) | 1.50× |\n\
                        | push | 1,500/s | | |\n\n";
        assert_eq!(format_markdown_report(&[with_baseline, without_baseline]), expected);
    }
}
