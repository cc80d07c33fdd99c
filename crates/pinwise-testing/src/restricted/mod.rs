//! Gives a device that moves data, such as `soft` or rxe, a restriction that some card has.
//!
//! The fake cards other than mlx5 complete nothing, so this is how transports meet what those lack.
//! `PINWISE_TEST_PROFILE` names a [`Profile`] for [`device`](crate::device) and
//! [`soft`](crate::soft). A request that the card would fail aborts the process, because a transport
//! could hide a failed connection by making another.

mod provider;

use std::{env, process::Command, sync::Arc};

use pinwise_verbs::Device;

use self::provider::RestrictedDevice;

const VARIABLE: &str = "PINWISE_TEST_PROFILE";

/// One restriction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// No memory windows, as on bnxt_re, erdma and MANA.
    NoWindows,
    /// Only type-1 windows, as on irdma.
    Type1Only,
    /// No Send with invalidate, as on bnxt_re, erdma and MANA.
    NoInvalidation,
    /// One segment in every request, as erdma states and has in reads and receives.
    OneSegment,
    /// No SRQs, as on irdma, erdma and MANA.
    NoSharedReceives,
    /// A shared receive that is flushed gets no completion, as on bnxt_re.
    LostSharedReceives,
    /// A read's target must allow remote writes, as on iWARP cards.
    WritableReadTargets,
}

impl Profile {
    /// Each with its value of `PINWISE_TEST_PROFILE`.
    pub const ALL: [(Self, &str); 7] = [
        (Self::NoWindows, "no-windows"),
        (Self::Type1Only, "type-1-only"),
        (Self::NoInvalidation, "no-invalidation"),
        (Self::OneSegment, "one-segment"),
        (Self::NoSharedReceives, "no-shared-receives"),
        (Self::LostSharedReceives, "lost-shared-receives"),
        (Self::WritableReadTargets, "writable-read-targets"),
    ];

    /// The one that the environment names, if any.
    pub fn current() -> Option<Self> {
        let wanted = env::var(VARIABLE).ok()?;
        let found = Self::ALL.into_iter().find(|(_, name)| *name == wanted);
        Some(found.unwrap_or_else(|| panic!("{VARIABLE} is none of {:?}", Self::ALL)).0)
    }

    /// The [tests' device](crate::device) with this restriction.
    pub fn device(self) -> pinwise::Device {
        self.open(&crate::device_name())
    }

    fn open(self, name: &str) -> pinwise::Device {
        let inner = match name {
            pinwise::Device::SOFT => pinwise_iwarp::open(),
            _ => pinwise_ibverbs::open(name),
        };
        let device = RestrictedDevice::new(inner.unwrap(), Some(self));
        pinwise::Device::from_provider(Arc::new(device)).unwrap()
    }

    /// Runs the `tests` of this program again, by their full names, with this restriction.
    #[track_caller]
    fn rerun(self, tests: &[&str]) {
        // The whole program is already being run with one.
        if Self::current().is_some() {
            return;
        }
        let (_, name) = Self::ALL[self as usize];
        let mut command = Command::new(env::current_exe().unwrap());
        let output = command.env(VARIABLE, name).arg("--exact").args(tests).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        let errors = String::from_utf8_lossy(&output.stderr);
        let all_passed = format!("test result: ok. {} passed", tests.len());
        assert!(report.contains(&all_passed), "with {name}:\n{report}{errors}");
    }
}

/// Runs the `tests` of this program again with each restriction, except those that the transport
/// has `refused`.
#[track_caller]
pub fn rerun_with_each(tests: &[&str], refused: &[Profile]) {
    for (profile, _) in Profile::ALL {
        if !refused.contains(&profile) {
            profile.rerun(tests);
        }
    }
}

/// Opens a device with the environment's restriction, if it names one.
pub(crate) fn open(name: &str) -> pinwise::Device {
    match Profile::current() {
        Some(profile) => profile.open(name),
        None => pinwise::Device::open(name).unwrap(),
    }
}

/// The same device, but for saying that its queues take no memory.
pub fn without_queue_bytes(inner: Arc<dyn Device>) -> Arc<dyn Device> {
    let mut device = RestrictedDevice::new(inner, None);
    device.states_queue_bytes = false;
    Arc::new(device)
}
