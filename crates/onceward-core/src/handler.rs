use std::any::Any;
use std::time::Duration;
use std::{fmt, iter};

use crate::{BoxError, Message};

/// Handles messages of type `T` under the leased, at-least-once or at-most-once guarantee.
///
/// Async functions and closures are handlers. Implement it on a struct to hold state.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "write it as `async fn handle(message: Message<T>) -> Result<(), HandlerError>`"
)]
pub trait Handler<T>: Send + Sync + 'static {
    /// Has the message's effect. The future is dropped at the time-out or when the lease is lost.
    fn handle(&self, message: Message<T>) -> impl Future<Output = Result<(), HandlerError>> + Send;
}

impl<T, F, Fut> Handler<T> for F
where
    F: FnOnce(Message<T>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(), HandlerError>> + Send,
{
    fn handle(&self, message: Message<T>) -> impl Future<Output = Result<(), HandlerError>> + Send {
        self.clone()(message)
    }
}

/// Handles messages of type `T` inside a database transaction of type `Tx`.
///
/// Async functions and closures are handlers. Implement it on a struct to hold state.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transactional handler",
    note = "write it as `async fn handle(message: Message<T>, tx: &mut {Tx}) -> Result<(), HandlerError>`"
)]
pub trait TransactionalHandler<T, Tx>: Send + Sync + 'static {
    /// Has the message's effect through `tx`, which it must neither commit nor roll back.
    ///
    /// It can run again after it succeeded, when a message that shared the transaction failed.
    fn handle(
        &self,
        message: Message<T>,
        tx: &mut Tx,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send;
}

/// Names a borrowing function's future, which `AsyncFn` cannot yet require to be `Send`.
pub trait BorrowingFn<'a, T, Tx: 'a>: FnOnce(Message<T>, &'a mut Tx) -> Self::Future {
    type Future: Future<Output = Result<(), HandlerError>> + Send;
}

impl<'a, T, Tx: 'a, F, Fut> BorrowingFn<'a, T, Tx> for F
where
    F: FnOnce(Message<T>, &'a mut Tx) -> Fut,
    Fut: Future<Output = Result<(), HandlerError>> + Send,
{
    type Future = Fut;
}

impl<T, Tx: 'static, F> TransactionalHandler<T, Tx> for F
where
    F: for<'a> BorrowingFn<'a, T, Tx> + Clone + Send + Sync + 'static,
{
    fn handle(
        &self,
        message: Message<T>,
        tx: &mut Tx,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send {
        self.clone()(message, tx)
    }
}

/// Why a handler did not have its effect, and what to do about it.
///
/// `?` converts any error, and means "retry with backoff, then park". The error's text is logged,
/// so keep payloads and secrets out of it.
#[derive(Debug)]
pub struct HandlerError {
    pub(crate) kind: Kind,
    pub(crate) cause: BoxError,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Retry(Option<Duration>),
    OutcomeUnknown,
    Permanent,
    AlreadyApplied,
    DependencyDown,
}

impl HandlerError {
    /// No retry can help: park the message now.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::Permanent, cause: cause.into() }
    }

    /// Retry after this delay instead of the backoff. It spends an attempt.
    ///
    /// The delay is cut to a day, and to a broker's ack time-out divided by the attempts.
    pub fn retry_after(delay: Duration, cause: impl Into<BoxError>) -> Self {
        let delay = delay.min(Duration::from_hours(24));
        Self { kind: Kind::Retry(Some(delay)), cause: cause.into() }
    }

    /// The effect may have happened, as when a call to a provider timed out. It is retried like any
    /// error, and under the leased guarantee later attempts see [`Message::outcome_unknown`].
    pub fn outcome_unknown(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::OutcomeUnknown, cause: cause.into() }
    }

    /// The effect exists already: count a duplicate. A transactional handler's writes roll back.
    pub fn already_applied() -> Self {
        Self { kind: Kind::AlreadyApplied, cause: "already applied".into() }
    }

    /// Something that every message needs is down: pause the consumer and spend no attempt.
    ///
    /// Other messages probe it. Once they succeed, the same report counts as a plain failure.
    pub fn dependency_down(cause: impl Into<BoxError>) -> Self {
        Self { kind: Kind::DependencyDown, cause: cause.into() }
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(cause: E) -> Self {
        Self { kind: Kind::Retry(None), cause: cause.into() }
    }
}

/// Shows the error with its causes, each once: many errors repeat their source's text.
impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.cause.to_string();
        for cause in iter::successors(self.cause.source(), |cause| cause.source()) {
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
