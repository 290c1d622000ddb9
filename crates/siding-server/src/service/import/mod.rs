//! Importing an export.
//!
//! A missing record is detected only at the end record, when it can no longer be imported in order. So the upload is
//! verified and spooled first, and applied afterwards. If the spool has no capacity for the upload, each chunk is
//! applied as soon as it is verified.

mod applier;
pub mod definitions;
mod messages;
mod parser;
mod spool;
mod verifier;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siding_core::engine::Engine;

use self::{applier::Applier, parser::LineParser, spool::Spool, verifier::Verifier};
use super::{apps::AppService, topology::TopologyService};
use crate::error::{Result, ServiceError};

/// The result of an import.
#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Imported)]
pub struct ImportReport {
    pub queues: u64,
    /// Apps, logins, exchanges, bindings, schedules and webhooks.
    pub documents: u64,
    pub messages: u64,
    /// Messages that an earlier run had imported already.
    pub skipped: u64,
    /// Each item that was left unchanged or omitted, with the reason.
    pub not_applied: Vec<String>,
}

/// Imports Siding exports and RabbitMQ definitions files.
pub struct ImportService {
    engine: Engine,
    apps: Arc<AppService>,
    topology: Arc<TopologyService>,
}

impl ImportService {
    pub fn new(engine: Engine, apps: Arc<AppService>, topology: Arc<TopologyService>) -> Self {
        Self { engine, apps, topology }
    }

    pub fn start_import(&self) -> Importer<'_> {
        Importer::new(&self.engine)
    }
}

/// Call `write_chunk` with each chunk of the file, then `finish_import`.
pub struct Importer<'a> {
    engine: &'a Engine,
    parser: LineParser,
    verifier: Verifier,
    /// The verified chunks that have not been applied. `None` once chunks are applied directly.
    spool: Option<Spool>,
    applier: Applier<'a>,
}

impl<'a> Importer<'a> {
    fn new(engine: &'a Engine) -> Self {
        let spool = Spool::create_temporary_file(engine.get_min_free_disk_bytes()).inspect_err(|error| {
            tracing::warn!(%error, "cannot create a file in TMPDIR; importing each line as soon as it is validated");
        });
        Self {
            engine,
            parser: LineParser::default(),
            verifier: Verifier::default(),
            spool: spool.ok(),
            applier: Applier::new(engine),
        }
    }

    pub async fn write_chunk(&mut self, chunk: &[u8]) -> Result<()> {
        self.verify_chunk(chunk).map_err(|error| self.add_import_state(error))?;
        if let Some(spool) = &mut self.spool
            && spool.has_capacity(chunk.len())
        {
            return spool.write_chunk(chunk).await.map_err(|error| self.add_import_state(error));
        }
        self.drain_spool().await?;
        self.applier.apply_chunk(chunk).await
    }

    pub async fn finish_import(mut self) -> Result<ImportReport> {
        // The last line may have no line terminator.
        self.write_chunk(b"\n").await?;
        self.verifier.check_end_of_file().map_err(|error| self.add_import_state(error))?;
        self.drain_spool().await?;
        Ok(self.applier.into_report())
    }

    fn verify_chunk(&mut self, mut chunk: &[u8]) -> Result<()> {
        while let Some(line) = self.parser.parse_next(&mut chunk)? {
            self.verifier.check_line(line).map_err(|error| self.parser.add_line_number(error))?;
        }
        Ok(())
    }

    /// Applies the spooled chunks, and deletes the spool.
    async fn drain_spool(&mut self) -> Result<()> {
        let Some(spool) = self.spool.take() else { return Ok(()) };
        // The catalog cache may have expired during the upload.
        self.engine.ensure_catalog_current().await?;
        let mut reader = spool.into_reader().await?;
        while let Some(chunk) = reader.read_chunk().await? {
            self.applier.apply_chunk(chunk).await?;
        }
        Ok(())
    }

    /// Prefixes `error` with whether the import has changed anything.
    fn add_import_state(&self, error: ServiceError) -> ServiceError {
        if self.applier.has_started() {
            error.add_location(
                "earlier lines were imported, because TMPDIR had no space to validate the whole file first",
            )
        } else {
            error.add_location("nothing was imported")
        }
    }
}
