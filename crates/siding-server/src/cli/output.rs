//! Text, table and JSON output. Control characters are escaped, so user data cannot send commands to the terminal.

use std::{
    fmt::{Display, Write as _},
    io::{self, Write},
};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

#[derive(Clone, Copy, clap::Args)]
pub struct OutputFormat {
    /// Prints JSON
    #[arg(long)]
    pub json: bool,
}

impl OutputFormat {
    /// Prints `items` as JSON or as a table. Prints `empty_text` instead of a table with no rows.
    pub fn print_list<T: Serialize>(
        self,
        items: &[T],
        empty_text: &str,
        headings: &[&str],
        build_row: impl Fn(&T) -> Vec<String>,
    ) -> io::Result<()> {
        if self.json || items.is_empty() {
            return self.print_item(&items, empty_text);
        }
        print_table(headings, items.iter().map(build_row))
    }

    /// Prints `item` if the format is JSON, and otherwise `text`.
    pub fn print_item(self, item: &impl Serialize, text: impl Display) -> io::Result<()> {
        if self.json { print_json(item) } else { print_line(text) }
    }
}

/// Whether `character` is a control code, or a Unicode bidirectional control, which reorders the adjacent text.
fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_terminal_control(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

pub fn print_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape_control_characters(&text.to_string()))
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        // `serde_json` escapes only the control codes below U+0020, so a remaining newline is its own formatting.
        if is_terminal_control(character) && character != '\n' {
            write!(text, "\\u{:04x}", u32::from(character)).map_err(io::Error::other)?;
        } else {
            text.push(character);
        }
    }
    writeln!(io::stdout(), "{text}")
}

/// Prints aligned columns. There is no heading row if `headings` is empty.
pub fn print_table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    if !headings.is_empty() {
        table.add_row(headings);
    }
    for row in rows {
        table.add_row(row.iter().map(|cell| escape_control_characters(cell)).collect::<Vec<_>>());
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    writeln!(io::stdout(), "{}", table.trim_fmt())
}

/// Builds a table row from values that implement `Display`.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(super) use row;

/// Formats `value`, or `-` for `None`.
pub fn format_optional(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// Formats `count` and `noun`, in the plural unless `count` is 1.
pub fn format_count(count: u64, noun: &str) -> String {
    let plural_suffix = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural_suffix}")
}

/// Creates a progress bar, which is hidden unless standard error is a terminal.
pub fn create_progress_bar(total_bytes: Option<u64>) -> ProgressBar {
    let template = if total_bytes.is_some() { "{wide_bar} {bytes}/{total_bytes} {eta}" } else { "{spinner} {bytes}" };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let progress_bar = total_bytes.map_or_else(ProgressBar::no_length, ProgressBar::new);
    progress_bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
