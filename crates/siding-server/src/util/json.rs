//! JSON limits and serialization.

/// Allows 20 objects or arrays for each message of the largest batch.
pub const MAX_JSON_OBJECTS: usize = 200_000;
const MAX_VALUES_PER_OBJECT: usize = 10;

/// Fails if `text` has more than `max_objects` objects and arrays, or ten times as many values.
///
/// Such input, for example millions of `{}`, is small as text but needs far more memory once parsed.
pub fn check_json_complexity(text: &[u8], max_objects: usize) -> Result<(), String> {
    // Each object or value takes at least one byte, so short input needs no scan.
    if text.len() <= max_objects {
        return Ok(());
    }
    let max_values = MAX_VALUES_PER_OBJECT * max_objects;
    let mut object_count = 0;
    let mut value_count = 0;
    let mut remaining = text;
    while let Some((byte, tail)) = remaining.split_first() {
        remaining = tail;
        match byte {
            b'{' | b'[' => object_count += 1,
            b',' => value_count += 1,
            b'"' => remaining = skip_string(remaining),
            _ => {}
        }
        if object_count > max_objects || value_count > max_values {
            return Err(format!("the JSON may have at most {max_objects} objects and arrays, and {max_values} values"));
        }
    }
    Ok(())
}

/// Returns the input after the closing quote of a string. `remaining` starts after its opening quote.
fn skip_string(mut remaining: &[u8]) -> &[u8] {
    while let Some(index) = memchr::memchr2(b'"', b'\\', remaining) {
        if remaining[index] == b'"' {
            return &remaining[index + 1..];
        }
        // Skips the backslash and the byte that it escapes.
        remaining = remaining.get(index + 2..).unwrap_or_default();
    }
    remaining
}

/// Serializes `value`, which must have only string map keys.
pub fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the value is serializable as JSON")
}
