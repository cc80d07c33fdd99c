//! What a device with some [`Profile`]s states of itself, and the checks that hold its users to that.

use std::{
    collections::HashMap,
    io::{self, Write},
    ops::Range,
    sync::Mutex,
};

use pinwise_base::sync::lock;
use pinwise_verbs::*;

use super::Profile;

/// Ends the process unless a rule of the card `holds`.
fn enforce(holds: bool, breach: &str) {
    if !holds {
        // Past the capture of a test's output.
        let _ = writeln!(io::stderr(), "the restricted card was given {breach}");
        std::process::abort();
    }
}

fn restrict(capabilities: &mut Capabilities, profile: Profile) {
    let features = &mut capabilities.features;
    match profile {
        Profile::NoWindows => {
            let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
            features.set(windows | Features::UNBOUNDED_WINDOWS, false);
        }
        Profile::Type1Only => features.set(Features::WINDOWS_TYPE_2, false),
        Profile::NoInvalidation => features.set(Features::SEND_INVALIDATE, false),
        Profile::OneSegment => {
            capabilities.max_segments = 1;
            capabilities.max_receive_segments = 1;
            capabilities.max_read_segments = 1;
            capabilities.max_shared_segments = 1;
        }
        Profile::NoSharedReceives => {
            features.set(Features::SHARED_RECEIVES | Features::LOSES_SHARED_RECEIVES, false);
            capabilities.max_shared_receives = 0;
            capabilities.max_shared_segments = 0;
        }
        Profile::LostSharedReceives => *features |= Features::LOSES_SHARED_RECEIVES,
        Profile::WritableReadTargets => *features |= Features::READS_NEED_REMOTE_WRITE,
    }
}

#[derive(Debug)]
pub(crate) struct Rules {
    name: String,
    pub capabilities: Capabilities,
    pub states_queue_bytes: bool,
    /// Whether the wrapper is to swallow the completions of flushed shared receives.
    pub loses_shared_receives: bool,
    /// The addresses of the MRs that allow remote writes, by lkey.
    writable: Mutex<HashMap<u32, Range<u64>>>,
}

impl Rules {
    pub(crate) fn new(device: &dyn Device, profiles: &[Profile]) -> Self {
        let mut capabilities = device.capabilities().clone();
        for &profile in profiles {
            restrict(&mut capabilities, profile);
        }
        Self {
            name: device.info().name.clone(),
            capabilities,
            states_queue_bytes: true,
            loses_shared_receives: profiles.contains(&Profile::LostSharedReceives),
            writable: Mutex::default(),
        }
    }

    pub(crate) fn add_writable(&self, keys: RegionKeys, len: usize) {
        let addresses = keys.local_address..keys.local_address + len as u64;
        lock(&self.writable).insert(keys.local_key, addresses);
    }

    pub(crate) fn remove_writable(&self, keys: RegionKeys) {
        lock(&self.writable).remove(&keys.local_key);
    }

    pub(crate) fn allow_window(&self, kind: WindowKind) -> Result<()> {
        let (feature, number) = match kind {
            WindowKind::Type1 => (Features::WINDOWS_TYPE_1, 1),
            WindowKind::Type2 => (Features::WINDOWS_TYPE_2, 2),
        };
        if !self.capabilities.features.contains(feature) {
            let message = format!("the card does not support type-{number} memory windows");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    pub(crate) fn allow_segments(&self, asked: u32, most: u32) -> Result<()> {
        if asked <= most {
            return Ok(());
        }
        let message = format!("cannot have {asked} segments: {} allows at most {most}", self.name);
        Err(Error::new(ErrorKind::DeviceLimit, message))
    }

    pub(crate) fn check_sends(&self, requests: &[SendRequest], mut segments: &[Segment]) {
        for request in requests {
            let own = segments.split_off(..usize::from(request.segments)).unwrap();
            self.check_send(request.op, own);
        }
    }

    fn check_send(&self, op: Op, segments: &[Segment]) {
        let has = |feature| self.capabilities.features.contains(feature);
        enforce(segments.len() <= self.capabilities.max_segments as usize, "too many segments");
        match op {
            Op::SendInvalidate(_) => {
                enforce(has(Features::SEND_INVALIDATE), "an invalidating Send")
            }
            Op::LocalInvalidate(_) => enforce(has(Features::WINDOWS_TYPE_2), "an invalidation"),
            Op::Read(_) if has(Features::READS_NEED_REMOTE_WRITE) => {
                let writable = lock(&self.writable);
                for &Segment { address, len, key } in segments {
                    let covers = |region: &Range<u64>| {
                        region.start <= address && address + u64::from(len) <= region.end
                    };
                    let is_writable = writable.get(&key).is_some_and(covers);
                    enforce(is_writable, "a read whose target does not allow remote writes");
                }
            }
            _ => {}
        }
    }

    pub(crate) fn check_receives(&self, requests: &[RecvRequest]) {
        let most = self.capabilities.max_segments;
        enforce(requests.iter().all(|it| u32::from(it.segments) <= most), "too many segments");
    }
}
