//! Parsing an export, which arrives in chunks, into lines.

use siding_core::{format_serde_error, routing::Binding};

use crate::{
    config::MAX_REQUEST_BYTES,
    error::{Result, ServiceError},
    service::export::Line,
    util::json::{MAX_JSON_OBJECTS, check_json_complexity},
};

/// A message of the maximum request size must still fit when it is exported with all its fields.
const MAX_LINE_BYTES: usize = 4 * MAX_REQUEST_BYTES;
const MAX_LINE_OBJECTS: usize = 2 * MAX_JSON_OBJECTS;

#[derive(Default)]
pub struct LineParser {
    partial_line: Vec<u8>,
    line_number: u64,
}

impl LineParser {
    /// Parses the next line that is not blank, and advances `chunk` past it. Returns `None` when `chunk` is exhausted.
    pub fn parse_next(&mut self, chunk: &mut &[u8]) -> Result<Option<Line>> {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            self.partial_line.extend_from_slice(&chunk[..end]);
            *chunk = &chunk[end + 1..];
            self.line_number += 1;
            let line = parse_line(&self.partial_line).map_err(|error| self.add_line_number(error))?;
            self.partial_line.clear();
            if line.is_some() {
                return Ok(line);
            }
        }
        if self.partial_line.len() + chunk.len() > MAX_LINE_BYTES {
            let line_number = self.line_number + 1;
            return Err(ServiceError::invalid(format_args!(
                "line {line_number}: the line exceeds the limit of {MAX_LINE_BYTES} bytes"
            )));
        }
        self.partial_line.extend_from_slice(std::mem::take(chunk));
        Ok(None)
    }

    /// Prefixes `error` with the number of the line that was parsed last.
    pub fn add_line_number(&self, error: ServiceError) -> ServiceError {
        error.add_location(format_args!("line {}", self.line_number))
    }
}

fn parse_line(text: &[u8]) -> Result<Option<Line>> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
    if text.is_empty() {
        return Ok(None);
    }
    check_json_complexity(text, MAX_LINE_OBJECTS).map_err(ServiceError::invalid)?;
    serde_json::from_slice(text).map(Some).map_err(|error| ServiceError::invalid(format_parse_error(text, &error)))
}

fn format_parse_error(text: &[u8], error: &serde_json::Error) -> String {
    if !text.starts_with(b"{") {
        return "the line is not a JSON object; an export has exactly one object on each line".to_owned();
    }
    if error.is_eof() {
        return format!("the record is truncated after {} bytes", text.len());
    }
    if error.is_syntax() && text.contains(&b'\r') {
        return "the record contains a carriage return; save the file with LF or CRLF line endings".to_owned();
    }
    // Tracking the field's path costs time, so it is done only after an error.
    let result = serde_path_to_error::deserialize::<_, Line>(&mut serde_json::Deserializer::from_slice(text));
    let message = match result {
        Err(error_with_path) if error.is_data() => format_serde_error(&error_with_path),
        _ => format!("the record is not valid JSON: {error}"),
    };
    // serde_json's line number is relative to `text`, not to the file.
    message.replace(" at line 1 column ", " at column ")
}

/// Parses the value of a binding document.
pub fn parse_binding(value: &serde_json::Value) -> Result<Binding> {
    serde_path_to_error::deserialize(value)
        .map_err(|error| ServiceError::invalid(format_args!("invalid binding: {}", format_serde_error(&error))))
}
