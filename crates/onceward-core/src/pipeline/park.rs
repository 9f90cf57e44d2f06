//! Parks messages: first the dead letter, then the store's record. The acknowledgement follows.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::consumer::Settings;
use crate::dead_letter::clean;
use crate::guarantee::Ledger;
use crate::scheduler::{Ticket, ToPark};
use crate::source::Subscription;
use crate::store::{Change, Claim, Owner};
use crate::{DeadLetter, Error, Reason};

const PARK_TIMEOUT: Duration = Duration::from_secs(60);

/// Says for each message whether it is now parked.
pub(super) async fn park(
    batch: Vec<ToPark>,
    subscription: Arc<dyn Subscription>,
    ledger: Option<Ledger>,
    settings: Arc<Settings>,
) -> Vec<(Ticket, bool)> {
    let letter = |item: &ToPark| {
        let (delivery, key) = (item.arrival.delivery.clone(), item.arrival.key().cloned());
        DeadLetter::of(&settings.name, delivery, key, item.parking.clone())
    };
    let letters: Vec<_> = batch.iter().map(letter).collect();
    let mut results =
        timeout(PARK_TIMEOUT, subscription.park(&letters)).await.unwrap_or_default().into_iter();
    let unanswered = || Err(Error::backend("storing a dead letter", "the broker did not answer"));
    let finish = |item| finish(item, results.next().unwrap_or_else(unanswered), ledger.as_ref());
    join_all(batch.into_iter().map(finish)).await
}

async fn finish(
    item: ToPark,
    letter: Result<(), Error>,
    ledger: Option<&Ledger>,
) -> (Ticket, bool) {
    let ToPark { ticket, arrival, parking, mark, .. } = item;
    let origin = &arrival.delivery.origin;
    if let Err(error) = letter {
        tracing::error!(%origin, error = clean(&error.to_string()), "a message cannot be parked, and is held");
        return (ticket, false);
    }
    if mark && let (Some(ledger), Ok(identity)) = (ledger, &arrival.identity) {
        let claim = Claim { round: parking.round, ..identity.claim(Owner(0), Duration::ZERO) };
        // A refusal means that a copy is running or done. The letter stands either way.
        ledger.update(claim.update(Change::Park)).await;
    }
    // A codec's error can quote the payload.
    let error = (parking.reason != Reason::Undecodable).then_some(parking.error.as_str());
    let key = arrival.key().map(tracing::field::display);
    tracing::warn!(key, %origin, reason = %parking.reason, error, "a message was parked");
    (ticket, true)
}
