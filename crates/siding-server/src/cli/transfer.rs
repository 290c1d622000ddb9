//! `siding export`, `import`, `backup` and `restore`.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::Context;
use reqwest::{Method, RequestBuilder};

use super::{
    client::ApiClient,
    input::get_file_size,
    output::{OutputFormat, create_progress_bar, format_count, print_line},
};
use crate::{
    config::resolve_data_directory,
    service::{backup::restore_backup, import::ImportReport},
    util::files::{decode_text, open_input},
};

const UPLOAD_CHUNK_BYTES: u64 = 256 << 10;
const MAX_BUFFERED_CHUNKS: usize = 4;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Exports one app or all apps as JSON Lines, including messages and login passwords
    #[command(after_help = "Example:\n  siding export | SIDING_URL=http://other:8080 SIDING_TOKEN=… siding import -")]
    Export {
        app: Option<String>,
        /// The file to write [default: standard output]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Imports an export file or a RabbitMQ definitions file. If it is interrupted, run it again
    Import {
        /// The file to read; `-` is standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Writes a consistent copy of a live SQLite store, with the persistent caches
    Backup {
        /// The file to write; `-` is standard output
        file: PathBuf,
    },
    /// Unpacks a backup into an empty data directory, for `siding serve` to start from
    Restore {
        file: PathBuf,
        /// The directory to restore into [default: the platform's data directory]
        #[arg(long, env = "SIDING_DATA_DIR", value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
}

impl Command {
    pub async fn run_command(self) -> anyhow::Result<()> {
        match self {
            Self::Export { app, output } => {
                let client = ApiClient::from_environment()?;
                let request = client.build_api_request(Method::GET, &["export"]).query(&[("app", app)]);
                download_file(&client, request, output.as_deref().unwrap_or(Path::new("-"))).await
            }
            Self::Backup { file } => {
                let client = ApiClient::from_environment()?;
                download_file(&client, client.build_api_request(Method::GET, &["backup"]), &file).await
            }
            Self::Import { file, format } => {
                let report = import_file(&ApiClient::from_environment()?, &file).await?;
                Ok(print_import_report(&report, format)?)
            }
            Self::Restore { file, data_dir } => {
                let data_directory = resolve_data_directory(data_dir)?;
                restore_backup(open_input(&file)?, &data_directory).await?;
                let path = data_directory.display();
                Ok(print_line(format_args!("Restored. Start the server with `siding serve --data-dir {path}`."))?)
            }
        }
    }
}

fn print_import_report(report: &ImportReport, format: OutputFormat) -> io::Result<()> {
    let mut text = format!(
        "Imported {}, {} and {}.",
        format_count(report.queues, "queue"),
        format_count(report.documents, "other object"),
        format_count(report.messages, "message")
    );
    if report.skipped > 0 {
        text += &format!(" An earlier run had imported {} more.", report.skipped);
    }
    format.print_item(report, text)?;
    if !format.json {
        for description in &report.not_applied {
            print_line(format_args!("Not applied: {description}"))?;
        }
    }
    Ok(())
}

/// Writes the response body to `path`. A regular file is replaced atomically, with mode 0600 because it contains
/// passwords.
async fn download_file(client: &ApiClient, request: RequestBuilder, path: &Path) -> anyhow::Result<()> {
    if path == Path::new("-") {
        return copy_response(client, request, &mut io::stdout().lock()).await;
    }
    let describe_error = || format!("cannot write {}", path.display());
    // A rename would replace a device or a named pipe, instead of writing to it.
    if path.exists() && !path.is_file() {
        return copy_response(client, request, &mut std::fs::File::create(path).with_context(describe_error)?).await;
    }
    let output_directory = std::path::absolute(path)?.with_file_name("");
    let mut temporary_file = tempfile::NamedTempFile::new_in(output_directory).with_context(describe_error)?;
    copy_response(client, request, &mut temporary_file).await?;
    temporary_file.as_file().sync_all()?;
    temporary_file.persist(path).with_context(describe_error)?;
    Ok(())
}

async fn copy_response(client: &ApiClient, request: RequestBuilder, writer: &mut dyn Write) -> anyhow::Result<()> {
    const INCOMPLETE_ERROR: &str = "the download is incomplete: the server stopped, or aborted it (for example, because \
                                    its disk is low) and logged the cause";
    let mut response = client.send_request(request).await?;
    let mut writer = create_progress_bar(response.content_length()).wrap_write(writer);
    while let Some(chunk) = response.chunk().await.context(INCOMPLETE_ERROR)? {
        writer.write_all(&chunk)?;
    }
    Ok(writer.flush()?)
}

/// Distinguishes an export from RabbitMQ definitions by the first JSON key. Input without a key counts as an export.
fn is_export(first_chunk: &[u8]) -> bool {
    let first_key = first_chunk.split(|byte| *byte == b'"').nth(1).unwrap_or_default();
    [&b"siding_export"[..], b"queue", b"message", b"document", b""].contains(&first_key)
}

async fn import_file(client: &ApiClient, path: &Path) -> anyhow::Result<ImportReport> {
    let mut reader = decode_text(create_progress_bar(get_file_size(path)).wrap_read(open_input(path)?));
    let mut read_chunk = move || {
        let mut chunk = Vec::new();
        (&mut reader).take(UPLOAD_CHUNK_BYTES).read_to_end(&mut chunk).map(|_| chunk)
    };
    let first_chunk = read_chunk().with_context(|| format!("cannot read {}", path.display()))?;
    let route: &[&str] = if is_export(&first_chunk) { &["import"] } else { &["import", "rabbitmq"] };

    // The reads block, so they run on their own thread.
    let (sender, mut receiver) = tokio::sync::mpsc::channel(MAX_BUFFERED_CHUNKS);
    std::thread::spawn(move || {
        let later_chunks =
            std::iter::repeat_with(read_chunk).take_while(|chunk| !chunk.as_ref().is_ok_and(Vec::is_empty));
        for chunk in std::iter::once(Ok(first_chunk)).chain(later_chunks) {
            // The request has ended, and reports its own error.
            if sender.blocking_send(chunk).is_err() {
                break;
            }
        }
    });
    let body = reqwest::Body::wrap_stream(futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)));
    Ok(client.fetch_json(client.build_api_request(Method::POST, route).body(body)).await?)
}
