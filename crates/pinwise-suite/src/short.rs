//! The cases that suit a machine in service: each is quick, registers under 3 MiB, and reaches no
//! address but the port's own.

use pinwise_verbs::{Features, LinkLayer};

use self::Needs::*;
use crate::{
    Case, all,
    harness::{End, capabilities, port, subject},
};

/// What a case needs besides its features.
#[derive(Clone, Copy, Debug)]
enum Needs {
    Nothing,
    /// The connection manager, and so an address.
    Manager,
    Ipv4,
    Ipv6,
    /// In a send, and in a receive.
    FourSegments,
    FourSendSegments,
    /// Inline requests, of two segments.
    InlineData,
    BoundedWindows,
}

const LIST: &[(&str, Needs)] = &[
    ("device::states_its_identity_and_limits", Nothing),
    ("queues::a_completion_queue_goes_only_when_unused", Nothing),
    ("queues::every_granted_slot_can_be_used", Nothing),
    ("queues::one_completion_queue_serves_both_directions", Nothing),
    ("connect::by_ipv4", Ipv4),
    ("connect::by_ipv6", Ipv6),
    ("connect::private_data_arrives_up_to_its_limits", Manager),
    ("connect::a_rejection_carries_its_data", Manager),
    ("direct::reads_and_writes_work", Nothing),
    ("direct::unreliable_connections_send_and_write", Nothing),
    ("transfer::sends_of_every_size", Nothing),
    ("transfer::writes_of_every_size", Nothing),
    ("transfer::reads_of_every_size", Nothing),
    ("transfer::sends_gather_and_scatter", FourSegments),
    ("transfer::writes_gather_and_reads_scatter", FourSendSegments),
    ("transfer::inline_bytes_are_copied_by_the_post", InlineData),
    ("transfer::sends_carry_immediate_data", Nothing),
    ("transfer::writes_carry_immediate_data", Nothing),
    ("transfer::fetch_and_add_wraps", Nothing),
    ("transfer::compare_and_swap_stores_only_on_a_match", Nothing),
    ("transfer::only_signalled_requests_complete", Nothing),
    ("transfer::a_mixed_batch_completes_in_order", Nothing),
    ("transfer::a_send_arrives_after_earlier_writes", Nothing),
    ("transfer::a_fence_waits_for_reads", Nothing),
    ("receives::one_too_short_fails_and_is_not_overrun", Manager),
    ("receives::a_send_waits_for_one", Nothing),
    ("receives::shared_ones_serve_every_queue_pair", FourSegments),
    ("regions::read_only_memory_can_be_sent_and_read", Nothing),
    ("regions::relaxed_ordering_is_always_accepted", Nothing),
    ("regions::peers_use_the_chosen_address", Nothing),
    ("regions::pages_come_on_demand", Nothing),
    ("regions::pinning_is_as_stated", Nothing),
    ("access::a_wrong_key_is_refused", Nothing),
    ("access::a_range_out_of_bounds_is_refused", Nothing),
    ("access::a_missing_right_is_refused", Nothing),
    ("access::a_key_of_another_domain_is_refused", Nothing),
    ("access::a_deregistered_key_is_refused", Nothing),
    ("windows::type_1_is_revoked_by_binding_again", Nothing),
    ("windows::type_2_is_revoked_locally", Nothing),
    ("windows::type_2_is_revoked_by_the_peer", Nothing),
    ("windows::a_window_grants_its_own_rights_only", Nothing),
    ("windows::a_window_grants_its_own_range_only", BoundedWindows),
    ("sleep::a_receive_ends_it_on_every_vector", Nothing),
    ("sleep::a_solicited_receive_ends_it", Nothing),
    ("closing::either_end_may_disconnect", Manager),
    ("closing::later_posts_are_accepted_and_never_run", Nothing),
];

/// A case of the short list.
#[derive(Clone, Copy, Debug)]
pub struct ShortCase {
    /// The case itself.
    pub case: &'static Case,
    needs: Needs,
}

/// The short list, in the order to run it.
pub fn short() -> impl Iterator<Item = ShortCase> {
    LIST.iter().map(|&(name, needs)| {
        let case = all().find(|case| case.name() == name).expect(name);
        ShortCase { case, needs }
    })
}

impl ShortCase {
    /// Why it cannot run on the installed [`Subject`](crate::Subject), if it cannot.
    pub fn obstacle(&self) -> Option<String> {
        let subject = subject();
        let limits = capabilities();
        if let Some(features) = self.case.lacking(limits.features) {
            return Some(format!("the device lacks {}", features.to_ascii_lowercase()));
        }
        let reason = match self.needs {
            Manager | Ipv4 | Ipv6 if port().link == LinkLayer::InfiniBand => {
                "the connection manager would query the subnet manager"
            }
            Manager if subject.address().is_none() => "the connection manager finds no IP address",
            Ipv4 if subject.ipv4.is_none() => "the connection manager finds no IPv4 address",
            Ipv6 if subject.ipv6.is_none() => "the connection manager finds no IPv6 address",
            FourSegments | FourSendSegments if limits.max_segments < 4 => {
                "the device takes fewer than 4 segments"
            }
            FourSegments if limits.max_receive_segments < 4 => {
                "a receive has fewer than 4 segments"
            }
            InlineData if limits.max_segments < 2 || End::new(|_, _| {}).qp.sizes.inline == 0 => {
                "the device sends nothing inline, or not from 2 segments"
            }
            BoundedWindows if limits.features.contains(Features::UNBOUNDED_WINDOWS) => {
                "the device is known not to check a window's bounds"
            }
            _ => return None,
        };
        Some(reason.into())
    }
}
