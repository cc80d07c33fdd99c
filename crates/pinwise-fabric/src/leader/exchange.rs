//! Takes two agents through the test of their links, and checks what they say.
//!
//! Each direction has connections of its own, so a failure of one does not cost the other its test.

use std::net::IpAddr;

use super::{Fabric, member::Member};
use crate::{
    agent,
    rules::{Outcome, Pair},
    wire::{self, End, MAX_LINKS, Order, Reply, Rise, Trouble},
};

/// The rises that are taken from one reply.
const MAX_RISES: usize = 64 * MAX_LINKS;

/// One end of the links that are under test.
struct Side<'a> {
    rank: u32,
    member: &'a Member,
    cards: Vec<u16>,
}

impl Side<'_> {
    /// The list that `pick` finds in `reply`, if that has an entry for each link.
    fn expect<T>(
        &self,
        reply: Option<Reply>,
        pick: impl FnOnce(Reply) -> Option<Vec<T>>,
    ) -> Option<Vec<T>> {
        let list = pick(reply?).filter(|list| list.len() == self.cards.len());
        if list.is_none() {
            self.member.expel("its reply does not fit the leader's order");
        }
        list
    }
}

impl Fabric {
    /// Tests a pair, and records its results. It gives up once one of the two is lost.
    pub(super) async fn test_pair(&self, pair: &Pair, retest: bool) -> Option<()> {
        for links in pair.links.chunks(MAX_LINKS) {
            let side = |end: usize| {
                let rank = pair.ranks[end];
                let member = self.members[rank as usize].as_ref()?;
                Some(Side { rank, member, cards: links.iter().map(|link| link[end]).collect() })
            };
            let first = side(0)?;
            let second = side(1)?;
            self.test_direction(&first, &second, retest).await?;
            self.test_direction(&second, &first, retest).await?;
        }
        Some(())
    }

    async fn test_direction(&self, from: &Side<'_>, to: &Side<'_>, retest: bool) -> Option<()> {
        let failures = self.connect(from, to, retest).await?;
        let pace = self.plan.pace(retest);
        let links = failures.iter().map(Option::is_none).collect();
        let allowed = agent::longest(pace) * failures.len() as u32 + self.plan.step_time();
        let reply = from.member.ask(Order::Send { links, spins: self.spins }, allowed).await;
        let results = from.expect(reply, |reply| {
            let Reply::Sent(results, rises) = reply else { return None };
            self.count_errors(from, rises);
            results.iter().flatten().all(wire::Measured::is_plausible).then_some(results)
        })?;

        let written = results.iter().map(|result| result.as_ref().map_or(0, |it| it.written));
        let reply = to.member.ask(Order::Check(written.collect()), self.plan.step_time()).await;
        let are_right = to.expect(reply, |reply| {
            let Reply::Checked(are_right, rises) = reply else { return None };
            self.count_errors(to, rises);
            Some(are_right)
        })?;

        for (index, (failure, result)) in failures.into_iter().zip(results).enumerate() {
            let outcome = match (failure, result) {
                (Some(why), _) | (None, Err(Trouble::Unreachable(why))) => {
                    Outcome::Unreachable(wire::clip(&why))
                }
                (None, Err(Trouble::LargeLost)) => Outcome::LargeLost,
                (None, Ok(_)) if !are_right[index] => Outcome::WrongBytes,
                (None, Ok(measured)) => Outcome::Passed {
                    bytes_per_second: measured.bytes_per_second,
                    latency_us: measured.latency_us,
                },
            };
            self.test.borrow_mut().record(from.rank, to.rank, from.cards[index], outcome);
        }
        Some(())
    }

    /// For each link, why it is not connected.
    async fn connect(
        &self,
        from: &Side<'_>,
        to: &Side<'_>,
        retest: bool,
    ) -> Option<Vec<Option<String>>> {
        let (from_ends, to_ends) =
            tokio::join!(self.open(from, to, true, retest), self.open(to, from, false, retest));
        let links: Vec<Result<(End, End), String>> =
            from_ends?.into_iter().zip(to_ends?).map(|(from, to)| Ok((from?, to?))).collect();

        let ends = |pick: fn(&(End, End)) -> End| {
            links.iter().map(|link| link.as_ref().ok().map(pick)).collect()
        };
        let (at_from, at_to) = tokio::join!(
            self.connect_to(from, ends(|link| link.1)),
            self.connect_to(to, ends(|link| link.0))
        );
        let outcomes = links.into_iter().zip(at_from?).zip(at_to?);
        let failures = outcomes.map(|((opened, at_from), at_to)| {
            let mut causes = [opened.err(), at_from.err(), at_to.err()].into_iter().flatten();
            // An end that refuses makes the other one time out, which says less.
            let first = causes.next()?;
            Some(causes.find(|cause| cause.contains("--allow")).unwrap_or(first))
        });
        Some(failures.collect())
    }

    async fn open(
        &self,
        side: &Side<'_>,
        other: &Side<'_>,
        sends: bool,
        retest: bool,
    ) -> Option<Vec<Result<End, String>>> {
        let peer = other.member.ip_seen_by(side.member);
        let order = Order::Open { cards: side.cards.clone(), peer, sends, retest };
        let reply = side.member.ask(order, self.plan.step_time()).await;
        let ends = side.expect(reply, |reply| match reply {
            Reply::Opened(ends) => Some(ends),
            _ => None,
        })?;
        let own_ip = side.member.ip_seen_by(other.member);
        // It is the other end that would dial, so its card decides.
        let checked = ends.into_iter().zip(&other.cards).map(|(end, &card)| {
            let is_bound =
                !self.trusts_addresses && self.is_soft[other.rank as usize][usize::from(card)];
            if is_bound { check_address(end?, side.rank, own_ip) } else { end }
        });
        Some(checked.collect())
    }

    async fn connect_to(
        &self,
        side: &Side<'_>,
        ends: Vec<Option<End>>,
    ) -> Option<Vec<Result<(), String>>> {
        let reply = side.member.ask(Order::Connect(ends), self.plan.step_time()).await;
        side.expect(reply, |reply| match reply {
            Reply::Connected(outcomes) => Some(outcomes),
            _ => None,
        })
    }

    fn count_errors(&self, side: &Side<'_>, rises: Vec<Rise>) {
        let rises =
            rises.into_iter().take(MAX_RISES).filter(|rise| side.cards.contains(&rise.card));
        for Rise { card, counter, by } in rises {
            self.test.borrow_mut().count_errors(side.rank, card, &wire::clip(&counter), by);
        }
    }
}

/// `soft` dials whatever address it is given. So a rank that has proved no secret may give only the one
/// that it has come from.
fn check_address(end: End, rank: u32, own_ip: IpAddr) -> Result<End, String> {
    let is_own = |ip: IpAddr| ip == own_ip || ip.is_loopback() && own_ip.is_loopback();
    if end.route.ip().is_some_and(is_own) {
        return Ok(end);
    }
    Err(format!(
        "rank {rank} joined from {own_ip}, and wants traffic at another address; set {} for all ranks, \
         or give --allow",
        crate::TOKEN_VARIABLE
    ))
}
