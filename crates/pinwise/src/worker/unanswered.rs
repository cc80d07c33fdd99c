//! What "transport retries exceeded" means on InfiniBand and RoCE. The status is the same for a peer
//! that has died, a wrong GID and an MTU that is too large, but what went before tells them apart.

use pinwise_verbs::{Endpoints, GidKind};

use crate::Error;

/// Adds whether the path ever worked, and what to check. `is_first` says that the request was the
/// connection's first, and `is_direct` that no connection manager was involved.
pub(super) fn explain(error: Error, ends: &Endpoints, is_first: bool, is_direct: bool) -> Error {
    let is_roce = ends.gid.as_ref().is_some_and(|entry| entry.kind != GidKind::InfiniBand);
    let mtu = match ends.mtu {
        Some(mtu) => {
            format!("every link on the path carries the path MTU of {} bytes", mtu.bytes())
        }
        None => "every link on the path carries the path MTU".into(),
    };
    let (history, help) = if !is_first {
        let help = format!(
            "the peer has gone, or packets are being lost: check that it runs, that {mtu}, and the \
             counters in `pinwise doctor --watch 60`"
        );
        ("earlier requests were acknowledged, so the path has worked", help)
    } else if !is_direct {
        let help = format!("check that {mtu}, and that the peer still runs");
        (
            "no request was ever acknowledged, though the small packets of connecting got through",
            help,
        )
    } else if is_roce {
        let help = format!(
            "try a small message. If that passes, check that {mtu}. If not, check that both GIDs are of \
             one RoCE version and reach each other, and that nothing filters UDP port 4791"
        );
        ("no request was ever acknowledged", help)
    } else {
        let help = "check that both ports are on one subnet and in one partition".into();
        ("no request was ever acknowledged", help)
    };
    Error::new(error.kind(), format!("{error}; {history}")).with_help(help)
}
