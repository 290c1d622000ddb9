//! Pushes inside the caller's Postgres transaction.

use std::any::Any;

use siding_core::store::{PostgresStore, TransactionalPush};
use tokio_postgres::GenericClient;

use super::Queue;
use crate::{Error, Message, Pushed, Result, trace};

impl Queue {
    fn encode_transactional_push(&self, message: Message) -> Result<TransactionalPush> {
        let build_store_error = || {
            Error::invalid(format_args!(
                "a push inside a transaction needs a Postgres store, and queue {:?} is not on one",
                self.get_name()
            ))
        };
        let queue = self.get_backend().as_local().ok_or_else(build_store_error)?;
        let store: &dyn Any = queue.get_engine().get_store();
        let store = store.downcast_ref::<PostgresStore>().ok_or_else(build_store_error)?;
        let push = queue.prepare_push(trace::inject_context(message))?;
        Ok(store.encode_transactional_push(&push))
    }

    /// Pushes `message` inside a tokio-postgres `transaction` on the store's database. The message exists only if the
    /// transaction commits.
    ///
    /// A refused push, such as one that returns [`Error::Full`], leaves the transaction usable.
    pub async fn push_in(
        &self,
        transaction: &(impl GenericClient + Sync),
        message: impl Into<Message>,
    ) -> Result<Pushed> {
        let push = self.encode_transactional_push(message.into())?;
        push.execute_in(transaction).await
    }

    /// As [`push_in`](Self::push_in), inside a sqlx transaction: `queue.push_in_sqlx(&mut *transaction, message)`.
    #[cfg(feature = "sqlx")]
    pub async fn push_in_sqlx(
        &self,
        transaction: &mut sqlx::PgConnection,
        message: impl Into<Message>,
    ) -> Result<Pushed> {
        let push = self.encode_transactional_push(message.into())?;
        push.execute_in_sqlx(transaction).await
    }
}
