//! Two pinwise ends that were given different work. As in perftest, it is the end that leads that
//! decides how many messages there are, and how large. Here the other end takes that over, so that its
//! figures are right too.
//!
//! It does no I/O. What the peer has stated is not trusted, and passes the checks of a command line.

use pinwise::{Error, Result};

use crate::{Length, Options, Settings, settings::Sizing, wire::PeerSettings};

/// The name under which an end states its work.
pub(crate) const NAME: &str = "work";

/// What the end that leads decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Work {
    length: Length,
    pub largest: u32,
    all_sizes: bool,
    compare_swap: bool,
    latency_gap_us: u32,
    /// The depth of the receive queue where credits count on it, and else 0.
    credited_receives: u32,
}

impl Work {
    pub(crate) fn of(settings: &Settings, has_credits: bool) -> Self {
        Self {
            length: settings.length,
            largest: settings.largest(),
            all_sizes: settings.sizing == Sizing::All,
            compare_swap: settings.compare_swap,
            latency_gap_us: settings.latency_gap_us,
            credited_receives: if has_credits { settings.rx_depth } else { 0 },
        }
    }

    /// Eight numbers between spaces, of which the first is the kind of length.
    pub(crate) fn emit(&self) -> String {
        let (mode, amount, margin) = match self.length {
            Length::Count { iterations } => (0, iterations, 0),
            Length::Timed { seconds, margin_seconds } => (1, seconds.into(), margin_seconds),
            Length::Endless { period_seconds } => (2, period_seconds.into(), 0),
        };
        let Self { largest, latency_gap_us: gap, credited_receives: receives, .. } = self;
        let all = u8::from(self.all_sizes);
        let swap = u8::from(self.compare_swap);
        format!("{mode} {amount} {margin} {largest} {all} {swap} {gap} {receives}")
    }

    pub(crate) fn parse(stated: &PeerSettings) -> Result<Self> {
        let parse = || {
            let numbers = stated.get(NAME)?.split(' ').map(|number| number.parse().ok());
            let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
            let [mode, amount, margin, largest, all, swap, gap, receives, ..] = numbers[..] else {
                return None;
            };
            let length = match mode {
                0 => Length::Count { iterations: amount },
                1 => Length::Timed {
                    seconds: amount.try_into().ok()?,
                    margin_seconds: margin.try_into().ok()?,
                },
                2 => Length::Endless { period_seconds: amount.try_into().ok()? },
                _ => return None,
            };
            Some(Self {
                length,
                largest: largest.try_into().ok()?,
                all_sizes: all != 0,
                compare_swap: swap != 0,
                latency_gap_us: gap.try_into().ok()?,
                credited_receives: receives.try_into().ok()?,
            })
        };
        parse().ok_or_else(|| Error::protocol("the peer has not stated its work"))
    }

    /// The settings of an end that follows this work.
    pub(crate) fn follow(&self, own: &Settings) -> Result<Settings> {
        let mut options = Options {
            size: (!self.all_sizes).then_some(self.largest.into()),
            all_sizes: self.all_sizes,
            iterations: None,
            seconds: None,
            margin: None,
            endless: false,
            per_port: own.per_port && !matches!(self.length, Length::Count { .. }),
            compare_swap: self.compare_swap,
            latency_gap: (self.latency_gap_us > 0).then_some(self.latency_gap_us.into()),
            ..own.options.clone()
        };
        match self.length {
            Length::Count { iterations } => options.iterations = Some(iterations),
            Length::Timed { seconds, margin_seconds } => {
                options.seconds = Some(seconds.into());
                options.margin = Some(margin_seconds.into());
            }
            Length::Endless { period_seconds } => {
                options.seconds = Some(period_seconds.into());
                options.endless = true;
            }
        }
        if self.credited_receives > 0 {
            options.rx_depth = Some(self.credited_receives.into());
        }
        let mut notes = own.notes.clone();
        notes.push("the ends' options differ, so the length, sizes and -A are the peer's".into());
        let settings = Settings::new(own.test, &options).or_else(|_| {
            notes.push("this end's -l and --recv_post_list do not fit the peer's -n".into());
            options.post_list = None;
            options.receive_list = None;
            Settings::new(own.test, &options)
        });
        let settings = settings.map_err(|error| error.context("cannot follow the peer"))?;
        Ok(Settings { notes, ..settings })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(options: Options) -> Settings {
        Settings::new("send-bw".parse().unwrap(), &options).unwrap()
    }

    fn followed(leader: &Settings, own: &Settings) -> Settings {
        let stated = PeerSettings(vec![(NAME.into(), Work::of(leader, true).emit())]);
        Work::parse(&stated).unwrap().follow(own).unwrap()
    }

    #[test]
    fn the_follower_takes_the_work_and_keeps_the_rest() {
        let none = Options::default;
        let own =
            settings(Options { iterations: Some(8), post_list: Some(4), events: true, ..none() });
        for leader in [
            Options { iterations: Some(5001), size: Some(9), ..none() },
            Options { seconds: Some(9), margin: Some(1), rx_depth: Some(7), ..none() },
            Options { endless: true, ..none() },
            Options { all_sizes: true, ..none() },
        ] {
            let leader = settings(leader);
            let follower = followed(&leader, &own);
            assert_eq!(Work::of(&follower, true), Work::of(&leader, true));
            assert!(follower.events);
        }
    }
}
