//! Exporting one app, or all apps, as JSON Lines.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use siding::{QueueId, QueueSettings, internal::wire::MessageView, schedule::Schedule};
use siding_core::{
    engine::{Engine, QueueHandle, Search},
    routing::{Binding, Exchange},
    store::{DocumentKey, Lifetime},
};
use tokio::sync::mpsc;

use super::{
    apps::{APP_KIND, AppService},
    webhooks::WEBHOOK_KIND,
};
use crate::{
    auth::login::LOGIN_KIND,
    error::{Result, ServiceError},
};

/// Version 2 added the `queues` and `documents` counts to the end record.
pub const FORMAT_VERSION: u32 = 2;
/// The exported document kinds. Other kinds are specific to a store or a host.
pub const EXPORTED_KINDS: [&str; 6] =
    [APP_KIND, LOGIN_KIND, Exchange::KIND, Binding::KIND, Schedule::KIND, WEBHOOK_KIND];
const MESSAGES_PER_CHUNK: usize = 2000;

/// One line of an export.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    /// The first line.
    SidingExport {
        version: u32,
    },
    /// A queue. The ids of its messages start with `id`.
    Queue {
        app: String,
        name: String,
        id: String,
        #[serde(deserialize_with = "siding_core::store::deserialize_exported_settings")]
        settings: Box<QueueSettings>,
    },
    Document {
        key: DocumentKey,
        value: serde_json::Value,
    },
    Message(Box<MessageView>),
    /// The last line. It counts the records of each kind, so that an import detects missing ones.
    End {
        messages: u64,
        /// `queues` and `documents` are required from format version 2.
        queues: Option<u64>,
        documents: Option<u64>,
    },
}

pub fn format_queue_id(id: QueueId) -> String {
    format!("{:016x}", id.0)
}

pub fn parse_queue_id(text: &str) -> Result<QueueId> {
    let id = u64::from_str_radix(text, 16).map(QueueId);
    id.map_err(|_| ServiceError::invalid(format_args!("the queue id {text:?} is not 1 to 16 hexadecimal digits")))
}

fn encode_lines(lines: impl IntoIterator<Item = Line>) -> Bytes {
    let mut text = Vec::new();
    for line in lines {
        serde_json::to_writer(&mut text, &line).expect("an export line is serializable as JSON");
        text.push(b'\n');
    }
    text.into()
}

/// Exports the catalog and messages as JSON Lines.
pub struct ExportService {
    engine: Engine,
    apps: Arc<AppService>,
}

impl ExportService {
    pub fn new(engine: Engine, apps: Arc<AppService>) -> Self {
        Self { engine, apps }
    }

    /// Streams the export of `app`, or of all apps, in chunks. The bounded channel applies backpressure to store reads.
    pub async fn start_export(&self, app: Option<&str>) -> Result<mpsc::Receiver<siding::Result<Bytes>>> {
        self.apps.require_app(app.unwrap_or(siding_core::engine::DEFAULT_APP))?;
        let mut queues = self.engine.list_queues(app);
        queues.retain(|queue| queue.get_lifetime() == Lifetime::Durable);
        // Queues without a dead-letter queue are read last, so that a message that is dead-lettered during the export
        // is still included.
        queues.sort_by_key(|queue| queue.get_dead_letter_queue().is_none());

        let queue_lines = queues.iter().rev().map(|queue| Line::Queue {
            app: queue.get_app().to_owned(),
            name: queue.get_name().to_owned(),
            id: format_queue_id(queue.get_id()),
            settings: Box::new(queue.get_record().settings.clone()),
        });
        let documents =
            EXPORTED_KINDS.into_iter().flat_map(|kind| self.engine.list_documents(kind, None)).filter(|document| {
                // A login's key has no app, so its value names the app.
                let document_app = document.value.get("app").and_then(|app| app.as_str()).unwrap_or(&document.key.app);
                document.lifetime == Lifetime::Durable && app.is_none_or(|app| app == document_app)
            });
        let document_lines: Vec<_> = documents
            .map(|document| Line::Document { key: document.key.clone(), value: document.value.clone() })
            .collect();
        let document_count = document_lines.len() as u64;
        let catalog_chunk = encode_lines(
            [Line::SidingExport { version: FORMAT_VERSION }].into_iter().chain(queue_lines).chain(document_lines),
        );

        let (sender, receiver) = mpsc::channel(2);
        tokio::spawn(async move {
            if sender.send(Ok(catalog_chunk)).await.is_err() {
                return;
            }
            let end_chunk = send_messages(&queues, &sender).await.map(|messages| {
                encode_lines([Line::End {
                    messages,
                    queues: Some(queues.len() as u64),
                    documents: Some(document_count),
                }])
            });
            if let Err(error) = &end_chunk {
                tracing::warn!("an export stopped before its end record: {error}");
            }
            // This fails only if the client has disconnected, and an import refuses a file without an end record.
            drop(sender.send(end_chunk).await);
        });
        Ok(receiver)
    }
}

/// Sends the messages of `queues`, and returns their count.
async fn send_messages(queues: &[QueueHandle], sender: &mpsc::Sender<siding::Result<Bytes>>) -> siding::Result<u64> {
    let mut message_count = 0;
    for queue in queues {
        // The initial count bounds the scan, so that concurrent pushes cannot prolong it indefinitely.
        let mut remaining_count = queue.count_messages().await?.get_total();
        let mut search = Search { limit: MESSAGES_PER_CHUNK, ..Search::default() };
        while remaining_count > 0 {
            let page = queue.browse_messages(search.clone()).await?;
            let chunk = encode_lines(page.messages.iter().map(|message| Line::Message(Box::new(message.into()))));
            sender.send(Ok(chunk)).await.map_err(|_| siding::Error::Closed)?;
            message_count += page.messages.len() as u64;
            remaining_count = if page.next.is_some() { remaining_count.saturating_sub(page.scanned) } else { 0 };
            search.after = page.next;
        }
    }
    Ok(message_count)
}
