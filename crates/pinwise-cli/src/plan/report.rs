//! What every profile of `pinwise plan` shares: its options, and predicting, trying and showing the
//! plan.

use std::{fmt::Display, process::ExitCode};

use pinwise::{Device, Result};
use pinwise_ops::plan::{self, Plan, Profile};
use serde::Serialize;

use crate::{number::count, output::show};

/// The options of every profile.
#[derive(Debug, clap::Args)]
pub(super) struct Common {
    /// The connections of one process
    #[arg(short, long, global = true, value_name = "N", value_parser = count, default_value = "1")]
    pub connections: u32,
    /// The device [default: the first; `soft` only if there is no other]
    #[arg(short, long, global = true, value_name = "NAME", display_order = 900)]
    pub device: Option<String>,
    /// Also make the queues and buffers for real, and show what they took
    #[arg(long = "try", global = true, display_order = 899)]
    pub try_out: bool,
    /// Print JSON in place of the table
    #[arg(long, global = true, display_order = 901)]
    pub json: bool,
}

/// `make` sizes the profile for a device and its budget.
pub(super) fn report<P: Profile>(
    make: impl Fn(&Device) -> Result<P>,
    common: &Common,
) -> Result<ExitCode> {
    report_as(make, common, |plan, _| plan)
}

/// Shows what `extend` makes of the plan, even if its trial fails.
pub(super) fn report_as<P: Profile, R: Display + Serialize>(
    make: impl Fn(&Device) -> Result<P>,
    common: &Common,
    extend: impl FnOnce(Plan, &P) -> R,
) -> Result<ExitCode> {
    let device = crate::devices::open(common.device.as_deref())?;
    let profile = make(&device)?;
    let mut plan = plan::predict(&device, &profile, common.connections as usize)?;
    plan.allow_for_growth(&device, make);
    let trial = common.try_out.then(|| plan.try_out(&device)).transpose();
    let status = ExitCode::from(u8::from(!plan.fits));
    show(&extend(plan, &profile), common.json);
    trial.map(|_| status)
}
