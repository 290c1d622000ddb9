//! Renders the speedups as an SVG bar chart with a logarithmic scale.

use crate::{
    report::{CaseResult, format_number},
    suites::Suite,
};

const TITLE: &str = "Siding relative to each baseline. Higher is better.";
const FONT_STYLE: &str = "font: 11px sans-serif";
const CHART_WIDTH: usize = 1100;
const ROW_HEIGHT: usize = 20;
const HEADER_HEIGHT: usize = 50;
/// The x coordinate of a speedup of 1.
const PARITY_X: f64 = 820.0;
/// The width of a factor of 10.
const DECADE_WIDTH: f64 = 100.0;

struct Bar<'a> {
    case_name: &'a str,
    baseline_name: &'a str,
    speedup: f64,
}

fn compute_x_coordinate(speedup: f64) -> f64 {
    (PARITY_X + speedup.log10().clamp(-1.0, 2.2) * DECADE_WIDTH).round()
}

/// Omits the `wide` and `features` suites, which mostly compare Siding with itself, to keep the chart small.
fn list_bars(results: &[CaseResult]) -> Vec<Bar<'_>> {
    results
        .iter()
        .filter(|result| !matches!(result.suite, Suite::Wide | Suite::Features))
        .filter_map(|result| {
            let baseline = result.baseline.as_ref()?;
            Some(Bar { case_name: &result.name, baseline_name: &baseline.name, speedup: result.compute_speedup()? })
        })
        .collect()
}

pub fn render_svg(results: &[CaseResult]) -> String {
    let bars = list_bars(results);
    let height = HEADER_HEIGHT + ROW_HEIGHT * bars.len() + 10;
    let mut elements = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {CHART_WIDTH} {height}" style="{FONT_STYLE}">"#
        ),
        format!(r#"<rect width="{CHART_WIDTH}" height="{height}" fill="white"/>"#),
        format!(r#"<text x="10" y="20" font-size="14">{TITLE}</text>"#),
    ];
    for speedup in [0.1, 1.0, 10.0, 100.0] {
        let x = compute_x_coordinate(speedup);
        elements.push(format!(r#"<path d="M{x} 44V{height}" stroke="gainsboro"/>"#));
        elements.push(format!(r#"<text x="{x}" y="40" text-anchor="middle">{speedup}×</text>"#));
    }
    let label_x = compute_x_coordinate(0.1) - 8.0;
    for (row_index, bar) in bars.into_iter().enumerate() {
        let center_y = HEADER_HEIGHT + ROW_HEIGHT * row_index + ROW_HEIGHT / 2;
        let text_y = center_y + 4;
        let end_x = compute_x_coordinate(bar.speedup);
        let value_x = end_x.max(PARITY_X) + 6.0;
        let label = format!(r#"{} <tspan fill="gray">vs. {}</tspan>"#, bar.case_name, bar.baseline_name);
        elements.push(format!(r#"<text x="{label_x}" y="{text_y}" text-anchor="end">{label}</text>"#));
        elements.push(format!(r#"<path d="M{PARITY_X} {center_y}H{end_x}" stroke="steelblue" stroke-width="12"/>"#));
        elements.push(format!(r#"<text x="{value_x}" y="{text_y}">{}×</text>"#, format_number(bar.speedup)));
    }
    elements.join("\n") + "\n</svg>\n"
}
