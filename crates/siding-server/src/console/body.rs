//! Renders a message body as indented JSON, plain text or a hex dump.

use maud::{Markup, html};

/// A page shows at most this many bytes of a body.
pub const MAX_SHOWN_BYTES: usize = 64 << 10;
const PREVIEW_BYTES: usize = 240;
/// Without a limit, the page size would be quadratic in the nesting depth of a JSON body.
const MAX_INDENT_DEPTH: usize = 24;
const HEX_DUMP_ROW_BYTES: usize = 16;

pub struct RenderedBody {
    /// `JSON`, `Text` or `Binary`.
    pub format_name: &'static str,
    pub markup: Markup,
}

fn truncate_bytes(bytes: &[u8], max_bytes: usize) -> &[u8] {
    &bytes[..bytes.len().min(max_bytes)]
}

/// Returns the first `max_bytes` of `body`, if they are UTF-8 with no control characters other than whitespace.
fn decode_text_prefix(body: &[u8], max_bytes: usize) -> Option<&str> {
    let prefix = truncate_bytes(body, max_bytes);
    let text = prefix.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    // Truncation can split a character, which leaves up to 3 undecoded bytes.
    let max_undecoded_bytes = if prefix.len() < body.len() { 3 } else { 0 };
    let is_utf8 = prefix.len() - text.len() <= max_undecoded_bytes;
    let has_control_character = text.contains(|character: char| character.is_control() && !character.is_whitespace());
    (is_utf8 && !has_control_character).then_some(text)
}

fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x} ")).collect()
}

pub fn format_preview(body: &[u8]) -> String {
    match decode_text_prefix(body, PREVIEW_BYTES) {
        Some("") => "(empty)".to_owned(),
        Some(text) => text.to_owned(),
        None => format_hex(truncate_bytes(body, PREVIEW_BYTES / 3)),
    }
}

/// Detects the format of `body` and renders its first [`MAX_SHOWN_BYTES`], for use in a `pre` element.
pub fn render_body(body: &[u8]) -> RenderedBody {
    match decode_text_prefix(body, MAX_SHOWN_BYTES) {
        Some(text) if serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() => {
            RenderedBody { format_name: "JSON", markup: render_json(text) }
        }
        // HTML parsers drop a newline that follows `<pre>`. The extra one preserves a leading newline in `text`.
        Some(text) => RenderedBody { format_name: "Text", markup: html! { "\n" (text) } },
        None => {
            let hex_dump = format_hex_dump(truncate_bytes(body, MAX_SHOWN_BYTES));
            RenderedBody { format_name: "Binary", markup: html! { span.hex { (hex_dump) } } }
        }
    }
}

fn format_hex_dump(bytes: &[u8]) -> String {
    let format_row = |(index, row): (usize, &[u8])| {
        let ascii: String =
            row.iter().map(|byte| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '.' }).collect();
        format!("{:08x}  {:48} {ascii}\n", index * HEX_DUMP_ROW_BYTES, format_hex(row))
    };
    bytes.chunks(HEX_DUMP_ROW_BYTES).enumerate().map(format_row).collect()
}

/// Returns the length in bytes, including both quotes, of the JSON string at the start of `json`.
fn find_string_length(json: &str) -> Option<usize> {
    let mut is_escaped = false;
    for (index, byte) in json.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return Some(index + 1);
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    None
}

/// Splits valid JSON into tokens. Parsing would sort keys and round numbers, which can hide why a message failed.
fn tokenize_json(mut remaining: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        remaining = remaining.trim_start();
        let length = match remaining.bytes().next()? {
            b'{' | b'}' | b'[' | b']' | b',' | b':' => 1,
            b'"' => find_string_length(remaining)?,
            _ => remaining.find([',', '}', ']', ' ', '\t', '\r', '\n']).unwrap_or(remaining.len()),
        };
        let token = &remaining[..length];
        remaining = &remaining[length..];
        Some(token)
    })
}

/// Indents and highlights `json`, which must be valid.
fn render_json(json: &str) -> Markup {
    let mut tokens = tokenize_json(json).peekable();
    let mut depth = 0;
    let mut previous_token = "";
    let rendered_tokens = std::iter::from_fn(|| {
        let token = tokens.next()?;
        let follows_opening = matches!(previous_token, "{" | "[");
        let is_closing = matches!(token, "}" | "]");
        depth = depth + usize::from(follows_opening) - usize::from(is_closing);
        // An empty array or object stays on one line.
        let starts_line = previous_token == "," || follows_opening != is_closing;
        previous_token = token;
        Some(html! {
            @if starts_line { "\n" ("  ".repeat(depth.min(MAX_INDENT_DEPTH))) }
            @match token {
                ":" => ": ",
                "{" | "}" | "[" | "]" | "," => (token),
                _ if tokens.peek() == Some(&":") => span.member { (token) },
                _ if token.starts_with('"') => span.string { (token) },
                _ => span.literal { (token) },
            }
        })
    });
    html! { @for token in rendered_tokens { (token) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn render_body_preserves_json_key_order_numbers_and_escapes() {
        let body = render_body(br#"{"z":[12345678901234567890123,{}],"a":"\\\",{\\"}"#);
        let text = regex_lite::Regex::new("<.*?>").unwrap().replace_all(&body.markup.0, "").replace("&quot;", "'");
        let expected = "{\n  'z': [\n    12345678901234567890123,\n    {}\n  ],\n  'a': '\\\\\\',{\\\\'\n}";
        assert_eq!(body.format_name, "JSON");
        assert_eq!(text, expected);
    }

    #[test]
    fn partial_character_is_accepted_only_after_truncation() {
        assert_eq!(decode_text_prefix("aé".as_bytes(), 2), Some("a"));
        assert_eq!(format_preview(b"a\xc3"), "61 c3 ");
    }
}
