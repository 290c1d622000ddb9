//! The open long-lived connections of this node.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use siding_core::engine::Engine;

use crate::{
    auth::{
        login::{Login, read_login},
        principal::Principal,
    },
    util::shutdown::ShutdownHandle,
};

/// Bounds the cost of the checks while the catalog changes continuously.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(50);

struct LoginConnection {
    login: Arc<Login>,
    on_login_deleted: Box<dyn FnOnce(&Login) + Send>,
}

/// Closes the connections of deleted logins.
pub struct ConnectionRegistry {
    engine: Engine,
    shutdown: ShutdownHandle,
    /// By connection id.
    connections: Mutex<HashMap<u64, LoginConnection>>,
}

impl ConnectionRegistry {
    pub fn new(engine: Engine, shutdown: ShutdownHandle) -> Self {
        Self { engine, shutdown, connections: Mutex::default() }
    }

    /// Starts the task that checks the registered connections after each catalog change.
    pub fn start_login_monitor(self: &Arc<Self>) {
        let registry = self.clone();
        let mut revisions = self.engine.subscribe_to_catalog();
        self.shutdown.spawn_until_shutdown(async move {
            while revisions.changed().await.is_ok() {
                registry.close_connections_of_deleted_logins();
                tokio::time::sleep(MIN_CHECK_INTERVAL).await;
            }
        });
    }

    /// Registers a connection of `principal`. If its login is deleted, `on_login_deleted` must close it.
    pub fn register_connection(
        &self,
        connection_id: u64,
        principal: &Principal,
        on_login_deleted: impl FnOnce(&Login) + Send + 'static,
    ) {
        let Principal::Login(login) = principal else { return };
        let mut connections = self.connections.lock();
        // The login may have been deleted during the handshake. The lock orders this check with the monitor's.
        if self.is_login_deleted(login) {
            return on_login_deleted(login);
        }
        connections.insert(
            connection_id,
            LoginConnection { login: login.clone(), on_login_deleted: Box::new(on_login_deleted) },
        );
    }

    pub fn deregister_connection(&self, connection_id: u64) {
        self.connections.lock().remove(&connection_id);
    }

    fn close_connections_of_deleted_logins(&self) {
        let mut connections = self.connections.lock();
        for (_, connection) in connections.extract_if(|_, connection| self.is_login_deleted(&connection.login)) {
            (connection.on_login_deleted)(&connection.login);
        }
    }

    /// A login that was deleted and created again has a different `created_at`.
    fn is_login_deleted(&self, login: &Login) -> bool {
        read_login(&self.engine, &login.user)
            .is_none_or(|current| current.password.is_none() || current.created_at != login.created_at)
    }
}
