//! Charts, as SVG that scales to its container. Labels are HTML, so that scaling does not distort them.

use maud::{Markup, html};

use super::format::format_seconds;
use crate::service::metrics_history::{QueueTrend, RECENT_SECONDS};

const CHART_STEP_COUNT: usize = 60;
const SPARKLINE_STEP_COUNT: usize = 20;

/// Computes the value of a series `age_seconds` ago. Rates are averaged over `step_seconds`.
pub type ComputeValue = fn(trend: &QueueTrend, age_seconds: f64, step_seconds: f64) -> f64;

pub struct Chart {
    pub title: &'static str,
    pub format_value: fn(f64) -> String,
    pub series: &'static [Series],
}

pub struct Series {
    label: &'static str,
    color_class: &'static str,
    compute_value: ComputeValue,
}

impl Series {
    pub const fn new(label: &'static str, color_class: &'static str, compute_value: ComputeValue) -> Self {
        Self { label, color_class, compute_value }
    }

    /// Returns up to `step_count + 1` values over `span_seconds`, newest first, ending at the start of `trend`.
    fn compute_values(&self, trend: &QueueTrend, span_seconds: f64, step_count: usize) -> Vec<f64> {
        let step_seconds = span_seconds / step_count as f64;
        (0..=step_count)
            .map(|index| index as f64 * step_seconds)
            .take_while(|age_seconds| *age_seconds <= trend.get_span_seconds())
            .map(|age_seconds| (self.compute_value)(trend, age_seconds, step_seconds).max(0.0))
            .collect()
    }

    /// Renders `values` as a line and a filled area, in a view box that is `step_count` wide and 100 high.
    fn render_area(&self, values: &[f64], axis_max: f64, step_count: usize) -> Markup {
        debug_assert!(values.len() <= step_count + 1);
        let format_point =
            |(index, value): (usize, &f64)| format!("{},{:.1} ", step_count - index, 100.0 - 100.0 * value / axis_max);
        let points: String = values.iter().enumerate().map(format_point).collect();
        let oldest_x = step_count + 1 - values.len().max(1);
        html! {
            g.(self.color_class) {
                polygon points={ (points) (oldest_x) ",100 " (step_count) ",100" } {}
                polyline points=(points) {}
            }
        }
    }
}

/// Returns an upper bound of `values` that is 1, 2, 4, 6 or 8 times a power of ten, so that its half is also round.
fn compute_axis_max(values: impl Iterator<Item = f64>) -> f64 {
    let max_value = values.fold(0.0, f64::max);
    // The minimum of 0.02 keeps the middle label representable with two decimals.
    let max_value = if max_value > 0.0 { max_value.max(0.02) } else { 2.0 };
    let magnitude = 10_f64.powf(max_value.log10().floor());
    let candidates = [1.0, 2.0, 4.0, 6.0, 8.0].map(|factor| factor * magnitude);
    candidates.into_iter().find(|candidate| *candidate >= max_value).unwrap_or(10.0 * magnitude)
}

impl Chart {
    /// Renders the last `span_seconds` of `trend`.
    pub fn render_trend(&self, trend: &QueueTrend, span_seconds: f64) -> Markup {
        let series_values: Vec<_> =
            self.series.iter().map(|series| series.compute_values(trend, span_seconds, CHART_STEP_COUNT)).collect();
        let axis_max = compute_axis_max(series_values.iter().flatten().copied());
        let format_tooltip = |index: usize| {
            let mut tooltip = format!("{} ago", format_seconds(index as f64 * span_seconds / CHART_STEP_COUNT as f64));
            for (series, values) in self.series.iter().zip(&series_values) {
                tooltip += &format!("\n{}: {}", series.label, (self.format_value)(values[index]));
            }
            tooltip
        };
        html! {
            figure.card.chart {
                figcaption {
                    h2 { (self.title) }
                    ul.legend { @for series in self.series { li { i.swatch.(series.color_class) {} (series.label) } } }
                }
                .y-axis aria-hidden="true" {
                    @for fraction in [1.0, 0.5, 0.0] { span { ((self.format_value)(axis_max * fraction)) } }
                }
                svg viewBox={ "0 0 " (CHART_STEP_COUNT) " 100" } preserveAspectRatio="none" role="img"
                    aria-label=(format_tooltip(0)) {
                    @for y in [0, 50, 100] { line x1="0" x2=(CHART_STEP_COUNT) y1=(y) y2=(y) {} }
                    // The order is reversed so that the first series is on top.
                    @for (series, values) in self.series.iter().zip(&series_values).rev() {
                        (series.render_area(values, axis_max, CHART_STEP_COUNT))
                    }
                    @for index in 0..series_values[0].len().min(CHART_STEP_COUNT) {
                        rect x=(CHART_STEP_COUNT - index - 1) width="1" height="100" {
                            title { (format_tooltip(index)) }
                        }
                    }
                }
                .x-axis aria-hidden="true" {
                    span { (format_seconds(span_seconds)) " ago" }
                    span { (format_seconds(span_seconds / 2.0)) " ago" }
                    span { "now" }
                }
            }
        }
    }
}

pub const READY_SERIES: Series =
    Series::new("Ready", "ready", |trend, age, _| trend.get_value(|sample| sample.ready.into(), age));

/// Renders the ready count over the last ten minutes.
pub fn render_sparkline(trend: &QueueTrend) -> Markup {
    let values = READY_SERIES.compute_values(trend, RECENT_SECONDS, SPARKLINE_STEP_COUNT);
    let axis_max = values.iter().copied().fold(1.0, f64::max);
    html! {
        svg.sparkline viewBox={ "0 0 " (SPARKLINE_STEP_COUNT) " 100" } preserveAspectRatio="none" aria-hidden="true" {
            (READY_SERIES.render_area(&values, axis_max, SPARKLINE_STEP_COUNT))
        }
    }
}
