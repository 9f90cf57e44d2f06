//! The script's requests and answers. `records.lua` describes both.

use onceward_core::Key;
use onceward_core::store::{Change, Claim, Claimed, Tally, Update};

/// The 1 is the version of the stored format.
const PREFIX: &str = "ow1:";

pub(crate) fn redis_key(key: &Key) -> String {
    [PREFIX, key.as_str()].concat()
}

pub(crate) fn claim_request(claim: &Claim) -> String {
    request("claim", claim, claim.alone, None)
}

pub(crate) fn update_request(Update { claim, change, .. }: &Update) -> String {
    match change {
        Change::Renew => request("renew", claim, claim.alone, None),
        Change::Release { failure, outcome_unknown } => {
            request("release", claim, *outcome_unknown, failure.as_deref())
        }
        Change::Complete => request("complete", claim, false, None),
        Change::Park => request("park", claim, false, None),
    }
}

fn request(verb: &str, claim: &Claim, flag: bool, failure: Option<&str>) -> String {
    format!(
        "{verb} {} {} {} {} {} {} {}{}",
        claim.owner,
        claim.fingerprint.as_deref().unwrap_or("-"),
        claim.lease.as_millis(),
        claim.retention.as_millis(),
        claim.round,
        u8::from(flag),
        if failure.is_some() { "!" } else { "" },
        failure.unwrap_or_default(),
    )
}

pub(crate) fn claimed(answer: &str) -> Option<Claimed> {
    let fields: Vec<_> = answer.splitn(12, ' ').collect();
    let (state, token, counts, last_error) = match fields[..] {
        ["busy"] => return Some(Claimed::Busy),
        ["conflict"] => return Some(Claimed::Conflict),
        ["done", ..] => return Some(Claimed::Done),
        [
            state,
            _,
            _,
            _,
            token,
            _,
            round,
            failures,
            interruptions,
            crashes,
            unknown,
            last_error,
        ] => (state, token, [round, failures, interruptions, crashes, unknown], last_error),
        _ => return None,
    };
    let [round, failures, interruptions, crashes, unknown] = counts.map(|count| count.parse().ok());
    let mut tally = Tally::default();
    (tally.round, tally.failures) = (round?, failures?);
    (tally.interruptions, tally.crashes) = (interruptions?, crashes?);
    tally.outcome_unknown = unknown? == 1;
    tally.last_error = last_error.strip_prefix('!').map(str::to_owned);
    match state {
        "held" => Some(Claimed::Acquired { tally, fencing_token: Some(token.parse().ok()?) }),
        "parked" => Some(Claimed::Parked(tally)),
        _ => None,
    }
}
