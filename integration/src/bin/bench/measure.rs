//! Interleaves the sides of a comparison, and prints its row.

use std::fmt;

/// One figure from each run.
#[derive(Clone, Default)]
pub(crate) struct Series(Vec<f64>);

impl Series {
    pub(crate) fn constant(value: f64) -> Self {
        Self(vec![value])
    }

    pub(crate) fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub(crate) fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    /// Pairs each run with the other side's run of the same round.
    pub(crate) fn combine(&self, other: &Self, how: fn(f64, f64) -> f64) -> Self {
        self.0.iter().zip(other.0.iter().cycle()).map(|(own, other)| how(*own, *other)).collect()
    }
}

impl FromIterator<f64> for Series {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [low, median, high] = [0.0, 0.5, 1.0].map(|share| match self.quantile(share) {
            value if value >= 1_000.0 => format!("{:.1}k", value / 1_000.0),
            value if value >= 100.0 => format!("{value:.0}"),
            value => format!("{value:.2}"),
        });
        if low == high { f.write_str(&median) } else { write!(f, "{median} ({low} to {high})") }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Goal {
    TimesAtLeast(f64),
    TimesAtMost(f64),
    MoreAtMost(f64),
    None,
}

pub(crate) struct Bench {
    runs: usize,
    ticks_at_start: Option<(f64, f64)>,
}

impl Bench {
    pub(crate) fn start(runs: usize) -> Self {
        println!("| Work | Onceward | Beside | Its figure | Result | Goal |");
        println!("| --- | ---: | --- | ---: | ---: | --- |");
        Self { runs, ticks_at_start: stolen_and_all_ticks() }
    }

    /// Runs each side once a round. Each round starts with the next side, so that none always comes first.
    pub(crate) async fn interleave<S: Copy, const N: usize>(
        &self,
        sides: [S; N],
        run: impl AsyncFn(S) -> f64,
    ) -> [Series; N] {
        let mut results = sides.map(|_| Series::default());
        for round in 0..self.runs {
            for place in (0..N).map(|step| (round + step) % N) {
                results[place].0.push(run(sides[place]).await);
            }
        }
        results
    }

    pub(crate) fn row(
        &self,
        work: &str,
        ours: &Series,
        (beside, theirs): (&str, &Series),
        goal: Goal,
    ) {
        let ratio = ours.combine(theirs, |ours, theirs| ours / theirs);
        let (is_met, result, goal) = match goal {
            Goal::TimesAtLeast(times) => (ratio.median() >= times, ratio, format!("≥ {times}×")),
            Goal::TimesAtMost(times) => (ratio.median() <= times, ratio, format!("≤ {times}×")),
            Goal::None => (true, ratio, String::new()),
            Goal::MoreAtMost(more) => {
                let difference = ours.combine(theirs, |ours, theirs| ours - theirs);
                (difference.median() <= more, difference, format!("≤ +{more}"))
            }
        };
        let verdict = if is_met { "" } else { ", **missed**" };
        println!("| {work} | {ours} | {beside} | {theirs} | {result} | {goal}{verdict} |");
    }

    pub(crate) fn finish(&self) {
        if let Some((start, end)) = self.ticks_at_start.zip(stolen_and_all_ticks()) {
            println!("\nSteal time: {:.1}%", 100.0 * (end.0 - start.0) / (end.1 - start.1));
        }
    }
}

/// Time that the host gave to other machines skews a comparison.
fn stolen_and_all_ticks() -> Option<(f64, f64)> {
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let ticks: Vec<f64> =
        stat.split_whitespace().skip(1).take(8).map(str::parse).collect::<Result<_, _>>().ok()?;
    Some((*ticks.last()?, ticks.iter().sum()))
}
