use std::collections::BTreeSet;

/// Where a partition's next reader must resume: with 7 and 9 done and 8 running, at 8.
///
/// It holds only unfinished offsets that were really fetched, since logs have holes.
#[derive(Debug, Default)]
pub(crate) struct Offsets {
    unfinished: BTreeSet<i64>,
    first: Option<i64>,
    after_last: Option<i64>,
}

impl Offsets {
    /// Whether the log has moved back to or before an offset that was fetched already.
    pub(crate) fn is_rewind(&self, offset: i64) -> bool {
        self.after_last.is_some_and(|after_last| offset < after_last)
    }

    pub(crate) fn fetched(&mut self, offset: i64) {
        self.first.get_or_insert(offset);
        self.unfinished.insert(offset);
        self.after_last = Some(offset + 1);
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
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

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
    }
}
