//! A source and a store that live in the process, for tests and embedded use.

mod source;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::source::MemorySource;
pub use self::store::MemoryStore;

/// No code under these locks can panic halfway through a change, so poisoning means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
