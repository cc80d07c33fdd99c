//! Promises that a kernel's software device breaks, and that no provider can mend.
//!
//! Such a case still runs. It is excused only if it fails with these words, and the output says
//! why.

pub(crate) struct Fault {
    device: &'static str,
    case: &'static str,
    symptom: &'static str,
    pub(crate) cause: &'static str,
}

const FAULTS: &[Fault] = &[
    Fault {
        device: "rxe",
        case: "windows::a_window_grants_its_own_range_only",
        symptom: "ended in Success",
        cause: "rxe checks an access against the region's bounds, not the window's",
    },
    Fault {
        device: "rxe",
        case: "receives::a_half_filled_shared_one_completes",
        symptom: "the receive was lost",
        cause: "rxe does not flush the shared receive that a stopping queue pair holds",
    },
    Fault {
        device: "siw",
        case: "threads::deregistering_stops_reads_in_mid_stream",
        symptom: "the peer read what was stored afterwards",
        cause: "siw lends the pages of a read's answer to TCP, and does not wait for them",
    },
];

pub(crate) fn find(device: &str, case: &str, message: &str) -> Option<&'static Fault> {
    FAULTS.iter().find(|f| f.device == device && f.case == case && message.contains(f.symptom))
}
