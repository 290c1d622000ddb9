use std::{
    any::Any,
    future::{Ready, ready},
    panic::{AssertUnwindSafe, catch_unwind},
};

use futures_util::{
    FutureExt,
    future::{CatchUnwind, Either, Map},
};
use tower::{BoxError, Layer, Service};

use crate::{Job, Outcome};

/// Converts a panic to an error, so that the message is retried and the worker keeps running.
#[derive(Clone, Copy, Debug, Default)]
pub struct CatchPanic;

/// The error of a handler that panicked.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the handler panicked: {0}")]
pub struct Panicked(pub String);

/// The service that [`CatchPanic`] creates.
#[derive(Clone, Debug)]
pub struct CatchPanicService<S> {
    inner: S,
}

impl<S> Layer<S> for CatchPanic {
    type Service = CatchPanicService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        CatchPanicService { inner }
    }
}

type HandlerResult = Result<Outcome, BoxError>;
type CaughtResult<E> = Result<Result<Outcome, E>, Box<dyn Any + Send>>;

fn convert_panic<E: Into<BoxError>>(caught: CaughtResult<E>) -> HandlerResult {
    let result = caught.map_err(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        Panicked(text.unwrap_or("with no message").to_owned())
    });
    result?.map_err(Into::into)
}

impl<S: Service<Job, Response = Outcome, Error: Into<BoxError>>> Service<Job> for CatchPanicService<S> {
    super::delegate_poll_ready!();
    type Future = Either<
        Map<CatchUnwind<AssertUnwindSafe<S::Future>>, fn(CaughtResult<S::Error>) -> HandlerResult>,
        Ready<HandlerResult>,
    >;

    fn call(&mut self, job: Job) -> Self::Future {
        match catch_unwind(AssertUnwindSafe(|| self.inner.call(job))) {
            Ok(future) => Either::Left(AssertUnwindSafe(future).catch_unwind().map(convert_panic)),
            Err(panic) => Either::Right(ready(convert_panic::<S::Error>(Err(panic)))),
        }
    }
}
