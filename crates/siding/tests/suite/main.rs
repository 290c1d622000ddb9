//! The library's tests. Those that need Postgres are ignored by default; `scripts/test` runs them.

/// Declares one test for each kind of store, which calls `$behaviour` with a new `TestContext`.
macro_rules! on_every_store {
    ($behaviour:path) => {
        use $crate::support::{Kind, TestContext};

        #[tokio::test]
        async fn memory() {
            $behaviour(TestContext::new(Kind::Memory).await).await;
        }

        #[tokio::test]
        async fn sqlite() {
            $behaviour(TestContext::new(Kind::Sqlite).await).await;
        }

        #[tokio::test]
        async fn cold_sqlite() {
            $behaviour(TestContext::new(Kind::ColdSqlite).await).await;
        }

        #[cfg(feature = "postgres")]
        #[tokio::test]
        #[ignore = "needs Postgres"]
        async fn postgres() {
            $behaviour(TestContext::new(Kind::Postgres).await).await;
        }
    };
}

mod conformance;
mod crash;
mod import_scanner;
mod layers;
mod model;
#[cfg(feature = "postgres")]
mod postgres;
mod sqlite;
mod support;
mod workers;
