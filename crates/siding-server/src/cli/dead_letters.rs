//! `siding dead`.

use anyhow::bail;
use siding::{MessageId, Selection};

use super::{
    arguments::QueueName,
    browse::{BrowseOptions, FilterOptions},
    client::ApiClient,
    output::{format_count, print_line},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Lists a queue's dead letters
    List {
        #[command(flatten)]
        queue: QueueName,
        #[command(flatten)]
        options: BrowseOptions,
    },
    /// Moves dead letters back to their source queue
    #[command(
        after_help = "Examples:\n  siding dead replay shop orders --all\n  siding dead replay shop orders --error 'the card was declined'"
    )]
    Replay(SelectionOptions),
    /// Deletes dead letters permanently
    Discard(SelectionOptions),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("selection").required(true).multiple(true).args(["ids", "all", "search", "error"]))]
pub struct SelectionOptions {
    #[command(flatten)]
    queue: QueueName,
    /// The message ids, as `dead list` prints them
    #[arg(conflicts_with_all = ["all", "search", "error"])]
    ids: Vec<MessageId>,
    /// Selects every dead letter
    #[arg(long, conflicts_with_all = ["search", "error"])]
    all: bool,
    #[command(flatten)]
    filter: FilterOptions,
}

impl SelectionOptions {
    /// Runs `operation` and prints the count that it returns, after `verb`. Fails if any of `ids` was not found.
    async fn apply_operation(
        self,
        verb: &str,
        operation: impl AsyncFnOnce(Selection) -> siding::Result<u64>,
    ) -> anyhow::Result<()> {
        let id_count = self.ids.len() as u64;
        let selection = if id_count == 0 { Selection::Matching(self.filter.into()) } else { Selection::Ids(self.ids) };
        let affected_count = operation(selection).await?;
        print_line(format_args!("{verb} {}.", format_count(affected_count, "dead letter")))?;
        if affected_count < id_count {
            bail!("{} not found; `siding dead list` prints the ids", format_count(id_count - affected_count, "id"));
        }
        Ok(())
    }
}

impl Command {
    pub async fn run_command(self, client: &ApiClient) -> anyhow::Result<()> {
        match self {
            Self::List { queue, options } => {
                let queue = queue.to_remote_queue(client);
                options.print_messages(None, async |search| queue.browse_dead_letters(search).await).await
            }
            Self::Replay(options) => {
                let queue = options.queue.to_remote_queue(client);
                options.apply_operation("Replayed", async |selection| queue.replay_dead_letters(selection).await).await
            }
            Self::Discard(options) => {
                let queue = options.queue.to_remote_queue(client);
                options
                    .apply_operation("Discarded", async |selection| queue.discard_dead_letters(selection).await)
                    .await
            }
        }
    }
}
