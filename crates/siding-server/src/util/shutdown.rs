//! Graceful shutdown.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The shutdown signal, and the tasks that a shutdown waits for. Clones share both.
#[derive(Clone, Default)]
pub struct ShutdownHandle {
    /// Cancelled when the server starts to shut down.
    pub token: CancellationToken,
    /// The tasks that must end before the store is closed.
    pub tasks: TaskTracker,
}

impl ShutdownHandle {
    /// Spawns `task`, and cancels it when the server starts to shut down.
    pub fn spawn_until_shutdown(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.token.clone().run_until_cancelled_owned(task));
    }
}
