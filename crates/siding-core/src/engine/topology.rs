//! Looks up exchanges and bindings in the catalog cache, routes messages, and plans unbinding.

use std::{collections::BTreeSet, sync::Arc};

use super::{Engine, QueueHandle};
use crate::{
    Headers, QueueId,
    routing::{Binding, Destination, Exchange},
    store::{DocumentKey, Edit},
};

impl Engine {
    /// Returns the exchange `name` from the catalog cache.
    pub fn get_exchange(&self, app: &str, name: &str) -> Option<Exchange> {
        self.0.catalog_cache.index.read().get_app(app).router.get_exchange(name).cloned()
    }

    /// Lists the bindings whose source is `exchange`.
    pub fn list_bindings_from(&self, app: &str, exchange: &str) -> Vec<Arc<Binding>> {
        self.0.catalog_cache.index.read().get_app(app).router.iter_bindings_from(exchange).cloned().collect()
    }

    /// Lists the bindings to `destination`.
    pub fn list_bindings_to(&self, app: &str, destination: &Destination) -> Vec<Arc<Binding>> {
        self.0.catalog_cache.index.read().get_app(app).router.get_bindings_to(destination).to_vec()
    }

    /// Returns the distinct queues that a publish reaches.
    pub fn route_message(&self, app: &str, exchange: &str, keys: &[String], headers: &Headers) -> Vec<QueueHandle> {
        let index = self.0.catalog_cache.index.read();
        let app = index.get_app(app);
        let find_queue_id = |name: &str| app.queues.get(name).map(|queue| queue.id);
        let ids = app.router.route_message(exchange, keys, headers, find_queue_id, |_| true);
        ids.iter().filter_map(|id| index.queues_by_id.get(id)).map(|core| self.create_handle(core)).collect()
    }

    /// Returns the sorted ids of the queues that a publish reaches without passing through a delayed exchange.
    pub fn route_without_delay(&self, app: &str, exchange: &str, keys: &[String], headers: &Headers) -> Vec<QueueId> {
        let index = self.0.catalog_cache.index.read();
        let app = index.get_app(app);
        let find_queue_id = |name: &str| app.queues.get(name).map(|queue| queue.id);
        app.router.route_message(exchange, keys, headers, find_queue_id, |exchange| !exchange.delayed)
    }

    /// Returns the edits that remove `bindings`, and any auto-delete exchange that loses its last binding. Removing an
    /// exchange removes the bindings to it, so the deletion can cascade.
    pub fn plan_unbinding(&self, app: &str, bindings: &[Arc<Binding>]) -> Vec<Edit> {
        let index = self.0.catalog_cache.index.read();
        let router = &index.get_app(app).router;
        let mut removed_keys = BTreeSet::new();
        let mut pending_bindings = bindings.to_vec();
        while let Some(binding) = pending_bindings.pop() {
            let source = &binding.source;
            if removed_keys.insert(binding.to_document_key(app))
                && router.get_exchange(source).is_some_and(|exchange| exchange.auto_delete)
                && router.iter_bindings_from(source).all(|other| removed_keys.contains(&other.to_document_key(app)))
            {
                removed_keys.insert(DocumentKey::new(Exchange::KIND, app, source));
                pending_bindings.extend_from_slice(router.get_bindings_to(&Destination::Exchange(source.clone())));
            }
        }
        removed_keys.into_iter().map(Edit::remove).collect()
    }

    /// Returns the edits that delete the exchange `name`, with the bindings from it and to it.
    pub fn plan_exchange_deletion(&self, app: &str, name: &str) -> Vec<Edit> {
        let bindings =
            [self.list_bindings_from(app, name), self.list_bindings_to(app, &Destination::Exchange(name.to_owned()))];
        let mut edits = self.plan_unbinding(app, &bindings.concat());
        let key = DocumentKey::new(Exchange::KIND, app, name);
        edits.retain(|edit| edit.key != key);
        edits.push(Edit::remove(key));
        edits
    }
}
