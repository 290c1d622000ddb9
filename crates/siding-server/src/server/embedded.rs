//! The router that a program mounts in its own axum app.

use siding::Siding;

use super::{
    router::HttpRouter,
    services::{ServiceOptions, Services},
};
use crate::{protocol::simple::SimpleDefaults, util::shutdown::ShutdownHandle};

/// The console, the native API, the simple routes and SQS, for a program's own axum app.
///
/// ```
/// # #[tokio::main] async fn main() -> siding::Result<()> {
/// let siding = siding::Siding::open("memory").await?;
/// let doors = siding_server::Doors::new(&siding, "a long random token")?;
/// let app = axum::Router::new().nest_service("/siding", doors.router());
/// # let _: axum::Router = app; Ok(()) }
/// ```
///
/// The `siding` program then works against it, with `SIDING_URL` set to where it is mounted and `SIDING_TOKEN` to the
/// token. Every client must authenticate with the token or a login.
pub struct Doors {
    router: HttpRouter,
    shutdown: ShutdownHandle,
}

impl Doors {
    /// Starts the services over `siding`, with `token` as the admin token.
    pub fn new(siding: &Siding, token: &str) -> siding::Result<Self> {
        let services = Services::new(siding.clone(), ServiceOptions::with_admin_token(token.to_owned()))?;
        services.start_shared_tasks();
        Ok(Self { router: HttpRouter::new(&services, SimpleDefaults::default()), shutdown: services.shutdown })
    }

    /// Returns the routes, which work at the root, or nested under any path.
    pub fn router(&self) -> axum::Router {
        axum::Router::new().fallback_service(self.router.clone())
    }

    /// Ends long polls and webhook deliveries, so that a graceful shutdown does not wait for them.
    pub fn stop(&self) {
        self.shutdown.token.cancel();
    }
}
