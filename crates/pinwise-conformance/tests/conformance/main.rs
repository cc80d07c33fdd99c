//! The conformance suite. The crate's documentation says how to choose the device.

#![deny(unsafe_code)]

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
mod device;
mod direct;
mod faults;
mod harness;
mod queues;
mod receives;
mod regions;
mod settings;
mod sleep;
mod threads;
mod transfer;
mod windows;

use std::{env, panic, process::ExitCode};

use libtest_mimic::{Arguments, Completion, Trial};
use pinwise_verbs::Features;

struct Case {
    path: &'static str,
    needs: Features,
    run: fn(),
}

impl Case {
    fn name(&self) -> &'static str {
        self.path.trim_start_matches("conformance::")
    }

    /// The features that it needs and the device lacks, if any.
    fn lacking(&self) -> Option<String> {
        let lacking = self.needs - harness::capabilities().features;
        let names: Vec<_> = lacking.names().collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    fn trial(&'static self) -> Trial {
        Trial::ignorable_test(self.name(), || {
            if let Some(features) = self.lacking() {
                return Ok(Completion::ignored_with(format!("the device lacks {features}")));
            }
            let Err(panic) = panic::catch_unwind(self.run) else {
                return Ok(Completion::Completed);
            };
            let message = panic.downcast_ref::<String>().map(String::as_str);
            let message = message.or(panic.downcast_ref().copied()).unwrap_or_default();
            match faults::find(&driver(), self.name(), message) {
                Some(fault) => Ok(Completion::ignored_with(format!("failed: {}", fault.cause))),
                None => Err(message.into()),
            }
        })
    }
}

/// The device's name without its number.
fn driver() -> String {
    harness::device_name().trim_end_matches(char::is_numeric).into()
}

fn cases() -> impl Iterator<Item = &'static Case> {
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

/// Keeps a provider from passing by claiming fewer features than it used to.
fn pinned_skips() -> Option<Trial> {
    let pinned = match &*driver() {
        "soft" => include_str!("skips/soft.txt"),
        "rxe" => include_str!("skips/rxe.txt"),
        "siw" => include_str!("skips/siw.txt"),
        "fake_mlx5_" | "fake_mlx5_ib_" => match env::var("PINWISE_FAKE_RELEASE").as_deref() {
            Ok("oldest") => include_str!("skips/mlx5-oldest.txt"),
            _ => include_str!("skips/mlx5.txt"),
        },
        _ => return None,
    };
    Some(Trial::test("the_skips_are_the_pinned_ones", move || {
        let skips: Vec<_> = cases()
            .filter_map(|case| Some(format!("{}: {}", case.name(), case.lacking()?)))
            .collect();
        if skips.iter().eq(pinned.lines()) {
            return Ok(());
        }
        Err(format!("skipped:\n{}\n\npinned:\n{pinned}", skips.join("\n")).into())
    }))
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    let mut trials: Vec<_> = cases().map(Case::trial).chain(pinned_skips()).collect();
    if let Ok(link) = env::var("PINWISE_TEST_LINK") {
        // Last and alone, because it ends every connection of the device.
        arguments.test_threads = Some(1);
        trials.push(Trial::test("device::every_engine_hears_of_the_link", move || {
            device::every_engine_hears_of_the_link(&link);
            Ok(())
        }));
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
