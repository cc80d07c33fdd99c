//! A live process's ledger and its traffic by peer, beside what the kernel says of it.
//!
//! ```
//! # fn main() -> pinwise::Result<()> {
//! pinwise_ops::stat::serve(pinwise::Budget::process())?; // `pinwise stat PID` now works
//!
//! let _index = pinwise::Budget::process().owner("index").charge(1 << 20)?;
//! let stat = pinwise_ops::stat::read(std::process::id())?;
//! assert_eq!(serde_json::json!(stat)["charged_bytes"], 1 << 20);
//! # Ok(()) }
//! ```

mod metrics;
mod peers;
mod refusals;
mod table;

use std::{cmp::Reverse, collections::BTreeMap, sync::Mutex};

pub(crate) use metrics::encode;
pub use metrics::prometheus;
use pinwise::{Budget, Counters, Error, OwnerReport, Result, Usage};
use pinwise_base::{sync::lock, system::ProcessStatus};
use serde::{Deserialize, Serialize};
pub use table::overview;

use crate::channel;
#[doc(inline)]
pub use crate::channel::processes;

/// The most owners in a report. The smallest of any more are summed as `(others)`.
const MAX_OWNERS: usize = 4096;
/// The characters of an owner's name that are kept.
const MAX_NAME: usize = 200;

const KIND: &str = "stat";
const OTHERS: &str = "(others)";

/// Lets this process's user and root read `budget`'s ledger, until the process ends or this is called
/// with another budget. It costs one sleeping thread and one socket.
pub fn serve(budget: &Budget) -> Result<()> {
    let budget = budget.clone();
    channel::offer(KIND, move |(): ()| Ok(Ledger::of(&budget)))
}

/// Reads one of the program's own counts.
type ReadCount = fn() -> u64;

static OWN_COUNTERS: Mutex<BTreeMap<&str, ReadCount>> = Mutex::new(BTreeMap::new());

/// Shows a count of the program's own among the process's `counters`, and as the metric
/// `pinwise_NAME_total`. A name has lower-case letters, digits and underscores.
pub fn add_counter(name: &'static str, read: fn() -> u64) -> Result<()> {
    let is_taken = Counters::default().iter().any(|(taken, _)| taken == name);
    if is_taken || !metrics::is_counter_name(name) {
        return Err(Error::invalid_input(format!("{name:?} cannot be the name of a counter")));
    }
    lock(&OWN_COUNTERS).insert(name, read);
    Ok(())
}

static SUBCOMMAND: Mutex<Option<String>> = Mutex::new(None);

/// Says what this process does, such as `nfs gateway`, for a program that has several jobs. Tables show
/// it after the process's name. Its arguments are never shown, as they may be private.
pub fn set_subcommand(subcommand: &str) {
    *lock(&SUBCOMMAND) = Some(subcommand.into());
}

/// Whether [`serve`] has been called, so that a library can leave the program's choice of budget alone.
pub fn is_served() -> bool {
    channel::is_offered(KIND)
}

/// Asks process `pid` for its ledger, and the kernel for its own figures.
pub fn read(pid: u32) -> Result<Stat> {
    let mut ledger: Ledger = channel::ask(pid, KIND, (), channel::TIMEOUT)?;
    // Root may be reading any user's process, so what it says is not taken to be well formed.
    ledger.owners = condense(ledger.owners);
    peers::tidy(&mut ledger.peers);
    refusals::tidy(&mut ledger.refused_connections);
    if let Some(subcommand) = &mut ledger.subcommand {
        shorten(subcommand);
    }
    Ok(Stat::new(pid, ledger, &ProcessStatus::of(pid)?))
}

fn shorten(name: &mut String) {
    name.truncate(name.floor_char_boundary(MAX_NAME));
}

/// One process's memory and traffic, for export: it prints as the table of `pinwise stat`, serializes as that
/// command's JSON, and gives [metrics](prometheus). A program reads its own figures from
/// [`Budget::ledger`].
#[derive(Clone, Debug, Serialize)]
pub struct Stat {
    /// Its id.
    pid: u32,
    /// Its name, as `ps` shows it.
    command: String,
    /// What the process says.
    #[serde(flatten)]
    ledger: Ledger,
    /// What the kernel says.
    #[serde(flatten)]
    kernel: KernelMemory,
}

impl Stat {
    fn new(pid: u32, ledger: Ledger, status: &ProcessStatus) -> Self {
        let kernel =
            KernelMemory { vm_pin_bytes: status.pinned(), resident_bytes: status.resident() };
        Self { pid, command: status.command().into(), ledger, kernel }
    }

    /// This process's, without the channel.
    pub(crate) fn own(budget: &Budget) -> Result<Self> {
        Ok(Self::new(std::process::id(), Ledger::of(budget), &ProcessStatus::own()?))
    }
}

/// A process's memory as the kernel counts it.
#[derive(Clone, Copy, Debug, Serialize)]
struct KernelMemory {
    /// `VmPin`: the pages that MRs, and on most cards queues, have pinned.
    vm_pin_bytes: u64,
    /// `VmRSS` plus huge pages from the system's pools.
    resident_bytes: u64,
}

/// A [`pinwise::Ledger`] as it travels, with owners of the same name summed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Ledger {
    /// What the process [says that it does](set_subcommand).
    subcommand: Option<String>,
    /// The budget's limit.
    budget_bytes: u64,
    /// The most that was ever charged at once.
    peak_bytes: u64,
    /// All owners together, with the counts of past ones.
    #[serde(flatten)]
    total: Holding,
    /// The largest first, with names cut to 200 characters. Beyond 4096, the smallest are summed as
    /// `(others)`.
    owners: Vec<Owners>,
    /// The traffic that the budget pays for.
    peers: Vec<peers::Peer>,
    refused_connections: Vec<refusals::Refusals>,
}

/// The owners of one name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Owners {
    /// Their name.
    name: String,
    /// How many they are.
    count: u64,
    /// What is set aside for them.
    reserve_bytes: u64,
    /// The most that they may hold, if each has a cap.
    cap_bytes: Option<u64>,
    /// What they hold.
    #[serde(flatten)]
    holding: Holding,
}

/// One kind of bytes in a [`Holding`].
struct Gauge {
    name: &'static str,
    meaning: &'static str,
    get: fn(&Holding) -> u64,
}

macro_rules! holding {
    ($($field:ident = $usage:ident, $meaning:literal;)*) => {
        /// A [`Usage`] and its [`Counters`].
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        struct Holding {
            $(#[doc = $meaning] $field: u64,)*
            /// How often things happened, by the names in [`Counters`].
            counters: BTreeMap<String, u64>,
        }

        impl Holding {
            const GAUGES: &[Gauge] =
                &[$(Gauge { name: stringify!($usage), meaning: $meaning, get: |held| held.$field },)*];

            fn new(usage: Usage, counters: Counters) -> Self {
                let counters = counters.iter().map(|(name, count)| (name.into(), count)).collect();
                Self { $($field: usage.$usage as u64,)* counters }
            }

            fn absorb(&mut self, other: Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
                for (name, count) in other.counters {
                    let sum = self.counters.entry(name).or_default();
                    *sum = sum.saturating_add(count);
                }
            }
        }
    };
}

holding! {
    charged_bytes = charged, "Bytes that count against the budget.";
    mapped_bytes = mapped, "Bytes that the library has mapped.";
    queues_bytes = queues, "Bytes of queues when full, by the provider's estimate.";
    other_bytes = other, "Bytes handed over and registered, and the program's own charges.";
    in_use_bytes = in_use, "Mapped bytes that are handed out as buffers.";
    huge_pages_bytes = huge_pages, "Mapped bytes in huge pages.";
    registered_bytes = registered, "Bytes known to a device, in whole pages for each registration.";
    pinned_bytes = pinned, "Registered bytes that are pinned.";
}

impl Ledger {
    fn of(budget: &Budget) -> Self {
        let ledger = budget.ledger();
        let owners = ledger.owners.into_iter().map(|owner: OwnerReport| Owners {
            name: owner.name,
            count: 1,
            reserve_bytes: owner.reserve as u64,
            cap_bytes: owner.cap.map(|cap| cap as u64),
            holding: Holding::new(owner.usage, owner.counters),
        });
        let mut total = Holding::new(ledger.total, ledger.counters);
        let own = lock(&OWN_COUNTERS).clone();
        total.counters.extend(own.into_iter().map(|(name, read)| (name.into(), read())));
        Self {
            subcommand: lock(&SUBCOMMAND).clone(),
            budget_bytes: ledger.limit as u64,
            peak_bytes: ledger.peak as u64,
            total,
            owners: condense(owners),
            peers: peers::of(budget),
            refused_connections: refusals::of(budget),
        }
    }
}

impl Owners {
    fn absorb(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.reserve_bytes = self.reserve_bytes.saturating_add(other.reserve_bytes);
        self.cap_bytes = self.cap_bytes.zip(other.cap_bytes).map(|(a, b)| a.saturating_add(b));
        self.holding.absorb(other.holding);
    }
}

/// At most [`MAX_OWNERS`] different names, the largest first.
fn condense(owners: impl IntoIterator<Item = Owners>) -> Vec<Owners> {
    let mut owners = sum_by_name(owners);
    if owners.len() > MAX_OWNERS {
        for owner in &mut owners[MAX_OWNERS - 1..] {
            owner.name = OTHERS.into();
        }
        owners = sum_by_name(owners);
    }
    owners
}

fn sum_by_name(owners: impl IntoIterator<Item = Owners>) -> Vec<Owners> {
    let mut named = BTreeMap::<String, Owners>::new();
    for mut owner in owners {
        owner.name = owner.name.chars().take(MAX_NAME).collect();
        match named.get_mut(&owner.name) {
            Some(namesake) => namesake.absorb(owner),
            None => {
                named.insert(owner.name.clone(), owner);
            }
        }
    }
    let mut owners = Vec::from_iter(named.into_values());
    owners.sort_by_key(|owner| Reverse(owner.holding.charged_bytes));
    owners
}
