//! Black-box tests of the `siding` binary. Tests that need an external service are ignored by default.

/// Declares each function with a module of the same name that calls it with every `Store`.
/// rustfmt does not format the macro's input, so keep its lines within 120 columns.
macro_rules! on_every_server {
    ($(async fn $name:ident($store:ident) $body:block)*) => {$(
        async fn $name($store: $crate::server::Store) $body

        mod $name {
            use $crate::server::Store;

            #[tokio::test]
            async fn memory() {
                super::$name(Store::Memory).await;
            }

            #[tokio::test]
            async fn sqlite() {
                super::$name(Store::Sqlite).await;
            }

            #[tokio::test]
            #[ignore = "needs Postgres"]
            async fn postgres() {
                super::$name(Store::Postgres).await;
            }
        }
    )*};
}

/// Runs one of the library's behaviours through `/v1`.
macro_rules! on_every_store {
    ($behaviour:path) => {
        #[tokio::test]
        async fn remote() {
            $behaviour($crate::server::create_remote_context().await).await;
        }
    };
}

mod access;
mod amqp;
mod cli;
#[path = "../../../siding/tests/suite/conformance/mod.rs"]
mod conformance;
mod formats;
mod fuzz;
#[path = "../../../siding/tests/suite/import_scanner.rs"]
mod import_scanner;
mod layers;
mod provisioning;
mod server;
mod services;
mod simple;
#[allow(dead_code)]
#[path = "../../../siding/tests/suite/support.rs"]
mod support;
mod transfer;
mod webhooks;
