//! The conformance suite. The crate's documentation says how to choose the device.

#![forbid(unsafe_code)]

mod faults;

use std::{env, panic, process::ExitCode, time::Duration};

use libtest_mimic::{Arguments, Completion, Trial};
use pinwise_suite::{Case, Subject};
use pinwise_verbs::Features;

fn setting(name: &str, default: &str) -> String {
    env::var(name).unwrap_or_else(|_| default.into())
}

fn device_name() -> String {
    setting("PINWISE_TEST_DEVICE", "soft")
}

/// The device's name without its number.
fn driver() -> String {
    device_name().trim_end_matches(char::is_numeric).into()
}

fn subject() -> Subject {
    let address = |name, default| Some(setting(name, default).parse().expect(name));
    let device = pinwise_suite::open(&device_name()).expect("PINWISE_TEST_DEVICE");
    assert_eq!(device.info().name, device_name());
    Subject {
        device,
        port: 1,
        ipv4: address("PINWISE_TEST_ADDRESS", "127.0.0.1"),
        ipv6: address("PINWISE_TEST_ADDRESS6", "::1"),
        // Generous, for emulated and loaded machines.
        patience: Duration::from_secs(20),
        largest_message: (4 << 20) + 5,
    }
}

fn trial(case: &'static Case, features: Features) -> Trial {
    Trial::ignorable_test(case.name(), move || {
        if let Some(features) = case.lacking(features) {
            return Ok(Completion::ignored_with(format!("the device lacks {features}")));
        }
        let Err(panic) = panic::catch_unwind(|| case.run()) else {
            return Ok(Completion::Completed);
        };
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let message = message.or(panic.downcast_ref().copied()).unwrap_or_default();
        match faults::find(&driver(), case.name(), message) {
            Some(fault) => Ok(Completion::ignored_with(format!("failed: {}", fault.cause))),
            None => Err(message.into()),
        }
    })
}

/// Keeps a provider from passing by claiming fewer features than it used to.
fn pinned_skips(features: Features) -> Option<Trial> {
    let pinned = match &*driver() {
        "soft" => include_str!("skips/soft.txt"),
        "shm" => include_str!("skips/shm.txt"),
        "rxe" => include_str!("skips/rxe.txt"),
        "siw" => include_str!("skips/siw.txt"),
        "fake_mlx5_" | "fake_mlx5_ib_" => match env::var("PINWISE_FAKE_RELEASE").as_deref() {
            Ok("oldest") => include_str!("skips/mlx5-oldest.txt"),
            _ => include_str!("skips/mlx5.txt"),
        },
        _ => return None,
    };
    Some(Trial::test("the_skips_are_the_pinned_ones", move || {
        let skips: Vec<_> = pinwise_suite::all()
            .filter_map(|case| Some(format!("{}: {}", case.name(), case.lacking(features)?)))
            .collect();
        if skips.iter().eq(pinned.lines()) {
            return Ok(());
        }
        Err(format!("skipped:\n{}\n\npinned:\n{pinned}", skips.join("\n")).into())
    }))
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    let features = subject().install().device.capabilities().features;
    let cases = pinwise_suite::all().map(|case| trial(case, features));
    let mut trials: Vec<_> = cases.chain(pinned_skips(features)).collect();
    if let Ok(link) = env::var("PINWISE_TEST_LINK") {
        // Last and alone, because it ends every connection of the device.
        arguments.test_threads = Some(1);
        trials.push(Trial::test("device::every_engine_hears_of_the_link", move || {
            pinwise_suite::every_engine_hears_of_the_link(&link);
            Ok(())
        }));
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
