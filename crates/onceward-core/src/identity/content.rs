use sha2::{Digest, Sha256};

use super::json_scalar;
use crate::Envelope;
use crate::json::{self, JsonError, Pointer};
use crate::store::Fingerprint;

/// What must be the same in two messages with one id. If it differs, the later one is parked as a
/// conflict instead of being skipped as a duplicate.
///
/// Its digest is stored with each key, so changing it makes copies of old messages conflict.
#[derive(Clone, Debug)]
pub struct Content(Option<Vec<Pointer>>);

impl Content {
    /// The body, byte for byte. Only for producers that resend the very same bytes.
    pub fn body() -> Self {
        Self(None)
    }

    /// The values at these JSON Pointers, however the body is spaced or ordered. A string or number
    /// compares as an id does, and a missing field as null.
    pub fn json_fields<'a>(pointers: impl IntoIterator<Item = &'a str>) -> Self {
        Self(Some(pointers.into_iter().map(Pointer::new).collect()))
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match self.0.as_deref() {
            Some([]) => {
                Err("a fingerprint has no fields; name one, or use `Content::body()`".to_owned())
            }
            pointers => pointers.into_iter().flatten().try_for_each(Pointer::check),
        }
    }

    pub(crate) fn fingerprint(&self, envelope: &Envelope) -> Result<Fingerprint, JsonError> {
        let mut digest = Sha256::new();
        match &self.0 {
            None => digest.update(envelope.body.as_deref().unwrap_or_default()),
            Some(pointers) => {
                let text = json::text(envelope)?;
                for pointer in pointers {
                    let written = pointer.find(text)?.pop().unwrap_or("null");
                    let (kind, value) = match json_scalar(written) {
                        Ok(scalar) => ('s', scalar),
                        Err(_) => ('j', canonical(written)?.into()),
                    };
                    digest.update(format!("{kind}{}:", value.len()));
                    digest.update(value);
                }
            }
        }
        Ok(hex::encode(&digest.finalize()[..16]).into())
    }
}

fn canonical(written: &str) -> Result<String, JsonError> {
    let mut value: serde_json::Value = serde_json::from_str(written)?;
    value.sort_all_objects();
    Ok(value.to_string())
}
