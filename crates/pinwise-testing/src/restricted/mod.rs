//! Gives a device that moves data, such as `soft` or rxe, a restriction that some card has.
//!
//! The fake cards other than mlx5 complete nothing, so this is how transports meet what those lack.
//! `PINWISE_TEST_PROFILE` names [`Profile`]s, with commas between, for [`device`](crate::device) and
//! [`soft`](crate::soft). A request that the card would fail aborts the process, because a transport
//! could hide a failed connection by making another.

mod rules;

use std::{env, process::Command, sync::Arc};

use pinwise_verbs::Device;

pub(crate) use self::rules::Rules;
use crate::wrapper::{Changes, wrap};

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

    /// Those that can be had together, much as bnxt_re and an iWARP card have them.
    const TOGETHER: [&[Self]; 2] = [
        &[Self::NoWindows, Self::NoInvalidation, Self::LostSharedReceives],
        &[Self::Type1Only, Self::OneSegment, Self::NoSharedReceives, Self::WritableReadTargets],
    ];

    /// Whether the environment names it.
    pub fn is_set(self) -> bool {
        current().contains(&self)
    }

    /// The [tests' device](crate::device) with this restriction alone.
    pub fn device(self) -> pinwise::Device {
        open_with(&crate::device_name(), &[self])
    }
}

fn current() -> Vec<Profile> {
    let find = |wanted| {
        let found = Profile::ALL.into_iter().find(|(_, name)| *name == wanted);
        found.unwrap_or_else(|| panic!("{VARIABLE} has none of {:?}", Profile::ALL)).0
    };
    env::var(VARIABLE).unwrap_or_default().split_terminator(',').map(find).collect()
}

/// Opens a device with the environment's restrictions.
pub(crate) fn open(name: &str) -> pinwise::Device {
    open_with(name, &current())
}

fn open_with(name: &str, profiles: &[Profile]) -> pinwise::Device {
    let device = match name {
        _ if profiles.is_empty() => return pinwise::Device::open(name).unwrap(),
        pinwise::Device::SOFT => pinwise_iwarp::open().unwrap(),
        pinwise::Device::SHM => pinwise_iwarp::open_shm(None).unwrap(),
        _ => pinwise_ibverbs::open(name).unwrap(),
    };
    let rules = Rules::new(&*device, profiles);
    pinwise::Device::from_provider(wrap(device, Changes { rules, faults: None })).unwrap()
}

/// Runs the `tests` of this program again, by their full names, with every restriction that the
/// transport has not `refused`. On `soft` each has a run of its own, and one more run is on `shm`.
/// Other devices are emulated and slow, so there they share two runs.
#[track_caller]
pub fn rerun_with_each(tests: &[&str], refused: &[Profile]) {
    // The whole program is already being run with some.
    if !current().is_empty() {
        return;
    }
    let singly = Profile::ALL.map(|(profile, _)| vec![profile]);
    let together = Profile::TOGETHER.map(<[_]>::to_vec);
    let is_soft = crate::device_name() == pinwise::Device::SOFT;
    if is_soft {
        rerun("PINWISE_TEST_DEVICE", pinwise::Device::SHM, tests);
    }
    let runs = if is_soft { &singly[..] } else { &together };
    for run in runs {
        let taken = run.iter().filter(|profile| !refused.contains(profile));
        let names: Vec<_> = taken.map(|&profile| Profile::ALL[profile as usize].1).collect();
        if !names.is_empty() {
            rerun(VARIABLE, &names.join(","), tests);
        }
    }
}

#[track_caller]
fn rerun(variable: &str, value: &str, tests: &[&str]) {
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.env(variable, value).arg("--exact").args(tests).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    let all_passed = format!("test result: ok. {} passed", tests.len());
    assert!(report.contains(&all_passed), "with {value}:\n{report}{errors}");
}

/// The same device, but for saying that its queues take no memory.
pub fn without_queue_bytes(inner: Arc<dyn Device>) -> Arc<dyn Device> {
    let mut rules = Rules::new(&*inner, &[]);
    rules.states_queue_bytes = false;
    wrap(inner, Changes { rules, faults: None })
}
