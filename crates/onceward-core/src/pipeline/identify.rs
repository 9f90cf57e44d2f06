//! Reads a delivery's identity and lane, once, as it arrives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::consumer::Settings;
use crate::dead_letter::{Parking, Replay};
use crate::handler::panic_text;
use crate::identity::IdError;
use crate::message::{Arrival, Identity};
use crate::source::Delivery;
use crate::{Id, Reason};

pub(super) fn identify(delivery: Delivery, id: &Id, settings: &Settings) -> Arrival {
    let replay = Replay::read(&delivery.envelope, &settings.name);
    let round = replay.as_ref().map_or(0, |replay| replay.round);
    if let Some((reason, error)) = delivery.defect.as_deref() {
        let identity = Err(Parking::unrun(*reason, error, round));
        return Arrival { delivery, identity, lane: None };
    }
    let size = delivery.envelope.body.as_ref().map_or(0, |body| body.len());
    if size > settings.max_body_bytes {
        let error =
            format!("the body has {size} bytes, and the limit is {}", settings.max_body_bytes);
        return Arrival {
            delivery,
            identity: Err(Parking::unrun(Reason::TooLarge, error, round)),
            lane: None,
        };
    }
    // Both can call the user's functions.
    let read = AssertUnwindSafe(|| {
        // A stopped lane waits for its replay, which therefore cannot queue in it.
        let skips_lane = settings.stop_lane_after_park && replay.is_some();
        let lane = if skips_lane { None } else { settings.lanes.of(&delivery) };
        (identity(&delivery, id, replay, settings), lane)
    });
    let (identity, lane) = catch_unwind(read).unwrap_or_else(|panic| {
        let error = format!("reading the id, lane or retention panicked: {}", panic_text(&*panic));
        (Err(IdError::Unusable(error)), None)
    });
    let identity = identity.map(Arc::new).map_err(|error| match error {
        IdError::Body(_) | IdError::Content(_) => Parking::unrun(Reason::Undecodable, error, round),
        IdError::Unusable(_) => Parking::unrun(Reason::NoId, error, round),
    });
    Arrival { delivery, identity, lane }
}

fn identity(
    delivery: &Delivery,
    id: &Id,
    replay: Option<Replay>,
    settings: &Settings,
) -> Result<Identity, IdError> {
    let round = replay.as_ref().map_or(0, |replay| replay.round);
    let outcome_unknown = replay.as_ref().is_some_and(|replay| replay.outcome_unknown);
    // A replay keeps its key, though it may have moved to another position or source.
    let (id, key) = match replay.and_then(|replay| replay.key) {
        Some(key) => (key.id().map_or_else(|| id.read(delivery), |id| Ok(id.into()))?, key),
        None => {
            let found = id.read(delivery)?;
            let key = id.key(&settings.name, &found);
            (found, key)
        }
    };
    let envelope = &delivery.envelope;
    let fingerprint =
        settings.fingerprint.as_ref().map(|content| content.fingerprint(envelope)).transpose()?;
    let retention = settings.retention_of(delivery);
    let age = envelope.timestamp.and_then(|sent| sent.elapsed().ok());
    let is_old = settings.deduplicates && round == 0 && age.is_some_and(|age| age > retention);
    Ok(Identity { id, key, fingerprint, retention, round, outcome_unknown, is_old })
}
