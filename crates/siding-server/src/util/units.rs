//! Parsing and formatting sizes and durations with units.

use std::time::Duration;

const KB: u64 = 1 << 10;
pub const MB: u64 = 1 << 20;
pub const GB: u64 = 1 << 30;
const TB: u64 = 1 << 40;
const SECONDS_PER_DAY: f64 = 86_400.0;

/// Splits `text` into its leading non-negative number and its unit suffix, which can be empty.
fn split_number_and_unit(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let unit_index = text.find(|character: char| !character.is_ascii_digit() && character != '.');
    let (number, unit) = text.split_at(unit_index.unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim_start()))
}

/// Parses a size into bytes. A number without a unit is multiplied by `default_unit_bytes`. A kilobyte is 1,024 bytes.
pub fn parse_size(text: &str, default_unit_bytes: u64) -> Result<u64, String> {
    let build_error = || format!("{text:?} is not a size, such as 512MB or 5GB");
    let (number, unit) = split_number_and_unit(text).ok_or_else(build_error)?;
    let unit_bytes = match unit.to_ascii_uppercase().as_str() {
        "" => default_unit_bytes,
        "B" => 1,
        "K" | "KB" | "KIB" => KB,
        "M" | "MB" | "MIB" => MB,
        "G" | "GB" | "GIB" => GB,
        "T" | "TB" | "TIB" => TB,
        _ => return Err(build_error()),
    };
    let size_bytes = number * unit_bytes as f64;
    if size_bytes >= i64::MAX as f64 {
        return Err(build_error());
    }
    Ok(size_bytes as u64)
}

pub fn parse_megabytes(text: &str) -> Result<u64, String> {
    parse_size(text, MB)
}

pub fn parse_gigabytes(text: &str) -> Result<u64, String> {
    parse_size(text, GB)
}

/// Parses a duration, which must have a unit. A month is 30 days and a year is 365 days.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    parse_duration_with_default_unit(text, None)
}

/// Parses a duration. A number without a unit is in seconds.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    parse_duration_with_default_unit(text, Some(1.0))
}

fn parse_duration_with_default_unit(text: &str, default_unit_seconds: Option<f64>) -> Result<Duration, String> {
    let build_error = || format!("{text:?} is not a duration of up to 100 years, such as 30s, 10m, 2h, 3d, 4mo or 1y");
    let (number, unit) = split_number_and_unit(text).ok_or_else(build_error)?;
    let unit_seconds = match unit {
        "" => default_unit_seconds.ok_or_else(build_error)?,
        "ms" => 0.001,
        "s" => 1.0,
        "m" => 60.0,
        "h" => 3600.0,
        "d" => SECONDS_PER_DAY,
        "mo" => 30.0 * SECONDS_PER_DAY,
        "y" => 365.0 * SECONDS_PER_DAY,
        _ => return Err(build_error()),
    };
    let duration = Duration::try_from_secs_f64(number * unit_seconds).ok();
    duration.filter(|duration| *duration <= siding::limits::MAX_DURATION).ok_or_else(build_error)
}

/// Formats `size_bytes` in the largest unit that it reaches, rounded to one decimal place.
pub fn format_bytes(size_bytes: u64) -> String {
    let (unit_bytes, unit) = match size_bytes {
        TB.. => (TB, "TB"),
        GB.. => (GB, "GB"),
        MB.. => (MB, "MB"),
        KB.. => (KB, "KB"),
        _ => (1, "B"),
    };
    let number = (size_bytes as f64 / unit_bytes as f64 * 10.0).round() / 10.0;
    format!("{number} {unit}")
}

/// Formats `duration` as a whole number of one unit, rounded down.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 if !duration.is_zero() => format!("{}ms", duration.as_millis()),
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds @ 7200..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_duration_requires_valid_unit() {
        let seconds = ["30s", "10m", "2h", "3d", "4mo", "1y"].map(|text| parse_duration(text).unwrap().as_secs());
        assert_eq!(seconds, [30, 600, 7200, 259_200, 10_368_000, 31_536_000]);
        for text in ["7", "d", "-1d", "1w", "101y", ""] {
            assert!(parse_duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn parse_seconds_defaults_to_seconds() {
        assert_eq!(parse_seconds("5"), Ok(Duration::from_secs(5)));
        assert_eq!(parse_seconds("5m"), Ok(Duration::from_secs(300)));
    }

    #[test]
    fn parse_size_prefers_explicit_unit() {
        assert_eq!(parse_gigabytes("5"), Ok(5 * GB));
        assert_eq!(parse_gigabytes("10MB"), Ok(10 * MB));
        assert_eq!(parse_megabytes("0.5 gb"), Ok(512 * MB));
    }
}
