//! What the example apps share: the order handler, its tables, and the apps' flags.

#[cfg(feature = "servers")]
pub mod app;
#[cfg(feature = "servers")]
pub mod batch;
pub mod books;
#[cfg(feature = "servers")]
pub mod local;
#[cfg(feature = "servers")]
pub mod monitor;
pub mod orders;

/// Messages are allocated on one thread and freed on another, which the system's allocator is slow at.
#[cfg(feature = "servers")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
