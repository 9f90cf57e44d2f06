//! What every source and every store must pass. A case that fails panics, and says what it expected.

mod source;
mod store;

use std::time::Duration;

pub use self::source::{SourceCapabilities, SourceFixture, source};
pub use self::store::{StoreCapabilities, store};

/// How long a case waits for something that must happen.
const PATIENCE: Duration = Duration::from_secs(60);

/// A consumer name that no earlier run has used.
fn fresh_name() -> String {
    format!("conformance-{}", uuid::Uuid::new_v4().simple())
}
