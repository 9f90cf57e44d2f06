//! What a commit's metadata holds. It is stored data, and `docs/kafka.md` gives its format.

use std::ops::Range;

const VERSION: &str = "onceward/1";
const UNKNOWN: &str = "- -";
/// In base 32. The second half is for a digit that another follows.
const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

/// No text is longer than this without its runs.
pub(crate) const HEAD_BYTES: usize = 96;

/// Tells a topic from an earlier one of its name, and from its copy in another cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TopicId {
    cluster: String,
    topic: u128,
}

impl TopicId {
    pub(crate) fn new(cluster: &str, topic: u128) -> Self {
        Self { cluster: cluster.chars().filter(char::is_ascii_graphic).take(22).collect(), topic }
    }

    pub(crate) fn is_of(&self, topic: u128) -> bool {
        self.topic == topic
    }
}

/// Where a committed offset says to go on.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Resume {
    /// At the offset, and past these, which are finished.
    Skipping(Vec<Range<i64>>),
    /// At the offset, of which nothing more is known: another program wrote, moved or copied it.
    AtTheOffset,
    /// It counts in a topic that was deleted since.
    FromTheStart,
}

/// The metadata for a commit of `offset`. What does not fit in `cap` bytes is left out, and comes again.
pub(crate) fn write(
    offset: i64,
    id: Option<&TopicId>,
    finished: impl IntoIterator<Item = Range<i64>>,
    cap: usize,
) -> String {
    let mut text = match id {
        Some(TopicId { cluster, topic }) => format!("{VERSION} {offset} {cluster} {topic:032x} "),
        None => format!("{VERSION} {offset} {UNKNOWN} "),
    };
    if text.len() > cap {
        return String::new();
    }
    let mut at = offset;
    for run in finished {
        let fitted = text.len();
        push_number(&mut text, run.start - at);
        push_number(&mut text, run.end - run.start);
        if text.len() > cap {
            text.truncate(fitted);
            break;
        }
        at = run.end;
    }
    text
}

/// Metadata that is not ours, or was written for another offset or cluster, skips nothing.
pub(crate) fn read(offset: i64, id: Option<&TopicId>, metadata: &[u8]) -> Resume {
    parse(offset, id, metadata).unwrap_or(Resume::AtTheOffset)
}

fn parse(offset: i64, id: Option<&TopicId>, metadata: &[u8]) -> Option<Resume> {
    let fields: Vec<_> = str::from_utf8(metadata).ok()?.split(' ').collect();
    let [VERSION, written_for, cluster, topic, runs] = fields[..] else { return None };
    // A tool that moves an offset may carry its metadata along.
    if written_for.parse() != Ok(offset) {
        return None;
    }
    match id {
        Some(id) if id.cluster != cluster => return None,
        Some(id) if !id.is_of(u128::from_str_radix(topic, 16).ok()?) => {
            return Some(Resume::FromTheStart);
        }
        None if topic != "-" => return None,
        _ => {}
    }
    let (mut digits, mut at, mut finished) = (runs.bytes(), offset, Vec::new());
    while digits.len() > 0 {
        let start = at.checked_add(take_number(&mut digits)?)?;
        at = start.checked_add(take_number(&mut digits)?)?;
        finished.push(start..at);
    }
    Some(Resume::Skipping(finished))
}

fn push_number(text: &mut String, number: i64) {
    for place in (0..=number.max(1).ilog(32)).rev() {
        let digit = ((number >> (5 * place)) & 31) + if place > 0 { 32 } else { 0 };
        text.push(DIGITS[digit as usize].into());
    }
}

fn take_number(digits: &mut impl Iterator<Item = u8>) -> Option<i64> {
    let mut number = 0_i64;
    loop {
        let next = digits.next()?;
        let digit = DIGITS.iter().position(|digit| *digit == next)? as i64;
        number = number.checked_mul(32)? + digit % 32;
        if digit < 32 {
            return Some(number);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const STORED: &str =
        "onceward/1 700 b25jZXdhcmQtdGVzdC1pZA 0123456789abcdef0123456789abcdef BvTCD";

    fn id() -> TopicId {
        TopicId::new("b25jZXdhcmQtdGVzdC1pZA", 0x0123_4567_89ab_cdef_0123_4567_89ab_cdef)
    }

    #[test]
    fn the_stored_form_stays_as_the_manual_gives_it() {
        let finished = vec![701..1_200, 1_202..1_205];
        assert_eq!(write(700, Some(&id()), finished.clone(), 4_096), STORED);
        assert_eq!(read(700, Some(&id()), STORED.as_bytes()), Resume::Skipping(finished));
        assert_eq!(write(7, None, [], 4_096), "onceward/1 7 - - ");
        let longest = write(i64::MAX, Some(&TopicId::new(&"c ".repeat(99), 1)), [], HEAD_BYTES);
        assert_eq!(longest.split(' ').count(), 5);
    }

    #[test]
    fn the_cap_is_filled_to_its_last_byte_with_whole_runs() {
        for (cap, text) in [
            (16, ""),
            (17, "onceward/1 7 - - "),
            (18, "onceward/1 7 - - "),
            (19, "onceward/1 7 - - BB"),
            (21, "onceward/1 7 - - BBBC"),
        ] {
            assert_eq!(write(7, None, [8..9, 10..12], cap), text);
        }
    }

    #[test]
    fn another_topic_starts_over_but_a_copy_in_another_cluster_keeps_its_offset() {
        let read_as = |id: Option<TopicId>| read(700, id.as_ref(), STORED.as_bytes());
        assert_eq!(read_as(Some(TopicId { topic: 1, ..id() })), Resume::FromTheStart);
        assert_eq!(read_as(Some(TopicId::new("standby", 1))), Resume::AtTheOffset);
        assert_eq!(read_as(None), Resume::AtTheOffset);
    }

    #[test]
    fn what_was_finished_is_skipped_on_a_broker_that_tells_no_topic_ids() {
        let finished = vec![8..9, 10..12];
        let text = write(7, None, finished.clone(), 4_096);
        assert_eq!(read(7, None, text.as_bytes()), Resume::Skipping(finished));
    }

    #[test]
    fn foreign_damaged_or_moved_metadata_skips_nothing() {
        assert_eq!(read(699, Some(&id()), STORED.as_bytes()), Resume::AtTheOffset);
        let texts = ["B", "Bv", "B!", " more", "______________AB", "Bn___________f"]
            .map(|tail| format!("{STORED}{tail}"));
        let newer = STORED.replace("/1", "/2");
        let others = [&b""[..], b"\xff\xfe", b"{}", newer.as_bytes()];
        for metadata in texts.iter().map(String::as_bytes).chain(others) {
            assert_eq!(read(700, Some(&id()), metadata), Resume::AtTheOffset, "{metadata:?}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn what_is_read_is_the_start_of_what_was_finished(runs: Vec<(u8, u32)>, cap in 0..2_000_usize) {
            let finished: Vec<_> = runs.iter().scan(5, |at, (gap, length)| {
                let start = *at + i64::from(*gap);
                *at = start + i64::from(*length);
                Some(start..*at)
            }).collect();
            let text = write(5, Some(&id()), finished.clone(), cap);
            let kept = match read(5, Some(&id()), text.as_bytes()) {
                Resume::Skipping(kept) => kept,
                Resume::AtTheOffset if text.is_empty() => Vec::new(),
                _ => panic!("{text}"),
            };
            prop_assert!(text.len() <= cap && finished.starts_with(&kept));
            prop_assert!(kept == finished || text.len() + HEAD_BYTES > cap);
        }
    }
}
