//! Lists messages without reserving them, for `siding peek` and `siding dead list`.

use clap::builder::RangedU64ValueParser;
use siding::{Filter, MessageId, MessageState, Page, StoredMessage, internal::wire::MessageView};
use siding_core::engine::Search;

use super::output::{OutputFormat, format_optional, print_line, print_table, row};
use crate::util::units::format_bytes;

const MAX_CELL_CHARACTERS: usize = 60;

#[derive(clap::Args)]
pub struct FilterOptions {
    /// Selects messages whose body, group or headers contain this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Selects messages whose last error equals this text
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
}

impl From<FilterOptions> for Filter {
    fn from(FilterOptions { search, error }: FilterOptions) -> Self {
        let mut filter = Self::default();
        filter.text = search;
        filter.error = error;
        filter
    }
}

#[derive(clap::Args)]
pub struct BrowseOptions {
    /// The maximum number of messages to list
    #[arg(long, default_value_t = 20, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    limit: usize,
    /// Starts after this message id
    #[arg(long, value_name = "ID")]
    after: Option<MessageId>,
    #[command(flatten)]
    filter: FilterOptions,
    #[command(flatten)]
    format: OutputFormat,
}

impl BrowseOptions {
    /// Calls `fetch_page` until it has returned `limit` messages or the last page, and prints the messages.
    pub async fn print_messages(
        self,
        state: Option<MessageState>,
        fetch_page: impl AsyncFn(Search) -> siding::Result<Page>,
    ) -> anyhow::Result<()> {
        let mut search = Search { state, after: self.after, limit: self.limit, filter: self.filter.into() };
        let mut messages = Vec::new();
        loop {
            let page = fetch_page(search.clone()).await?;
            search.after = page.next;
            search.limit = search.limit.saturating_sub(page.messages.len());
            messages.extend(page.messages);
            if search.after.is_none() || search.limit == 0 {
                break;
            }
        }
        if self.format.json || messages.is_empty() {
            let views: Vec<MessageView> = messages.iter().map(Into::into).collect();
            return Ok(self.format.print_item(&views, "No messages.")?);
        }
        print_table(&["ID", "STATE", "PUSHED", "DELIVERIES", "ERROR", "BODY"], messages.iter().map(build_message_row))?;
        if let Some(last_id) = search.after {
            print_line(format_args!("There may be more: add --after {last_id}"))?;
        }
        Ok(())
    }
}

/// Returns the body if it is UTF-8, and otherwise its size.
pub fn format_body(message: &StoredMessage) -> String {
    match message.text() {
        Ok(text) => text.to_owned(),
        Err(_) => format!("({} of binary data; use --json to print it)", format_bytes(message.get_size())),
    }
}

fn truncate_cell(text: &str) -> String {
    match text.char_indices().nth(MAX_CELL_CHARACTERS) {
        Some((end_index, _)) => format!("{}…", &text[..end_index]),
        None => text.to_owned(),
    }
}

/// For a dead letter, the push time and the delivery count are those in its source queue.
fn build_message_row(message: &StoredMessage) -> Vec<String> {
    let delivery_count = message.death().map_or(message.delivery_state.deliveries, |death| death.deliveries);
    let enqueued_at = message.death().map_or(message.enqueued_at, |death| death.enqueued_at);
    row![
        message.id,
        message.state,
        format!("{enqueued_at:.0}"),
        delivery_count,
        format_optional(message.get_last_error().map(truncate_cell)),
        truncate_cell(&format_body(message))
    ]
}
