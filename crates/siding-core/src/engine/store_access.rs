//! What the server needs from the store beyond queues and catalog edits.

use super::Engine;
use crate::{
    Result,
    store::{Applied, Edit, Push, StoreCapabilities},
};

impl Engine {
    /// Returns the properties of the store that behaviour may depend on.
    pub fn get_store_capabilities(&self) -> StoreCapabilities {
        self.0.store.get_capabilities()
    }

    /// Returns the free disk space below which the store refuses pushes, which is 0 if it has no such limit.
    pub fn get_min_free_disk_bytes(&self) -> u64 {
        #[cfg(feature = "sqlite")]
        if let Some(store) = (&*self.0.store as &dyn std::any::Any).downcast_ref::<crate::store::SqliteStore>() {
            return store.get_min_free_disk_bytes();
        }
        0
    }

    /// Commits `edits` and `pushes` in one transaction, and returns the result of each push.
    ///
    /// Unlike [`edit`](Self::edit_catalog), it returns a version conflict, and does not wait for other nodes to see the edits.
    pub async fn commit_edits_with_pushes(&self, edits: Vec<Edit>, pushes: Vec<Push>) -> Result<Vec<Result<Applied>>> {
        let results = self.0.store.edit_catalog(edits, pushes).await?;
        self.refresh_catalog().await?;
        Ok(results)
    }
}
