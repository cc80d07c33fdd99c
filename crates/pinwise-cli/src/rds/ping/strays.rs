//! Answers to pings that come after their round has ended, or more than once.

use std::{
    collections::{HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use pinwise_rds::{Answer, Ping};
use serde::Serialize;

/// The rounds whose answers are still recognised.
const ROUNDS: usize = 64;

#[derive(Serialize)]
pub(super) struct Stray {
    pub(super) round: u64,
    pub(super) host: IpAddr,
    pub(super) tos: u8,
    pub(super) round_trip_us: f64,
    pub(super) duplicate: bool,
}

struct Sent {
    at: Duration,
    was_in_time: bool,
    is_answered: bool,
}

/// A ping's socket, host and type of service.
type Name = (SocketAddr, IpAddr, u8);

/// The last rounds of one source on one node.
#[derive(Default)]
pub(super) struct History {
    rounds: VecDeque<(u64, HashMap<Name, Sent>)>,
    /// The time up to which the node's answers have been seen.
    seen: Option<Duration>,
}

impl History {
    /// Adds a round, and picks the strays from the node's answers, which it asks for from a time on.
    pub(super) fn add(
        &mut self,
        number: u64,
        pings: &[Ping],
        answers: impl FnOnce(Duration) -> Vec<Answer>,
    ) -> Vec<Stray> {
        let sent = |it: &Ping| {
            let sent = Sent { at: it.sent, was_in_time: it.round_trip.is_ok(), is_answered: false };
            ((it.from, it.host, it.tos), sent)
        };
        self.rounds.truncate(ROUNDS - 1);
        self.rounds.push_front((number, pings.iter().map(sent).collect()));
        self.seen = self.seen.or(pings.first().map(|it| it.sent));
        let answers = answers(self.seen.unwrap_or_default());
        self.seen = answers.last().map(|it| it.at).or(self.seen);
        answers.iter().filter_map(|answer| self.place(answer)).collect()
    }

    fn place(&mut self, &Answer { to, host, tos, at, .. }: &Answer) -> Option<Stray> {
        let (round, sent) = (self.rounds.iter_mut())
            .find_map(|(round, pings)| Some((*round, pings.get_mut(&(to, host, tos))?)))?;
        let duplicate = std::mem::replace(&mut sent.is_answered, true);
        let round_trip_us = at.saturating_sub(sent.at).as_secs_f64() * 1e6;
        (duplicate || !sent.was_in_time).then_some(Stray {
            round,
            host,
            tos,
            round_trip_us,
            duplicate,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_late_and_repeated_answers_to_these_pings_are_strays() {
        let host = "192.0.2.2";
        let time = Duration::from_micros;
        let ping = |port: u16, round_trip: Result<Duration, &str>| {
            let from = format!("192.0.2.1:{port}");
            let ping = json!({ "host": host, "tos": 0, "round_trip": round_trip, "from": from, "sent": time(port.into()) });
            [from_value(ping).unwrap()]
        };
        let answer = |(port, at): (u16, u64)| {
            let to = format!("192.0.2.1:{port}");
            from_value(json!({ "to": to, "host": host, "tos": 0, "at": time(at) })).unwrap()
        };
        let mut history = History::default();
        assert!(history.add(1, &ping(100, Err("no answer")), |_| Vec::new()).is_empty());
        let answers = [(100, 210), (200, 220), (999, 230), (200, 240), (100, 250)];
        let strays = history.add(2, &ping(200, Ok(time(20))), |after| {
            assert_eq!(after, time(100), "the first answer may come between two rounds");
            answers.map(answer).into()
        });
        let strays = strays.iter().map(|it| (it.round, it.round_trip_us.round(), it.duplicate));
        assert!(strays.eq([(1, 110.0, false), (2, 40.0, true), (1, 150.0, true)]));
        history.add(3, &ping(300, Err("no answer")), |after| {
            assert_eq!(after, time(250));
            Vec::new()
        });
    }
}
