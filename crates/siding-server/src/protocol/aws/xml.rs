//! XML character rules and escaping.

/// Returns whether `character` matches the `Char` production of XML 1.0.
pub fn is_xml_character(character: char) -> bool {
    matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// Appends the escaped form of `text` to `output`. A character that XML forbids becomes U+FFFD.
pub fn escape_xml(text: &str, output: &mut Vec<u8>) {
    for character in text.chars() {
        match character {
            '<' => output.extend(b"&lt;"),
            '>' => output.extend(b"&gt;"),
            '&' => output.extend(b"&amp;"),
            '"' => output.extend(b"&quot;"),
            // XML parsers normalize an unescaped carriage return to a line feed.
            '\r' => output.extend(b"&#xD;"),
            ' '..='~' => output.push(character as u8),
            _ if is_xml_character(character) => output.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
            _ => output.extend("\u{fffd}".as_bytes()),
        }
    }
}
