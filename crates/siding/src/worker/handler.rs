//! Adapts handler functions to tower services.

use std::{
    future::{Ready, ready},
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either, Map},
};
use serde::de::DeserializeOwned;
use tower::{BoxError, Service};

use crate::{Attempt, Headers, Job, MessageId, Outcome, Result, Shutdown};

/// A handler error that sets the delay before the retry, overriding the backoff.
#[derive(Debug, thiserror::Error)]
#[error("{}", siding_core::format_error_chain(&**error))]
pub struct RetryAfter {
    pub(super) delay: Duration,
    error: BoxError,
}

impl RetryAfter {
    /// Fails the message with `error`, to be retried after `delay`.
    pub fn new(delay: Duration, error: impl Into<BoxError>) -> Self {
        Self { delay, error: error.into() }
    }
}

type HandlerResult = Result<Outcome, BoxError>;

/// A handler's return type: `()`, an [`Outcome`], or a `Result` of either. An error retries the message.
pub trait IntoOutcome {
    /// The outcome, or the error to retry with.
    fn into_outcome(self) -> Result<Outcome, BoxError>;
}

impl IntoOutcome for () {
    fn into_outcome(self) -> HandlerResult {
        Ok(Outcome::Done)
    }
}

impl IntoOutcome for Outcome {
    fn into_outcome(self) -> HandlerResult {
        Ok(self)
    }
}

impl<T: IntoOutcome, E: Into<BoxError>> IntoOutcome for Result<T, E> {
    fn into_outcome(self) -> HandlerResult {
        self.map_err(Into::into)?.into_outcome()
    }
}

/// A handler's argument type, in a worker whose state is `S`.
pub trait FromJob<S>: Sized {
    /// Extracts the argument. An error dead-letters the message immediately, because a retry would fail the same way.
    fn from_job(job: &Job, state: &S) -> Result<Self>;
}

/// A handler's argument: the body, decoded from JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Json<T>(pub T);

/// A handler's argument: a clone of the worker's [state](super::WorkerBuilder::state).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State<S>(pub S);

impl<S, T: DeserializeOwned> FromJob<S> for Json<T> {
    fn from_job(job: &Job, _: &S) -> Result<Self> {
        job.json().map(Self)
    }
}

impl<S: Clone> FromJob<S> for State<S> {
    fn from_job(_: &Job, state: &S) -> Result<Self> {
        Ok(Self(state.clone()))
    }
}

macro_rules! from_job {
    ($($argument:ty => |$job:ident| $extract:expr,)*) => {$(
        impl<S> FromJob<S> for $argument {
            fn from_job($job: &Job, _: &S) -> Result<Self> {
                Ok($extract)
            }
        }
    )*};
}

from_job! {
    Job => |job| job.clone(),
    Bytes => |job| job.body().clone(),
    String => |job| job.text()?.to_owned(),
    Headers => |job| job.get_headers().clone(),
    MessageId => |job| job.id,
    Attempt => |job| Attempt(job.get_attempt()),
    Shutdown => |job| job.get_shutdown_signal(),
}

/// An async function of up to six [`FromJob`] arguments that returns an [`IntoOutcome`], or a plain function of
/// the same kind in [`blocking`].
#[diagnostic::on_unimplemented(
    note = "a handler's arguments are `Json<T>`, `String`, `Bytes`, `Job`, `Headers`, `MessageId`, `Attempt`, \
            `Shutdown`, or `State<S>` for the worker's `.state(S)`; it returns `()`, `Outcome` or a `Result` of one"
)]
pub trait Handler<Arguments, S>: Send + Sync + 'static {
    /// The future of one call.
    type Future: Future<Output = Result<Outcome, BoxError>> + Send + 'static;

    /// Starts the handler on one job.
    fn call(&self, job: Job, state: &S) -> Self::Future;
}

/// A handler that runs on a blocking thread; see [`blocking`].
pub struct Blocking<F>(Arc<F>);

/// Wraps a blocking or CPU-bound `function` as a handler that runs on Tokio's blocking threads.
pub fn blocking<F>(function: F) -> Blocking<F> {
    Blocking(Arc::new(function))
}

async fn run_on_blocking_thread(job: Job, work: impl FnOnce() -> HandlerResult + Send + 'static) -> HandlerResult {
    let permit = job.context.thread_permits.clone().acquire_owned().await?;
    let span = tracing::Span::current();
    let thread = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        span.in_scope(work)
    });
    thread.await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(error) => Err(error.into()),
    })
}

macro_rules! handler {
    ($($name:ident: $argument:ident),*) => {
        impl<F, Running, S, $($argument),*> Handler<($($argument,)*), S> for F
        where
            F: Fn($($argument),*) -> Running + Send + Sync + 'static,
            Running: Future<Output: IntoOutcome> + Send + 'static,
            $($argument: FromJob<S>,)*
        {
            type Future = Either<Map<Running, fn(Running::Output) -> HandlerResult>, Ready<HandlerResult>>;

            fn call(&self, _job: Job, _state: &S) -> Self::Future {
                $(let $name = match $argument::from_job(&_job, _state) {
                    Ok(argument) => argument,
                    Err(error) => return Either::Right(ready(Ok(Outcome::reject(error)))),
                };)*
                Either::Left(self($($name),*).map(IntoOutcome::into_outcome))
            }
        }

        impl<F, Output, S, $($argument),*> Handler<($($argument,)*), S> for Blocking<F>
        where
            F: Fn($($argument),*) -> Output + Send + Sync + 'static,
            Output: IntoOutcome,
            $($argument: FromJob<S> + Send + 'static,)*
        {
            type Future = BoxFuture<'static, HandlerResult>;

            fn call(&self, job: Job, _state: &S) -> Self::Future {
                $(let $name = match $argument::from_job(&job, _state) {
                    Ok(argument) => argument,
                    Err(error) => return ready(Ok(Outcome::reject(error))).boxed(),
                };)*
                let function = self.0.clone();
                run_on_blocking_thread(job, move || function($($name),*).into_outcome()).boxed()
            }
        }
    };
}

handler!();
handler!(a: A);
handler!(a: A, b: B);
handler!(a: A, b: B, c: C);
handler!(a: A, b: B, c: C, d: D);
handler!(a: A, b: B, c: C, d: D, e: E);
handler!(a: A, b: B, c: C, d: D, e: E, g: G);

/// A handler and its state, as the innermost service of a worker's layers.
pub struct HandlerService<H, Arguments, S>(Arc<(H, S)>, PhantomData<fn(Arguments)>);

impl<H, Arguments, S> HandlerService<H, Arguments, S> {
    pub(crate) fn new(handler: H, state: S) -> Self {
        Self(Arc::new((handler, state)), PhantomData)
    }
}

impl<H, Arguments, S> Clone for HandlerService<H, Arguments, S> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<H: Handler<Arguments, S>, Arguments, S> Service<Job> for HandlerService<H, Arguments, S> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = H::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, job: Job) -> H::Future {
        let (handler, state) = &*self.0;
        handler.call(job, state)
    }
}
