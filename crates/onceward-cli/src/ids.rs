//! From an id as the operator types it to its dedup key, and back.

use std::ffi::OsStr;

use anyhow::Result;
use onceward::{Envelope, Id, IdType, Key};
use onceward_core::admin;
use percent_encoding::percent_decode_str;

use crate::output::usage;

#[derive(clap::Args)]
pub(crate) struct Spelling {
    /// The namespace that the consumer gives its ids
    #[arg(long, env = "ONCEWARD_NAMESPACE", default_value = "", hide_default_value = true)]
    namespace: String,
    /// The type that the consumer declares for its ids
    #[arg(long, env = "ONCEWARD_ID_TYPE", value_name = "TYPE", default_value = "text")]
    id_type: Type,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Type {
    /// Compared exactly
    Text,
    /// Any of the UUID types, written as text
    Uuid,
    /// Either integer type, written in digits
    Integer,
    /// Not an id, but a whole key as `key list` prints it
    Key,
}

impl Spelling {
    pub(crate) fn key(&self, consumer: &str, id: &OsStr) -> Result<Key> {
        let id_type = match self.id_type {
            Type::Text => IdType::Text,
            Type::Uuid => IdType::Uuid,
            Type::Integer => IdType::Integer,
            Type::Key => {
                let key = admin::parse_key(consumer, &id.to_string_lossy());
                return key.ok_or_else(|| {
                    usage(format!("that is no key of {consumer:?}; copy one from `key list`"))
                });
            }
        };
        let envelope = Envelope::default().with_message_id(id.as_encoded_bytes().to_vec());
        let id = admin::read_id(&Id::message_id().of_type(id_type), envelope);
        let id = id.map_err(|_| usage("the id is blank, too long or not of the --id-type"))?;
        Ok(Key::new(consumer, &self.namespace, &id))
    }
}

/// What every key of a consumer starts with.
pub(crate) fn prefix(consumer: &str) -> String {
    let key = Key::new(consumer, "", b"").to_string();
    key[..key.len() - 1].to_owned()
}

/// The id in a key, unless it was hashed or is no text.
pub(crate) fn id_in(key: &str) -> Option<String> {
    let id = key.rsplit(':').next().filter(|id| !id.starts_with('#'))?;
    percent_decode_str(id).decode_utf8().ok().map(Into::into)
}
