//! Checks a connection's options, and turns them into the fields of `ibv_qp_attr`. It makes no call
//! to the device.

use pinwise_verbs::{ConnectOptions, Error, ErrorKind, QpKind, RNR_RETRY_FOREVER, Result};

use crate::{cm::ReadDepths, device::Context, sys::verbs::QpAttr};

const DEFAULT_RETRIES: u8 = 7;
/// 0.64 ms. The connection manager would leave it at 655 ms.
const DEFAULT_RNR_TIMER: u8 = 12;

/// How a connection is made, which decides the options that it can honour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnectMethod {
    /// Through the connection manager, on InfiniBand or RoCE.
    Managed,
    /// Datagrams, to where the connection manager says.
    Resolved,
    /// On iWARP, where TCP does the retrying.
    Iwarp { takes_tos: bool },
    /// From the user's address, on InfiniBand or RoCE.
    Direct { kind: QpKind, route_header: bool },
}

/// Refuses values that are out of range, and settings that would have no effect.
pub(crate) fn check(options: &ConnectOptions, method: ConnectMethod, device: &str) -> Result<()> {
    let o = options;
    for (name, value, max) in [
        ("service level", o.service_level.map(u32::from), 15),
        ("acknowledgement timeout's code", o.ack_timeout.map(u32::from), 31),
        ("retry count", o.retries.map(u32::from), 7),
        ("RNR retry count", o.rnr_retries.map(u32::from), 7),
        ("RNR timer's code", o.rnr_timer.map(u32::from), 31),
        ("flow label", o.flow_label, (1 << 20) - 1),
    ] {
        if let Some(value) = value.filter(|&value| value > max) {
            return Err(Error::invalid_input(format!(
                "the {name} is {value}, and must be from 0 to {max}"
            )));
        }
    }

    let iwarp = matches!(method, ConnectMethod::Iwarp { .. });
    let direct = matches!(method, ConnectMethod::Direct { .. });
    let retrying = matches!(
        method,
        ConnectMethod::Managed | ConnectMethod::Direct { kind: QpKind::Reliable, .. }
    );
    let headerless = matches!(method, ConnectMethod::Direct { route_header: false, .. });
    let no_retries = if iwarp { "on iWARP" } else { "on an unreliable queue pair" };
    let not_direct = if iwarp { "on iWARP" } else { "through the connection manager" };
    const NO_HEADER: &str = "without a route header, which a GID at both ends gives";
    let unmet = [
        ("a CRC", o.crc, "by connection"),
        ("a type of service", o.tos.is_some() && headerless, NO_HEADER),
        (
            "a type of service",
            o.tos.is_some() && method == ConnectMethod::Iwarp { takes_tos: false },
            "here",
        ),
        ("a service level", o.service_level.is_some() && iwarp, "on iWARP"),
        ("an acknowledgement timeout", o.ack_timeout.is_some() && !retrying, no_retries),
        ("a retry count", o.retries.is_some() && !retrying, no_retries),
        ("RNR retries", o.rnr_retries.is_some_and(|n| n > 0) && !retrying, no_retries),
        ("an RNR timer", o.rnr_timer.is_some() && !retrying, no_retries),
        ("a partition key", o.pkey_index.is_some() && !direct, not_direct),
        ("a flow label", o.flow_label.is_some() && !direct, not_direct),
        ("a flow label", o.flow_label.is_some() && headerless, NO_HEADER),
        ("a path MTU", o.mtu.is_some() && !direct, not_direct),
    ];
    match unmet.into_iter().find(|&(_, unmet, _)| unmet) {
        Some((what, _, place)) => {
            Err(Error::new(ErrorKind::Unsupported, format!("{device} cannot set {what} {place}")))
        }
        None => Ok(()),
    }
}

/// Refuses private data above `limit` in a `message`.
pub(crate) fn check_data(data: &[u8], limit: u16, message: &str, device: &str) -> Result<()> {
    if data.len() <= limit.into() {
        return Ok(());
    }
    let len = data.len();
    Err(Error::invalid_input(format!(
        "{message} on {device} carries at most {limit} bytes of private data, not {len}"
    )))
}

/// The options with their defaults filled in, and their depths stepped down to the device's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) initiator_depth: u8,
    pub(crate) responder_depth: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
    service_level: Option<u8>,
    ack_timeout: Option<u8>,
    least_ack_timeout: u8,
    rnr_timer: u8,
}

impl Settings {
    pub(crate) fn new(options: &ConnectOptions, context: &Context) -> Self {
        let caps = &context.caps;
        Self {
            initiator_depth: options.initiator_depth.min(caps.max_initiator_depth),
            responder_depth: options.responder_depth.min(caps.max_responder_depth),
            retries: options.retries.unwrap_or(DEFAULT_RETRIES).min(context.driver.most_retries),
            rnr_retries: options.rnr_retries.unwrap_or(RNR_RETRY_FOREVER),
            service_level: options.service_level,
            ack_timeout: options.ack_timeout,
            least_ack_timeout: context.driver.least_ack_timeout,
            rnr_timer: options.rnr_timer.unwrap_or(DEFAULT_RNR_TIMER),
        }
    }

    /// Steps the depths down to those that suit the peer's.
    pub(crate) fn negotiate(&mut self, peer: ReadDepths) {
        self.initiator_depth = self.initiator_depth.min(peer.initiator);
        self.responder_depth = self.responder_depth.min(peer.responder);
    }

    /// Writes the settings that are this end's to choose; a transition's mask picks among them.
    /// The RNR retry count is not one: through the connection manager, the peer chooses it.
    pub(crate) fn apply(&self, attr: &mut QpAttr) {
        attr.max_rd_atomic = self.initiator_depth;
        attr.max_dest_rd_atomic = self.responder_depth;
        attr.retry_cnt = self.retries;
        // The connection manager's follows from the path's packet lifetime. A direct path has none.
        attr.timeout = self.ack_timeout.unwrap_or(attr.timeout.max(self.least_ack_timeout));
        attr.min_rnr_timer = self.rnr_timer;
        attr.ah_attr.sl = self.service_level.unwrap_or(attr.ah_attr.sl);
    }
}

#[cfg(test)]
mod tests {
    use pinwise_verbs::Mtu;

    use super::*;

    const METHODS: [ConnectMethod; 6] = [
        ConnectMethod::Managed,
        ConnectMethod::Iwarp { takes_tos: true },
        ConnectMethod::Iwarp { takes_tos: false },
        ConnectMethod::Direct { kind: QpKind::Reliable, route_header: true },
        ConnectMethod::Direct { kind: QpKind::Reliable, route_header: false },
        ConnectMethod::Direct { kind: QpKind::Datagram, route_header: true },
    ];

    /// A letter for each of `METHODS`: yes, unsupported or invalid.
    fn verdicts(change: impl Fn(&mut ConnectOptions)) -> String {
        let mut options = ConnectOptions::default();
        change(&mut options);
        let verdict = |method| match check(&options, method, "card").map_err(|e| e.kind()) {
            Ok(()) => 'y',
            Err(ErrorKind::Unsupported) => '-',
            Err(_) => '!',
        };
        METHODS.into_iter().map(verdict).collect()
    }

    #[test]
    fn an_option_is_honoured_or_refused() {
        assert_eq!(verdicts(|_| ()), "yyyyyy");
        assert_eq!(verdicts(|o| o.crc = true), "------");
        assert_eq!(verdicts(|o| o.tos = Some(8)), "yy-y-y");
        assert_eq!(verdicts(|o| o.service_level = Some(15)), "y--yyy");
        assert_eq!(verdicts(|o| o.ack_timeout = Some(31)), "y--yy-");
        assert_eq!(verdicts(|o| o.retries = Some(0)), "y--yy-");
        assert_eq!(verdicts(|o| o.rnr_retries = Some(7)), "y--yy-");
        assert_eq!(verdicts(|o| o.rnr_retries = Some(0)), "yyyyyy");
        assert_eq!(verdicts(|o| o.rnr_timer = Some(1)), "y--yy-");
        assert_eq!(verdicts(|o| o.pkey_index = Some(0)), "---yyy");
        assert_eq!(verdicts(|o| o.flow_label = Some(1)), "---y-y");
        assert_eq!(verdicts(|o| o.mtu = Some(Mtu::MAX)), "---yyy");
    }

    #[test]
    fn a_value_out_of_range_is_invalid_everywhere() {
        assert_eq!(verdicts(|o| o.service_level = Some(16)), "!!!!!!");
        assert_eq!(verdicts(|o| o.retries = Some(8)), "!!!!!!");
        assert_eq!(verdicts(|o| o.flow_label = Some(1 << 20)), "!!!!!!");
    }
}
