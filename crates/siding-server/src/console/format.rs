//! Formats numbers, durations and text for display.

use std::time::Duration;

use crate::util::units::format_duration;

/// Formats `value` with thousands separators.
pub fn format_integer(value: u64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", format_integer(value / 1000), value % 1000) }
}

/// Formats `count` followed by `noun`, which is pluralized unless `count` is 1.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_integer(count), if count == 1 { "" } else { "s" })
}

/// Formats `value` with about three digits and a metric suffix, as in `12.3k`.
pub fn format_compact_number(value: f64) -> String {
    let (scaled, suffix) = match value {
        1e6.. => (value / 1e6, "M"),
        1e3.. => (value / 1e3, "k"),
        _ => (value.max(0.0), ""),
    };
    let rounding_factor = match scaled {
        100.0.. => 1.0,
        1.0.. => 10.0,
        _ => 100.0,
    };
    format!("{}{suffix}", (scaled * rounding_factor).round() / rounding_factor)
}

pub fn format_seconds(seconds: f64) -> String {
    format_duration(Duration::from_secs_f64(seconds.max(0.0)))
}

/// Truncates `text` to `max_chars` characters, and appends an ellipsis if it was longer.
pub fn truncate_text(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
