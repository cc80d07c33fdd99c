//! A device like `soft` that refuses what it is told to, and keeps its own record of what exists.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::IpAddr,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

use pinwise_base::sync::lock;
use pinwise_verbs::*;
use rustix::param::page_size;
use slab::Slab;

use crate::{
    restricted::Rules,
    wrapper::{Changes, wrap},
};

/// What the device is told to refuse, and its record.
#[derive(Debug, Default)]
pub struct State {
    /// Of 256 registrations, windows and queues, about this many are refused.
    pub failure_rate: u8,
    /// Decides which.
    pub seed: u64,
    /// Regions beyond this many are refused.
    pub max_regions: Option<usize>,
    /// Deeper send queues are refused.
    pub max_send_depth: Option<u32>,
    /// Deregistering fails.
    pub keeps_regions: bool,
    /// A device that is made from now on has these features beside `soft`'s. With
    /// [`Features::UNBOUNDED_WINDOWS`] a window opens its whole region, as on rxe.
    pub extra_features: Features,
    /// And it lacks these.
    pub missing_features: Features,
    /// Every window is given this key, as when a card's keys come round again. It stands for the
    /// real key of the latest binding.
    pub repeated_key: Option<u32>,
    /// Its one GID, so that a set of such devices can tell which has an address.
    pub address: Option<IpAddr>,
    /// The whole device has failed.
    pub breakdown: Option<Breakdown>,
    /// What silently goes wrong with requests that it accepts.
    pub damage: Option<Damage>,

    /// How often it has refused.
    pub refusals: usize,
    /// Whole pages, and the peers' rights to the exact bytes.
    pub regions: Slab<(Range<usize>, Range<usize>, Access)>,
    /// The most distinct bytes that were ever registered at once.
    pub peak: usize,
    /// The windows that exist.
    pub windows: usize,
    /// The addresses that the latest binding of a window opened.
    pub latest_window: Range<usize>,
    /// The real key of that binding.
    latest_key: u32,
    /// The queues that exist.
    pub queues: usize,
    /// The most requests that were ever in one send queue.
    pub fullest: usize,
}

/// How a device that has failed shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breakdown {
    /// Each engine reports [`DeviceEvent::Fatal`] once.
    Announced,
    /// Making progress fails with `EIO`.
    Silent,
}

/// A fault of a data path, which no call reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Each write lands one byte further on.
    ShiftsWrites,
    /// Nothing that is posted to a send queue runs or completes.
    LosesRequests,
}

impl State {
    pub(crate) fn allow(&mut self, what: &str, has_room: bool) -> Result<()> {
        // A linear congruential generator, whose high bits are the good ones. A seed repeats a run.
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if has_room && (self.seed >> 56) as u8 >= self.failure_rate {
            return Ok(());
        }
        self.refusals += 1;
        let cause = io::Error::from_raw_os_error(libc::ENOMEM);
        Err(Error::os(format_args!("cannot make {what}"), cause).with_kind(ErrorKind::DeviceLimit))
    }

    /// As the kernel counts pinned pages: once for each registration.
    pub fn registered(&self) -> usize {
        self.regions.iter().map(|(_, (pages, ..))| pages.len()).sum()
    }

    fn distinct(&self) -> usize {
        let mut all: Vec<_> = self.regions.iter().map(|(_, (pages, ..))| pages.clone()).collect();
        all.sort_by_key(|pages| pages.start);
        let mut sum = 0;
        let mut end = 0;
        for pages in all {
            // Pages below `end` were counted with an earlier region.
            sum += (pages.start.max(end)..pages.end).len();
            end = end.max(pages.end);
        }
        sum
    }

    pub(crate) fn allow_region(&mut self) -> Result<()> {
        self.allow("a region", self.max_regions.is_none_or(|most| self.regions.len() < most))
    }

    /// Returns the index of its record.
    pub(crate) fn add_region(&mut self, source: Source<'_>, len: usize, access: Access) -> usize {
        let Source::Address { start, .. } = source else { panic!("the model uses no dma-buf") };
        let bytes = start.addr().get()..start.addr().get() + len;
        let page = page_size();
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let index = self.regions.insert((pages, bytes, access));
        self.peak = self.peak.max(self.distinct());
        index
    }

    pub(crate) fn remove_region(&mut self, index: usize) {
        let (pages, ..) = self.regions.remove(index);
        let start = std::ptr::without_provenance_mut(pages.start);
        // SAFETY: this changes nothing, and fails where nothing is mapped.
        let status = unsafe { libc::msync(start, pages.len(), libc::MS_ASYNC) };
        assert_eq!(status, 0, "memory was unmapped while it was registered");
    }

    /// Notes what a binding to the region of this index opens, and widens it if windows are unbounded.
    pub(crate) fn open_window(&mut self, region: usize, binding: &mut Binding<'_>) {
        let (_, bytes, _) = &self.regions[region];
        if self.extra_features.contains(Features::UNBOUNDED_WINDOWS) && binding.len > 0 {
            binding.offset = 0;
            binding.len = bytes.len() as u64;
        }
        let start = bytes.start + binding.offset as usize;
        self.latest_window = start..start + binding.len as usize;
    }

    /// The key that stands for a new binding's real one.
    pub(crate) fn give_key(&mut self, real: u32) -> u32 {
        self.latest_key = real;
        self.repeated_key.unwrap_or(real)
    }

    /// What `soft` is given in place of these requests.
    pub(crate) fn alter(&self, requests: &[SendRequest]) -> Vec<SendRequest> {
        if self.damage == Some(Damage::LosesRequests) {
            return Vec::new();
        }
        let mut altered = requests.to_vec();
        for request in &mut altered {
            if let Op::SendInvalidate(key)
            | Op::LocalInvalidate(key)
            | Op::Read(Target { key, .. })
            | Op::Write(Target { key, .. }) = &mut request.op
                && Some(*key) == self.repeated_key
            {
                *key = self.latest_key;
            }
            if let Op::Write(target) = &mut request.op
                && self.damage == Some(Damage::ShiftsWrites)
            {
                target.address += 1;
            }
        }
        altered
    }

    pub(crate) fn alter_completion(&self, completion: &mut Completion) {
        if let Extra::Invalidated(key) = &mut completion.extra {
            *key = self.repeated_key.unwrap_or(*key);
        }
    }
}

/// The controls of a faulty device. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<State>>);

impl Faults {
    /// Locks them.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// A device that states `max_queue_depth`, whatever it then grants.
    pub fn device(&self, max_queue_depth: u32) -> Arc<dyn Device> {
        let inner = pinwise_iwarp::open().unwrap();
        let mut rules = Rules::new(&*inner, &[]);
        rules.capabilities.max_queue_depth = max_queue_depth;
        rules.capabilities.features |= self.state().extra_features;
        rules.capabilities.features.set(self.state().missing_features, false);
        wrap(inner, Changes { rules, faults: Some(self.clone()) })
    }
}

/// A send queue's slots, which are free again once a completion at or after them is polled.
#[derive(Debug)]
struct SendQueue {
    number: u32,
    depth: u32,
    ids: VecDeque<u64>,
}

/// The send queues of one engine.
#[derive(Debug, Default)]
pub(crate) struct SendQueues(HashMap<QpId, SendQueue>);

impl SendQueues {
    pub(crate) fn add(&mut self, qp: &Qp, depth: u32) {
        self.0.insert(qp.id, SendQueue { number: qp.number, depth, ids: VecDeque::new() });
    }

    pub(crate) fn remove(&mut self, qp: QpId) {
        self.0.remove(&qp);
    }

    pub(crate) fn occupy(
        &mut self,
        state: &mut State,
        qp: QpId,
        ids: impl IntoIterator<Item = u64>,
    ) {
        let queue = self.0.get_mut(&qp).unwrap();
        queue.ids.extend(ids);
        assert!(queue.ids.len() <= queue.depth as usize, "a send queue was overrun");
        state.fullest = state.fullest.max(queue.ids.len());
    }

    pub(crate) fn complete(&mut self, completion: &Completion) {
        let queue = self.0.values_mut().find(|queue| queue.number == completion.qp_number);
        if let Some(SendQueue { ids, .. }) = queue
            && let Some(last) = ids.iter().position(|&id| id == completion.id)
        {
            ids.drain(..=last);
        }
    }
}
