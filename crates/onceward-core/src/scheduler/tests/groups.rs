//! Who runs with whom, and what each job is told.

use std::time::Duration;

use super::{DOWN, NOTHING, Rig, capacity, failed, failure, holding};
use crate::base::Outcome::*;
use crate::base::{Abilities, Capacity, Failure, Grouping, Isolation, Receipt, Redelivery, Report};
use crate::scheduler::Scheduler;

/// It has seen one quick group, so that time does not limit the next.
fn warmed_up(grouping: Grouping, places: usize) -> Rig {
    let follows_lanes = grouping != Grouping::Task;
    let mut rig =
        Rig::new(Capacity { grouping, follows_lanes, ..capacity(places, 8) }, |_| {}).with("z");
    let outcomes = vec![(rig.groups.remove(0)[0].ticket, Applied)];
    let report =
        Report { outcomes, time_each: Some(Duration::from_micros(1)), took: Duration::ZERO };
    rig.scheduler.ran(report, rig.now);
    rig
}

#[test]
fn tasks_fill_the_places_transactions_spread_over_them_and_a_batch_takes_all() {
    let groups = |grouping| warmed_up(grouping, 3).with("abcdea").after(0);
    assert_eq!(groups(Grouping::Task), [[1, 2, 3]]);
    assert_eq!(groups(Grouping::Transaction), [vec![1, 2, 6], vec![3, 4], vec![5]]);
    assert_eq!(groups(Grouping::Batch), [[1, 2, 3, 4, 5, 6]]);
}

#[test]
fn a_group_that_meets_locks_keeps_its_members_twice_and_is_then_halved() {
    let mut rig = holding("abcdefghijklmnop", 1, 16);
    for _ in 0..2 {
        rig.end(Contended);
        let slots = rig.scheduler.queue.slots();
        assert_eq!(slots.filter_map(|slot| slot.history.max_group_size).count(), 0);
    }
    assert_eq!(rig.after(0), [[0, 1, 2, 3]], "all groups get smaller");
    rig.end(Contended);
    let slots = rig.scheduler.queue.slots();
    assert!(slots.filter_map(|slot| slot.history.max_group_size).eq([2; 4]));
}

#[test]
fn a_group_is_no_larger_than_its_most_wary_member_allows() {
    let mut rig = holding("abcd", 1, 4);
    rig.end_group(0, [NotRun, NotRun, FailedInGroup, NotRun]);
    assert_eq!(rig.after(0), [[0, 1]]);
    assert_eq!(rig.end(Applied), [[2]]);
}

#[test]
fn groups_take_savepoints_once_their_messages_fail_where_the_database_has_them() {
    let abilities = Abilities { has_savepoints: true, ..Abilities::default() };
    let mut rig =
        Rig::new(Capacity { abilities, ..capacity(1, 200) }, |_| {}).with(&"a".repeat(300));
    assert_eq!(rig.groups[0][0].saves_every, None);
    rig.end_group(0, [FailedInGroup].into_iter().chain(vec![NotRun; 199]));
    rig.after(0);
    rig.end(Applied);
    assert_eq!(rig.groups[0][0].saves_every, Some(44));
}

#[test]
fn a_failure_in_a_group_makes_groups_smaller_where_there_are_no_savepoints() {
    let mut rig = holding(&"a".repeat(300), 1, 200);
    rig.end_group(0, [FailedInGroup].into_iter().chain(vec![NotRun; 199]));
    rig.after(0);
    assert_eq!(rig.end(Applied)[0].len(), 154);
}

#[test]
fn a_follower_is_not_blamed_for_what_happened_while_its_head_is_unfinished() {
    for outcome in [failed(1), failed(5), Busy, LeaseLost, LaneWaits, Suspected(Isolation::Process)]
    {
        let mut rig = holding("aa", 1, 2);
        rig.end_group(0, [NotRun, outcome.clone()]);
        assert_eq!((rig.after(0), rig.groups[0][1].attempts), (vec![vec![0, 1]], 0), "{outcome:?}");
    }
}

#[test]
fn a_follower_that_is_a_duplicate_is_settled_although_its_head_is_unfinished() {
    let mut rig = holding("aa", 1, 2);
    rig.end_group(0, [NotRun, Duplicate]);
    assert_eq!((rig.after(0), rig.settled), (vec![vec![0]], vec![1]));
}

#[test]
fn affinity_keys_that_hang_together_all_let_their_messages_go_and_then_hold_again() {
    let mut rig = Rig::new(capacity(9, 1), |_| {});
    for (affinity, lanes) in [(1, "ab"), (2, "cd")] {
        rig.next.affinity = Some(affinity);
        rig = rig.with(lanes);
    }
    rig.until(|rig| rig.groups.len() == 4);
    (0..4).for_each(|_| drop(rig.end(Applied)));
    for (affinity, lanes) in [(1, "ab"), (2, "cd")] {
        rig.next.affinity = Some(affinity);
        rig = rig.with(lanes);
    }
    assert_eq!(rig.after(0), [[4], [6]]);
}

#[test]
fn a_follower_stays_out_of_a_group_while_another_has_its_affinity_key() {
    let mut rig = Rig::new(capacity(9, 9), |_| {});
    rig.next.affinity = Some(1);
    rig = rig.with("a");
    for affinity in [2, 2, 3, 1] {
        rig.next.affinity = Some(affinity);
        rig.fill(0, "b");
    }
    assert_eq!(rig.after(0), [vec![0], vec![1, 2, 3]]);
}

#[test]
fn what_stands_aside_for_an_affinity_key_is_a_backlog_until_it_is_revoked() {
    let mut rig = Rig::new(capacity(9, 2), |_| {});
    rig.next.affinity = Some(1);
    rig.fill(0, "a");
    assert!(rig.scheduler.queue.has_backlog());
    rig.after(0);
    assert!(!rig.scheduler.queue.has_backlog());
    rig.fill(0, "b");
    rig.fill(1, "c");
    rig.fill(0, "d");
    assert!(rig.scheduler.queue.has_backlog());
    rig.revoke(1);
    assert_eq!(rig.end(Applied), [[1, 3]]);
}

#[test]
fn each_run_has_a_new_owner_unless_its_last_claim_may_have_gone_through() {
    let lost = TransactionLost { is_shared: false };
    for (outcome, is_kept) in
        [(StoreDown, true), (lost, true), (DOWN, false), (Busy, false), (NotRun, false)]
    {
        let mut rig = holding("a", 1, 1);
        let first = rig.groups[0][0].owner;
        rig.end(outcome.clone());
        rig.until_it_runs();
        assert_eq!(rig.groups[0][0].owner == first, is_kept, "{outcome:?}");
    }
}

#[test]
fn another_owner_is_waited_for_ever_longer_and_a_lost_lease_only_briefly() {
    for (outcome, waits) in [(Busy, [50, 100, 200, 400]), (LeaseLost, [50; 4])] {
        let mut rig = holding("a", 1, 1);
        for longest in waits {
            rig.end(outcome.clone());
            let wait = rig.until_it_runs();
            assert!((longest / 2..=longest).contains(&wait), "{outcome:?} waits {wait} ms");
        }
    }
}

#[test]
fn a_handler_gets_the_wait_that_it_asks_for_as_far_as_the_broker_holds_a_delivery() {
    for (max_hold, expected) in [(None, 20_000), (Some(Duration::from_secs(50)), 10_000)] {
        let mut rig = Rig::new(capacity(1, 1), |_| {});
        rig.scheduler =
            Scheduler::new(rig.scheduler.settings, capacity(1, 1), max_hold, 0, rig.now);
        rig = rig.with("a");
        rig.end(Failed(Failure { retry_after: Some(Duration::from_secs(20)), ..failure(1) }));
        assert_eq!(rig.until_it_runs(), expected);
    }
}

#[test]
fn a_last_attempt_after_crashes_waits_until_the_process_has_outlived_a_handler() {
    let waits = [(); 20].map(|()| {
        let mut rig = holding("a", 1, 1);
        rig.end(Suspected(Isolation::Process));
        rig.until_it_runs()
    });
    assert!(waits.iter().all(|wait| (30_000..=45_000).contains(wait)), "{waits:?}");
    assert!(
        waits.iter().any(|wait| *wait != waits[0]),
        "so a kill at one age does not always meet it"
    );
}

#[test]
fn crashes_are_counted_for_redeliveries_and_for_the_first_of_a_process_or_a_stream() {
    let watched = |redelivery, applied_before| {
        let mut rig = Rig::new(capacity(1, 1), |_| {});
        (rig.next.redelivery, rig.scheduler.counts.applied) = (redelivery, applied_before);
        let is_watched = |_: &u32| {
            rig.fill(0, "a");
            rig.after(0);
            let counts_crashes = rig.groups[0][0].counts_crashes;
            rig.end(Applied);
            counts_crashes
        };
        (0..300).filter(is_watched).count()
    };
    assert_eq!([watched(Redelivery::No, 0), watched(Redelivery::Yes, 1_000)], [0, 300]);
    assert_eq!([watched(Redelivery::Possibly, 0), watched(Redelivery::Possibly, 1_000)], [256, 16]);
}

#[test]
fn a_delivery_that_one_source_has_lost_is_not_that_of_another() {
    let mut rig = holding("ab", 1, 1);
    rig.scheduler.lose(1, &[Receipt { stream: 0, position: 1 }]);
    assert_eq!(rig.end(Applied), [[1]]);
}

#[test]
fn a_lost_delivery_that_had_reported_an_outage_is_no_probe() {
    let mut rig = holding("a", 1, 1);
    rig.end(DOWN);
    rig.scheduler.lose(0, &[Receipt { stream: 0, position: 0 }]);
    assert_eq!(rig.after(1_000), NOTHING);
}

#[test]
fn an_affinity_key_is_suggested_once_when_groups_keep_colliding() {
    for (collides, suggestions) in [(false, 0), (true, 1)] {
        let mut rig = warmed_up(Grouping::Transaction, 2);
        let took = Duration::from_millis(50);
        for turn in 0..40 {
            (0..20).for_each(|_| rig.admit(0, None, Some(rig.sent)));
            rig.after(0);
            rig.now += took;
            for jobs in std::mem::take(&mut rig.groups) {
                let outcome = if collides && turn == 0 { Contended } else { Applied };
                let outcomes = jobs.iter().map(|job| (job.ticket, outcome.clone())).collect();
                rig.scheduler.ran(
                    Report { outcomes, time_each: Some(Duration::from_micros(100)), took },
                    rig.now,
                );
            }
        }
        assert_eq!(rig.suggestions, suggestions);
    }
}

#[test]
fn one_group_at_a_time_takes_over_when_groups_side_by_side_collide() {
    let (mut rig, took) = (warmed_up(Grouping::Transaction, 2), Duration::from_millis(10));
    let mut sizes_in_each_round = Vec::new();
    for _ in 0..100 {
        (0..20).for_each(|_| rig.admit(0, None, Some(rig.sent)));
        let sizes = Vec::from_iter(rig.after(0).iter().map(Vec::len));
        let collides = sizes.len() > 1 && sizes.iter().any(|size| *size > 1);
        let (outcome, time_each) =
            if collides { (Contended, None) } else { (Applied, Some(Duration::from_micros(100))) };
        rig.now += took;
        for jobs in std::mem::take(&mut rig.groups) {
            let outcomes = jobs.iter().map(|job| (job.ticket, outcome.clone())).collect();
            rig.scheduler.ran(Report { outcomes, time_each, took }, rig.now);
        }
        sizes_in_each_round.push(sizes);
    }
    assert_eq!(sizes_in_each_round[80..], [[8]; 20]);
}
