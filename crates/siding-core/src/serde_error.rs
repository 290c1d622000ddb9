//! Rewrites deserialization errors in terms of JSON values, without serde or Rust type names.

use std::fmt::Display;

/// Formats `error` with the path of the invalid value, as in
/// `max_redeliveries: expected an integer from 0 to 4294967295, got "x"`.
pub fn format_serde_error<E: Display>(error: &serde_path_to_error::Error<E>) -> String {
    let message = format_serde_message(error.inner());
    if error.path().iter().next().is_none() { message } else { format!("{}: {message}", error.path()) }
}

/// Formats a deserialization error that has no path. A trailing `at line 1 column 2` is kept.
///
/// Serde exposes its errors only as text, so this parses the messages of [`serde::de::Error`]'s constructors. Any
/// other message is returned unchanged.
pub fn format_serde_message(error: &impl Display) -> String {
    let text = error.to_string();
    let (message, position) = split_position(&text);
    format!("{}{position}", rewrite_message(message))
}

fn split_position(text: &str) -> (&str, &str) {
    let is_position = |start: &usize| {
        text[*start..].ends_with(|character: char| character.is_ascii_digit()) && text[*start..].split(' ').count() == 6
    };
    text.split_at(text.rfind(" at line ").filter(is_position).unwrap_or(text.len()))
}

fn rewrite_message(message: &str) -> String {
    // The actual value is the user's text and can contain the separator, so the split is at its last occurrence.
    let split_mismatch = |prefix: &str| message.strip_prefix(prefix)?.rsplit_once(", expected ");
    if let Some((actual, expected)) = split_mismatch("invalid type: ").or_else(|| split_mismatch("invalid value: ")) {
        return format!("expected {}, got {}", describe_expected_type(expected), describe_actual_value(actual));
    }
    if let Some((length, expected)) = split_mismatch("invalid length ") {
        return format!("expected {}, got an array of length {length}", describe_expected_type(expected));
    }
    if let Some(details) = message.strip_prefix("unknown variant ") {
        return format!("unknown value {details}");
    }
    if message.starts_with("data did not match any variant") {
        return "the value has none of the accepted forms".to_owned();
    }
    message.to_owned()
}

fn describe_expected_type(expected: &str) -> String {
    let describe_range = |min: i128, max: i128| format!("an integer from {min} to {max}");
    let description = match expected {
        "u8" => return describe_range(0, u8::MAX.into()),
        "u16" => return describe_range(0, u16::MAX.into()),
        "u32" => return describe_range(0, u32::MAX.into()),
        "u64" | "usize" => return describe_range(0, u64::MAX.into()),
        "i8" => return describe_range(i8::MIN.into(), i8::MAX.into()),
        "i16" => return describe_range(i16::MIN.into(), i16::MAX.into()),
        "i32" => return describe_range(i32::MIN.into(), i32::MAX.into()),
        "i64" | "isize" => return describe_range(i64::MIN.into(), i64::MAX.into()),
        "u128" | "i128" => "an integer",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "an array",
        "a map" => "an object",
        "unit" => "null",
        "a borrowed string" | "variant identifier" | "field identifier" | "path string" => "a string",
        "string or map" => "a string or an object",
        "map with a single key" => "an object with one key",
        _ => match expected.strip_prefix("a tuple of size ") {
            Some(length) => return format!("an array of length {length}"),
            None => match expected.split(' ').next() {
                Some("struct" | "internally" | "adjacently") => "an object",
                Some("enum") => "a string or an object",
                Some("tuple") => "an array",
                Some("unit") => "null",
                _ => expected,
            },
        },
    };
    description.to_owned()
}

fn describe_actual_value(actual: &str) -> &str {
    match actual {
        "sequence" => "an array",
        "map" | "newtype variant" | "struct variant" | "tuple variant" => "an object",
        "unit value" => "null",
        "unit variant" => "a string",
        _ => {
            let prefixes = ["string ", "integer ", "floating point ", "boolean ", "character "];
            let value = prefixes.iter().find_map(|prefix| actual.strip_prefix(prefix));
            value.map_or(actual, |value| value.trim_matches('`'))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::QueueSettings;

    #[test]
    fn settings_errors_name_the_parameter_and_value() {
        let cases = [
            (
                json!({"max_redeliveries": "x"}),
                r#"max_redeliveries: expected an integer from 0 to 4294967295, got "x""#,
            ),
            (json!({"max_in_flight": -1}), "max_in_flight: expected an integer from 0 to 4294967295, got -1"),
            (json!({"paused": "a, expected u8"}), r#"paused: expected true or false, got "a, expected u8""#),
            (json!({"rate": 1.5}), "rate: expected an object, got 1.5"),
            (json!({"backoff": true}), "backoff: expected an object, got true"),
            (json!({"lease_seconds": []}), "lease_seconds: expected a number, got an array"),
            (json!({"lease_seconds": -2}), "lease_seconds: expected a number of seconds from 0 to 1e19, got -2"),
            (json!({"overflow": "x"}), "overflow: unknown value `x`, expected `refuse` or `drop_oldest`"),
            (json!(7), "expected an object, got 7"),
        ];
        for (input, expected) in cases {
            let error = serde_path_to_error::deserialize::<_, QueueSettings>(input).unwrap_err();
            assert_eq!(format_serde_error(&error), expected);
        }
    }

    #[test]
    fn syntax_position_is_kept() {
        let error = serde_json::from_str::<u8>("300").unwrap_err();
        assert_eq!(format_serde_message(&error), "expected an integer from 0 to 255, got 300 at line 1 column 3");
    }
}
