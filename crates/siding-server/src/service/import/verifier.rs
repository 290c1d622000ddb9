//! Checking that a file consists of complete exports, with no record missing or duplicated.

use std::collections::{HashMap, HashSet};

use siding::{QueueId, StoredMessage};
use siding_core::{routing::Binding, store::DocumentKey};

use super::parser::parse_binding;
use crate::{
    error::{Result, ServiceError},
    service::export::{EXPORTED_KINDS, FORMAT_VERSION, Line, format_queue_id, parse_queue_id},
};

#[derive(Default)]
pub struct Verifier {
    /// The export whose header has been read, and whose end record has not.
    current_export: Option<SeenRecords>,
    has_complete_export: bool,
}

#[derive(Default)]
struct SeenRecords {
    format_version: u32,
    /// The sequence number of each queue's latest message.
    last_sequences: HashMap<QueueId, u64>,
    documents: HashSet<DocumentKey>,
    message_count: u64,
}

impl Verifier {
    pub fn check_line(&mut self, line: Line) -> Result<()> {
        let Some(seen) = &mut self.current_export else { return self.check_header(&line) };
        match line {
            Line::SidingExport { .. } => Err(ServiceError::invalid(
                "a second siding_export header precedes the end record: it is duplicated, or the export is truncated",
            )),
            Line::Queue { app, name, id, .. } => seen.add_queue(&app, &name, &id),
            Line::Document { key, value } => seen.add_document(key, &value),
            Line::Message(view) => seen.add_message(&(*view).try_into()?),
            Line::End { messages, queues, documents } => {
                if seen.format_version >= 2 && (queues.is_none() || documents.is_none()) {
                    return Err(ServiceError::invalid(format_args!(
                        "the end record's `queues` or `documents` count is missing; format version {} requires both",
                        seen.format_version
                    )));
                }
                check_count("queue", queues, seen.last_sequences.len() as u64)?;
                check_count("document", documents, seen.documents.len() as u64)?;
                check_count("message", Some(messages), seen.message_count)?;
                self.current_export = None;
                self.has_complete_export = true;
                Ok(())
            }
        }
    }

    pub fn check_end_of_file(&self) -> Result<()> {
        if self.current_export.is_some() || !self.has_complete_export {
            return Err(ServiceError::invalid("the file is truncated: it has no end record"));
        }
        Ok(())
    }

    fn check_header(&mut self, line: &Line) -> Result<()> {
        match line {
            Line::SidingExport { version: version @ 1..=FORMAT_VERSION } => {
                self.current_export = Some(SeenRecords { format_version: *version, ..SeenRecords::default() });
                Ok(())
            }
            Line::SidingExport { version } => {
                Err(ServiceError::invalid(format_args!("the export has format version {version}; upgrade Siding")))
            }
            _ if self.has_complete_export => {
                Err(ServiceError::invalid("this record follows the end record, so it is duplicated or out of order"))
            }
            _ => Err(ServiceError::invalid("this is not the first line of a Siding export: the header is missing")),
        }
    }
}

impl SeenRecords {
    fn add_queue(&mut self, app: &str, name: &str, id: &str) -> Result<()> {
        if self.last_sequences.insert(parse_queue_id(id)?, 0).is_some() {
            return Err(ServiceError::invalid(format_args!(
                "queue {name:?} in app {app:?}, with id {id}, is duplicated"
            )));
        }
        Ok(())
    }

    fn add_document(&mut self, key: DocumentKey, value: &serde_json::Value) -> Result<()> {
        if !EXPORTED_KINDS.contains(&key.kind.as_str()) {
            return Err(ServiceError::invalid(format_args!("unknown document kind {:?}", key.kind)));
        }
        if key.kind == Binding::KIND {
            parse_binding(value)?;
        }
        if let Some(DocumentKey { kind, app, name }) = self.documents.replace(key) {
            let name = if name.is_empty() { app } else { name };
            return Err(ServiceError::invalid(format_args!("the {kind} {name:?} is duplicated")));
        }
        Ok(())
    }

    fn add_message(&mut self, message: &StoredMessage) -> Result<()> {
        let id = message.id;
        let Some(last_sequence) = self.last_sequences.get_mut(&id.queue) else {
            let queue_id = format_queue_id(id.queue);
            return Err(ServiceError::invalid(format_args!(
                "the queue record {queue_id} of the message {id} is missing"
            )));
        };
        if id.sequence <= *last_sequence {
            return Err(ServiceError::invalid(format_args!(
                "the message {id} is duplicated or out of order; a queue's messages must be in the order of their ids"
            )));
        }
        message.validate_structure()?;
        *last_sequence = id.sequence;
        self.message_count += 1;
        Ok(())
    }
}

fn check_count(record_kind: &str, expected_count: Option<u64>, actual_count: u64) -> Result<()> {
    let Some(expected_count) = expected_count.filter(|count| *count != actual_count) else { return Ok(()) };
    let cause = if actual_count < expected_count { "missing" } else { "extra" };
    Err(ServiceError::invalid(format_args!(
        "the end record's {record_kind} count is {expected_count}, but the export has {actual_count} ({} {cause})",
        expected_count.abs_diff(actual_count)
    )))
}
