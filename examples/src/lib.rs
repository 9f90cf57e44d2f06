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
