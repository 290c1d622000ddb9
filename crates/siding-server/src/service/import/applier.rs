//! Applying the verified lines of an export.

use std::collections::{HashMap, HashSet};

use serde_json::Value;
use siding::{DeadLetterTarget, QueueId, QueueSettings, StoredMessage};
use siding_core::{
    engine::Engine,
    routing::{Binding, Destination},
    store::{DocumentKey, Edit, Lifetime},
};

use super::{
    ImportReport,
    messages::MessageImporter,
    parser::{LineParser, parse_binding},
};
use crate::{
    error::{Result, ServiceError},
    service::export::{Line, parse_queue_id},
};

pub struct Applier<'a> {
    engine: &'a Engine,
    parser: LineParser,
    has_started: bool,
    /// Keyed by the queue's id in the export.
    message_importers: HashMap<QueueId, MessageImporter<'a>>,
    /// Dead-letter queues that this import created with default settings, before their own records.
    implicit_queue_ids: HashSet<QueueId>,
    pending_edits: Vec<Edit>,
    /// The key of the only element of `message_importers` that can have uncommitted messages.
    current_queue_id: Option<QueueId>,
    report: ImportReport,
}

impl<'a> Applier<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self {
            engine,
            parser: LineParser::default(),
            has_started: false,
            message_importers: HashMap::new(),
            implicit_queue_ids: HashSet::new(),
            pending_edits: Vec::new(),
            current_queue_id: None,
            report: ImportReport::default(),
        }
    }

    /// Returns whether any line has been applied.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn into_report(self) -> ImportReport {
        self.report
    }

    /// Applies the lines that `chunk` completes. They must have been verified.
    pub async fn apply_chunk(&mut self, mut chunk: &[u8]) -> Result<()> {
        while let Some(line) = self.parser.parse_next(&mut chunk)? {
            self.has_started = true;
            self.apply_line(line).await.map_err(|error| self.parser.add_line_number(error))?;
        }
        Ok(())
    }

    /// The infrequent futures are boxed, so that the future for each message stays small.
    async fn apply_line(&mut self, line: Line) -> Result<()> {
        match line {
            Line::SidingExport { .. } => Ok(()),
            Line::Queue { app, name, id, settings } => Box::pin(self.import_queue(&app, &name, &id, *settings)).await,
            Line::Document { key, value } => self.import_document(key, value),
            Line::Message(view) => self.import_message((*view).try_into()?).await,
            Line::End { .. } => Box::pin(self.finish_export()).await,
        }
    }

    async fn import_queue(&mut self, app: &str, name: &str, exported_id: &str, settings: QueueSettings) -> Result<()> {
        let exported_queue_id = parse_queue_id(exported_id)?;
        let is_dead_letter_queue_missing = match &settings.dead_letters {
            DeadLetterTarget::Queue { name } => self.engine.get_queue(app, name).is_none(),
            _ => false,
        };
        let (queue, is_new) = self.engine.declare_queue(app, name, Lifetime::Durable, || settings.clone()).await?;
        if is_new
            && is_dead_letter_queue_missing
            && let Some(dead_letter_queue) = queue.get_dead_letter_queue()
        {
            self.implicit_queue_ids.insert(dead_letter_queue.get_id());
        }
        let was_implicit = self.implicit_queue_ids.remove(&queue.get_id());
        if was_implicit {
            queue.update_settings(|current| current.clone_from(&settings)).await?;
        } else if !is_new && queue.get_record().settings != settings {
            let reason = format!("the settings of queue {name:?} in app {app:?}, which exists with different settings");
            self.report.not_applied.push(reason);
        }
        self.report.queues += u64::from(is_new || was_implicit);
        self.message_importers.insert(exported_queue_id, MessageImporter::new(self.engine, exported_id, queue));
        Ok(())
    }

    fn import_document(&mut self, mut key: DocumentKey, mut value: Value) -> Result<()> {
        if key.kind == Binding::KIND {
            let mut binding = parse_binding(&value)?;
            if let Destination::Queue(queue_id) = &mut binding.destination {
                let Some(importer) = self.message_importers.get(queue_id) else {
                    self.report.not_applied.push(format!(
                        "the binding {:?} of the exchange {:?}, whose queue is not in the export",
                        binding.key, binding.source
                    ));
                    return Ok(());
                };
                *queue_id = importer.queue.get_id();
            }
            key = binding.to_document_key(&key.app);
            value = serde_json::to_value(&binding).map_err(ServiceError::invalid)?;
        }
        match self.engine.get_document(&key) {
            None => self.pending_edits.push(Edit::put(key, &value)),
            Some(existing) if existing.value == value => {}
            Some(_) => {
                let reason = format!("the {} {:?}, which exists with different contents", key.kind, key.name);
                self.report.not_applied.push(reason);
            }
        }
        Ok(())
    }

    async fn import_message(&mut self, message: StoredMessage) -> Result<()> {
        let queue_id = message.id.queue;
        if self.current_queue_id != Some(queue_id) {
            Box::pin(self.commit_pending_changes()).await?;
            self.current_queue_id = Some(queue_id);
        }
        let importer = self.message_importers.get_mut(&queue_id).expect("the verifier requires the queue's record");
        importer.add_message(message, &mut self.report).await
    }

    async fn commit_pending_changes(&mut self) -> Result<()> {
        let edits = std::mem::take(&mut self.pending_edits);
        if !edits.is_empty() {
            self.report.documents += edits.len() as u64;
            self.engine.edit_catalog(|| Ok::<_, ServiceError>((edits.clone(), ()))).await?;
        }
        if let Some(queue_id) = self.current_queue_id.take()
            && let Some(importer) = self.message_importers.get_mut(&queue_id)
        {
            importer.commit_batch(&mut self.report).await?;
        }
        Ok(())
    }

    async fn finish_export(&mut self) -> Result<()> {
        self.commit_pending_changes().await?;
        for (_, importer) in self.message_importers.drain() {
            if importer.key_conflict_count > 0 {
                self.report.not_applied.push(format!(
                    "the dedupe or unique keys of {} of the messages imported into queue {:?} in app {:?}, because \
                     those keys were in use",
                    importer.key_conflict_count,
                    importer.queue.get_name(),
                    importer.queue.get_app()
                ));
            }
        }
        Ok(())
    }
}
