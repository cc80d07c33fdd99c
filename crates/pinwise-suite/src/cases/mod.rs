//! The cases, in a module for each part of the contract.

use pinwise_verbs::Features;

/// Defines a module's `CASES` from its functions, each with the features that it needs.
macro_rules! cases {
    ($($name:ident $(: $($feature:ident)|+)?,)*) => {
        pub(crate) const CASES: &[crate::Case] = &[$(crate::Case {
            path: concat!(module_path!(), "::", stringify!($name)),
            needs: Features::empty()$($(.union(Features::$feature))+)?,
            run: $name,
        }),*];
    };
}

mod access;
mod closing;
mod connect;
pub(crate) mod device;
mod direct;
mod queues;
mod receives;
mod regions;
mod settings;
mod sleep;
mod threads;
mod transfer;
mod windows;

/// One promise of the contract.
#[derive(Debug)]
pub struct Case {
    path: &'static str,
    needs: Features,
    run: fn(),
}

impl Case {
    /// Such as `transfer::sends_of_every_size`.
    pub fn name(&self) -> &'static str {
        self.path.trim_start_matches(concat!(module_path!(), "::"))
    }

    /// The features that it needs and that are not among `features`, if any.
    pub fn lacking(&self, features: Features) -> Option<String> {
        let names: Vec<_> = (self.needs - features).names().collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    /// Runs it on the installed [`Subject`](crate::Subject).
    ///
    /// # Panics
    ///
    /// If the device breaks the promise.
    pub fn run(&self) {
        (self.run)();
    }
}

/// Every case. They need the subject's addresses of both families, and over 16 MiB of locked memory.
pub fn all() -> impl Iterator<Item = &'static Case> {
    [
        device::CASES,
        queues::CASES,
        connect::CASES,
        direct::CASES,
        settings::CASES,
        transfer::CASES,
        receives::CASES,
        regions::CASES,
        access::CASES,
        windows::CASES,
        sleep::CASES,
        closing::CASES,
        threads::CASES,
    ]
    .into_iter()
    .flatten()
}
