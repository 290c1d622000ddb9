//! Reads message bodies from standard input, and from files with one message per line.

use std::{
    io::{BufRead, BufReader, IsTerminal, Read},
    iter::Peekable,
    path::Path,
};

use anyhow::{Context, anyhow, bail};
use siding::{
    internal::remote::RemoteQueue,
    limits::{MAX_BATCH_BYTES, MAX_BATCH_MESSAGES, MAX_MESSAGE_BYTES},
};

use super::{
    arguments::MessageOptions,
    output::{create_progress_bar, format_count},
};
use crate::util::files::{decode_text, open_input};

const READ_BUFFER_BYTES: usize = 64 << 10;
const BATCH_MESSAGE_COUNT: usize = MAX_BATCH_MESSAGES / 2;
/// A fraction of the server's limit, because JSON escaping can multiply the size of a body.
const BATCH_TARGET_BYTES: u64 = MAX_BATCH_BYTES / 8;

struct InputLine {
    /// Starts at 1, and counts blank lines.
    number: usize,
    text: String,
}

/// Returns `None` unless `path` is a regular file.
pub fn get_file_size(path: &Path) -> Option<u64> {
    std::fs::metadata(path).ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len())
}

pub fn read_body_from_stdin() -> anyhow::Result<Vec<u8>> {
    if std::io::stdin().is_terminal() {
        bail!("no message body; pass it as an argument, on standard input, or as lines in --file");
    }
    let mut body = Vec::new();
    // One byte over the limit, so that an oversized body is refused instead of truncated.
    std::io::stdin().take(MAX_MESSAGE_BYTES + 1).read_to_end(&mut body)?;
    Ok(body)
}

/// Reads one line without its line ending. Returns `None` at the end of the input.
fn read_line(reader: &mut impl BufRead, number: usize, max_bytes: u64) -> anyhow::Result<Option<InputLine>> {
    let mut bytes = Vec::new();
    // The 2 extra bytes are for CRLF.
    if reader.take(max_bytes + 2).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    while matches!(bytes.last(), Some(b'\r' | b'\n')) {
        bytes.pop();
    }
    if bytes.len() as u64 > max_bytes {
        bail!("line {number} is longer than the queue's max_message_bytes ({max_bytes})");
    }
    if bytes.contains(&b'\r') {
        bail!("line {number} contains a carriage return; save the file with LF or CRLF line endings");
    }
    let text =
        String::from_utf8(bytes).map_err(|_| anyhow!("line {number} is not UTF-8 text; save the file as UTF-8"))?;
    Ok(Some(InputLine { number, text }))
}

fn read_nonblank_lines(input: impl Read + Send, max_bytes: u64) -> impl Iterator<Item = anyhow::Result<InputLine>> {
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, decode_text(input));
    let lines = (1..).map_while(move |number| read_line(&mut reader, number, max_bytes).transpose());
    lines.filter(|line| !line.as_ref().is_ok_and(|line| line.text.trim().is_empty()))
}

/// Stops before an invalid line, so that the lines before it are pushed first. The next call returns its error.
fn read_batch(lines: &mut Peekable<impl Iterator<Item = anyhow::Result<InputLine>>>) -> anyhow::Result<Vec<InputLine>> {
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    while batch.len() < BATCH_MESSAGE_COUNT && batch_bytes < BATCH_TARGET_BYTES {
        let Some(line) = lines.next_if(|line| line.is_ok() || batch.is_empty()).transpose()? else { break };
        batch_bytes += line.text.len() as u64;
        batch.push(line);
    }
    Ok(batch)
}

/// Pushes each non-blank line of `path` as a message, and returns the message count.
pub async fn push_lines(queue: &RemoteQueue, path: &Path, options: &MessageOptions) -> anyhow::Result<u64> {
    let max_bytes = queue.fetch_view().await?.settings.unwrap_or_default().max_message_bytes;
    let file_size = get_file_size(path);
    if file_size.is_some() {
        // A regular file can be read twice, so every line is validated before the first push.
        for line in read_nonblank_lines(open_input(path)?, max_bytes) {
            line.context("nothing was pushed")?;
        }
    }

    let input = create_progress_bar(file_size).wrap_read(open_input(path)?);
    let mut lines = read_nonblank_lines(input, max_bytes).peekable();
    let describe_progress = |pushed_count| format!("{} pushed", format_count(pushed_count, "message"));
    let mut pushed_count = 0;
    loop {
        let batch = read_batch(&mut lines).with_context(|| describe_progress(pushed_count))?;
        if batch.is_empty() {
            return Ok(pushed_count);
        }
        let line_numbers: Vec<_> = batch.iter().map(|line| line.number).collect();
        let messages: Vec<_> = batch.into_iter().map(|line| options.build_message(line.text)).collect();
        let results = queue
            .push_messages(messages)
            .await
            .with_context(|| format!("{}, up to line {}", describe_progress(pushed_count), line_numbers[0]))?;
        pushed_count += results.iter().flatten().count() as u64;
        for (line_number, result) in line_numbers.into_iter().zip(results) {
            result.with_context(|| {
                format!("{}; line {line_number} was the first to be refused", describe_progress(pushed_count))
            })?;
        }
    }
}
