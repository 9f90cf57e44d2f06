//! What the example apps share: the order handler, its tables, and the apps' flags.

#[cfg(feature = "servers")]
pub mod app;
pub mod books;
#[cfg(feature = "servers")]
pub mod local;
pub mod orders;
