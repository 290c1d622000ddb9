//! A store that keeps all state in Postgres, so that any number of processes share it with no leader.
//!
//! The rules are SQL functions in `functions/`, over the tables that `migrations/` defines; [`schema`] installs both.
//! The Rust modules batch calls into statements, encode their parameters and decode their results.

mod catalog;
mod catalog_lease;
mod claims;
mod commits;
mod connect;
mod database;
mod decode;
mod encode;
mod maintenance;
mod node;
mod notifications;
mod purge;
mod pushes;
mod queue_cache;
mod read;
mod records;
mod schema;
mod settlements;
mod sweep;
mod transaction;

pub use transaction::TransactionalPush;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::{commits::PendingChange, connect::ConnectionSettings, database::Database, node::Node, schema::Schema};
use super::{
    Applied, Batch, Browse, CatalogChanges, Change, Claim, Claimed, Edit, Health, Overdue, Push, QueueCounts, Reply,
    Store, StoreCapabilities, StoreOptions, Watcher,
};
use crate::{Error, QueueId, Result, StoredMessage, Timestamp};

/// Keeps queues in a schema of a PostgreSQL database, version 15 or later.
pub struct PostgresStore {
    node: Arc<Node>,
    /// `None` once the store is closed.
    commit_sender: Mutex<Option<mpsc::UnboundedSender<Batch<PendingChange>>>>,
}

impl PostgresStore {
    /// Connects, and creates or migrates the schema if that is needed and the role may do so.
    pub async fn open(url: &str, options: &StoreOptions) -> Result<Self> {
        let settings = ConnectionSettings::from_url(url)?;
        let schema = Schema::new(&settings.schema);
        Self::open_database(Database::new(settings, schema)?, options).await
    }

    /// Creates or migrates the schema that `url` names, without starting a node. Nodes may be running.
    pub async fn migrate(url: &str) -> Result<()> {
        let settings = ConnectionSettings::from_url(url)?;
        let schema = Schema::new(&settings.schema);
        let database = Database::new(settings, schema)?;
        schema::ensure_migrated(&database).await?;
        schema::ensure_entry_points_current(&database).await?;
        schema::drop_unused_functions(&database).await
    }

    /// Returns the SQL that [`migrate`](Self::migrate) runs, without connecting. The schema's owner can run it on an
    /// empty database or on any earlier format version, any number of times.
    pub fn render_migration_sql(url: &str) -> Result<String> {
        Ok(Schema::new(&ConnectionSettings::from_url(url)?.schema).render_migration_script())
    }

    async fn open_database(database: Database, options: &StoreOptions) -> Result<Self> {
        schema::ensure_migrated(&database).await?;
        let node = Arc::new(Node::new(database, options.clock.clone()));
        maintenance::start_tasks(&node).await?;
        let (commit_sender, commit_receiver) = mpsc::unbounded_channel();
        node.tasks.spawn(commits::run_commit_loop(node.clone(), commit_receiver));
        Ok(Self { node, commit_sender: Mutex::new(Some(commit_sender)) })
    }

    /// Runs `operation` in a task, so that it completes even if the reply is dropped.
    fn spawn_call<T: Send + 'static, F>(&self, operation: impl FnOnce(Arc<Node>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if self.node.shutdown.is_cancelled() {
            return Reply::ready(Err(Error::Closed));
        }
        let (replier, reply) = Reply::pending();
        let future = operation(self.node.clone());
        self.node.tasks.spawn_on(async move { replier.send(future.await) }, &self.node.runtime);
        reply
    }
}

impl Store for PostgresStore {
    fn now(&self) -> Timestamp {
        self.node.estimate_time()
    }

    fn set_watcher(&self, watcher: Arc<dyn Watcher>) {
        self.node.notifications.set_watcher(watcher);
    }

    fn commit_changes(&self, changes: Batch<Change>) -> Reply<Batch<Result<Applied>>> {
        let (replier, reply) = Reply::pending();
        let pending_changes = PendingChange::from_commit(changes, replier);
        if !pending_changes.is_empty()
            && let Some(commit_sender) = self.commit_sender.lock().as_ref()
        {
            // If the commit loop has ended, the changes are dropped, and each then fails with `Error::Closed`.
            drop(commit_sender.send(pending_changes));
        }
        reply
    }

    fn claim_messages(&self, claim: Claim) -> Reply<Claimed> {
        let (replier, reply) = Reply::pending();
        if !self.node.shutdown.is_cancelled() {
            claims::submit_claim(&self.node, claim, replier);
        }
        reply
    }

    fn browse_messages(&self, browse: Browse) -> Reply<Vec<StoredMessage>> {
        self.spawn_call(|node| async move { read::browse_messages(&node, browse).await })
    }

    fn get_last_sequence(&self, queue: QueueId) -> Reply<u64> {
        self.spawn_call(|node| async move {
            let end_batch_id = read::allocate_end_batch_id(&node, queue).await?;
            Ok(encode::get_first_sequence(end_batch_id))
        })
    }

    fn count_messages(&self, queues: Vec<QueueId>) -> Reply<Vec<QueueCounts>> {
        self.spawn_call(|node| async move { read::count_messages(&node, &queues).await })
    }

    fn list_overdue(&self, queue: Option<QueueId>) -> Reply<Overdue> {
        self.spawn_call(|node| async move { sweep::sweep_queues(&node, queue).await })
    }

    fn read_catalog_changes(&self, since: u64) -> Reply<CatalogChanges> {
        self.spawn_call(|node| async move { catalog::list_changes(&node, since).await })
    }

    fn edit_catalog(&self, edits: Vec<Edit>, pushes: Vec<Push>) -> Reply<Vec<Result<Applied>>> {
        self.spawn_call(|node| async move { catalog::commit_edits(&node, &edits, &pushes).await })
    }

    fn acknowledge_catalog_revision(&self, revision: u64) {
        self.node.catalog_lease.acknowledge_revision(revision);
    }

    fn is_catalog_cache_valid(&self) -> bool {
        self.node.catalog_lease.is_valid()
    }

    fn wait_for_catalog_propagation(&self, revision: u64) -> Reply<()> {
        if self.node.catalog_lease.is_propagated(revision) {
            return Reply::ready(Ok(()));
        }
        self.spawn_call(|node| async move {
            catalog_lease::wait_for_propagation(&node, revision).await;
            Ok(())
        })
    }

    fn get_capabilities(&self) -> StoreCapabilities {
        StoreCapabilities { is_shared: true, is_persistent: true }
    }

    fn get_health(&self) -> Health {
        Health { kind: "postgres", error: self.node.connection_error.lock().clone(), ..Health::default() }
    }

    fn close(&self) -> Reply<()> {
        if self.commit_sender.lock().take().is_none() {
            return Reply::ready(Ok(()));
        }
        let (replier, reply) = Reply::pending();
        let node = self.node.clone();
        self.node.runtime.spawn(async move {
            node.shut_down().await;
            replier.send(Ok(()));
        });
        reply
    }
}

impl Drop for PostgresStore {
    fn drop(&mut self) {
        // The shutdown continues in its own task, and logs its own errors.
        drop(self.close());
    }
}
