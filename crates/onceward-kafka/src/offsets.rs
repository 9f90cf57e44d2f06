use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ops::Range;

/// Where a partition's next reader must resume: with 7 and 9 done and 8 running, at 8.
///
/// It holds only unfinished offsets that were really fetched, since logs have holes.
#[derive(Debug, Default)]
pub(crate) struct Offsets {
    unfinished: BTreeSet<i64>,
    first: Option<i64>,
    after_last: Option<i64>,
    /// What an earlier owner finished, and is still to be fetched.
    inherited: VecDeque<Range<i64>>,
    /// Of the newest record that this owner or an earlier one fetched. A log is cut only as its leader changes.
    leader_epoch: Option<i32>,
    is_validated: bool,
}

impl Offsets {
    /// Goes on from a commit, above which these were finished.
    pub(crate) fn resuming(offset: i64, finished: Vec<Range<i64>>) -> Self {
        Self { after_last: Some(offset), inherited: finished.into(), ..Self::default() }
    }

    pub(crate) fn with_leader_epoch(self, leader_epoch: Option<i32>) -> Self {
        Self { leader_epoch, ..self }
    }

    pub(crate) fn leader_epoch(&self) -> Option<i32> {
        self.leader_epoch
    }

    /// The offset and epoch that reading has reached, if this record leaves open whether the log has been
    /// cut since. Only the broker can tell, and it is asked once for each position.
    pub(crate) fn position_to_validate(
        &mut self,
        offset: i64,
        epoch: Option<i32>,
    ) -> Option<(i64, i32)> {
        let position = (self.after_last?, self.leader_epoch?);
        // A client that starts past the end of the log goes back to its beginning, and not to the cut.
        let was_reset = self.first.is_none() && self.is_rewind(offset);
        let may_be_cut = was_reset || self.is_newer(epoch);
        (may_be_cut && !mem::replace(&mut self.is_validated, true)).then_some(position)
    }

    /// Takes the epoch of the record that is fetched next.
    pub(crate) fn enter_epoch(&mut self, epoch: Option<i32>) {
        // No earlier owner saw a newer record, so the rest of what it finished was cut off.
        if self.is_newer(epoch) {
            self.inherited.clear();
        }
        if self.inherited.is_empty() {
            self.leader_epoch = epoch;
        }
    }

    fn is_newer(&self, epoch: Option<i32>) -> bool {
        self.leader_epoch.is_some() && epoch > self.leader_epoch
    }

    /// Whether the log has moved back to or before an offset that was fetched already.
    pub(crate) fn is_rewind(&self, offset: i64) -> bool {
        self.after_last.is_some_and(|after_last| offset < after_last)
    }

    /// Whether the record is still to be handled.
    pub(crate) fn fetched(&mut self, offset: i64) -> bool {
        self.first.get_or_insert(offset);
        self.is_validated = false;
        self.after_last = Some(offset + 1);
        while self.inherited.pop_front_if(|run| run.end <= offset).is_some() {}
        self.inherited.front().is_none_or(|run| offset < run.start)
            && self.unfinished.insert(offset)
    }

    pub(crate) fn finished(&mut self, offset: i64) {
        self.unfinished.remove(&offset);
    }

    pub(crate) fn first(&self) -> Option<i64> {
        self.first
    }

    /// The offset to commit, which in Kafka is the next one to read.
    pub(crate) fn resume_at(&self) -> Option<i64> {
        self.unfinished.first().copied().or(self.after_last)
    }

    /// The runs from [`Self::resume_at`] on that need no handling, in order.
    pub(crate) fn finished_ahead(&self) -> impl Iterator<Item = Range<i64>> {
        let after_last = self.after_last.unwrap_or_default();
        let ends = self.unfinished.iter().skip(1).copied().chain([after_last]);
        let between = self.unfinished.iter().zip(ends).map(|(unfinished, end)| unfinished + 1..end);
        let inherited = self.inherited.iter().map(move |run| run.start.max(after_last)..run.end);
        between.chain(inherited).filter(|run| !run.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn an_offset_that_was_fetched_or_lies_before_the_commit_is_a_rewind() {
        let mut offsets = Offsets::resuming(5, Vec::new());
        assert_eq!(
            (offsets.first(), [4, 5].map(|at| offsets.is_rewind(at))),
            (None, [true, false])
        );
        offsets.fetched(7);
        offsets.fetched(8);
        assert_eq!(
            (offsets.first(), [8, 9].map(|at| offsets.is_rewind(at))),
            (Some(7), [true, false])
        );
    }

    fn resumed_in(epoch: Option<i32>) -> Offsets {
        Offsets::resuming(5, vec![6..7, 8..10]).with_leader_epoch(epoch)
    }

    #[test]
    fn a_position_is_validated_once_for_a_record_of_a_newer_epoch_or_a_first_one_below_it() {
        let twice = |offsets: &mut Offsets, offset, epoch| {
            [(); 2].map(|()| offsets.position_to_validate(offset, Some(epoch)))
        };
        for (offset, epoch, position) in
            [(5, 2, None), (5, 3, None), (5, 4, Some((5, 3))), (0, 1, Some((5, 3)))]
        {
            let mut offsets = resumed_in(Some(3));
            assert_eq!(twice(&mut offsets, offset, epoch), [position, None]);
            offsets.fetched(5);
            assert_eq!(twice(&mut offsets, 0, 1), [None, None]);
            assert_eq!(twice(&mut offsets, 9, 4), [Some((6, 3)), None]);
        }
        assert_eq!(twice(&mut resumed_in(None), 0, 4), [None, None]);
    }

    #[test]
    fn a_record_of_a_newer_epoch_is_handled_even_at_an_offset_that_was_finished() {
        let read = |committed, epochs: [i32; 3]| {
            let mut offsets = resumed_in(committed);
            let handled = (6..).zip(epochs).filter(|(offset, epoch)| {
                offsets.enter_epoch(Some(*epoch));
                offsets.fetched(*offset)
            });
            (Vec::from_iter(handled.map(|(offset, _)| offset)), offsets.leader_epoch())
        };
        assert_eq!(read(Some(3), [2, 2, 2]), (vec![7], Some(3)));
        assert_eq!(read(Some(3), [3, 3, 4]), (vec![7, 8], Some(4)));
        assert_eq!(read(None, [3, 3, 4]), (vec![7], None));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_commit_passes_every_hole_and_no_unfinished_offset(steps: Vec<(bool, u8, Index)>) {
            let (mut offsets, mut log, mut committed) = (Offsets::default(), Vec::new(), None);
            for (is_fetch, hole, pick) in steps {
                if is_fetch || log.is_empty() {
                    let offset = log.last().map_or(0, |(last, _)| last + 1) + i64::from(hole % 3);
                    prop_assert!(!offsets.is_rewind(offset));
                    offsets.fetched(offset);
                    log.push((offset, false));
                } else {
                    let (offset, is_finished) = pick.get_mut(&mut log);
                    offsets.finished(*offset);
                    *is_finished = true;
                }
                let first_unfinished = log.iter().find(|(_, is_finished)| !is_finished).map(|(offset, _)| *offset);
                prop_assert_eq!(offsets.resume_at(), first_unfinished.or(log.last().map(|(last, _)| last + 1)));
                prop_assert!(offsets.resume_at() >= committed);
                committed = offsets.resume_at();
            }
        }

        #[test]
        fn each_owner_is_given_exactly_what_none_has_finished(owners: Vec<(Index, Vec<Index>)>) {
            let log: Vec<i64> = (0..90).filter(|offset| offset % 7 != 3).collect();
            let (mut offsets, mut done) = (Offsets::resuming(0, Vec::new()), BTreeSet::new());
            for (reach, picks) in owners {
                let start = offsets.resume_at().unwrap();
                offsets = Offsets::resuming(start, offsets.finished_ahead().collect());
                let fetched: Vec<_> = log.iter().filter(|offset| **offset >= start).take(reach.index(90)).collect();
                for offset in &fetched {
                    prop_assert_eq!(offsets.fetched(**offset), !done.contains(*offset));
                }
                for pick in picks.iter().take(fetched.len().min(5)) {
                    offsets.finished(**pick.get(&fetched));
                    done.insert(**pick.get(&fetched));
                }
                prop_assert!(log.iter().all(|offset| Some(*offset) >= offsets.resume_at() || done.contains(offset)));
            }
        }
    }
}
