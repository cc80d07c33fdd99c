//! Checks keys, moves data, and binds and invalidates windows.

use rustix::io::Errno;

use super::wqe::{Payload, Segment, Segments};
use crate::kernel::{
    Kernel, Result,
    abi::{
        mlx5::{Data, KeyContext, Syndrome, UmrControl, umr},
        verbs::access,
    },
    process::Span,
    verbs::{Key, KeyKind},
};

/// The most that is copied in one step.
const CHUNK_BYTES: u64 = 1 << 18;

/// What a window gives access to.
#[derive(Clone, Copy)]
pub(crate) struct Binding {
    /// The range of an MR. If that is deregistered, access fails.
    target: Segment,
    /// The address that a peer uses for its first byte.
    start: u64,
    access: u32,
    /// The only QP that may use it, if it is of type 2.
    qp: Option<u32>,
}

/// Memory whose key has been checked.
#[derive(Clone)]
pub(super) struct Checked {
    pub(super) span: Span,
    /// Only a region with on-demand paging may have holes.
    is_pinned: bool,
}

/// The bytes of a message, or where they are.
pub(super) enum Source {
    Bytes(Vec<u8>),
    Memory(Vec<Checked>),
}

impl Source {
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Memory(parts) => parts.iter().map(|part| part.span.len).sum(),
        }
    }
}

/// Which side of a copy could not be reached, and whether that is because its process has ended.
#[derive(Clone, Copy)]
pub(super) enum Unreachable {
    Source { has_ended: bool },
    Sink { has_ended: bool },
}

/// How far `address` is into the `len` bytes at `start`, if all `wanted` bytes are inside.
fn offset_within(start: u64, len: u64, address: u64, wanted: u64) -> Option<u64> {
    let offset = address.checked_sub(start)?;
    (offset.checked_add(wanted)? <= len).then_some(offset)
}

/// The parts of `parts` that hold `len` bytes from `offset` on.
fn within(parts: &[Checked], mut offset: u64, mut len: u64) -> Vec<Checked> {
    let mut found = Vec::new();
    for part in parts {
        let skipped = offset.min(part.span.len);
        let taken = len.min(part.span.len - skipped);
        if taken != 0 {
            found.push(Checked { span: part.span.part(skipped, taken), ..*part });
        }
        offset -= skipped;
        len -= taken;
    }
    found
}

impl Kernel {
    fn key(&self, pd: u32, key: u32) -> Option<&Key> {
        self.keys.get(key >> 8).filter(|found| found.key == key && found.pd == pd)
    }

    /// The memory of a segment, if it is within an MR of the PD that has all of `rights`.
    pub(super) fn check_region(&self, pd: u32, segment: Segment, rights: u32) -> Option<Checked> {
        let KeyKind::Region(region) = &self.key(pd, segment.key)?.kind else { return None };
        let offset = offset_within(region.iova, region.span.len, segment.address, segment.len)?;
        (region.access & rights == rights).then(|| Checked {
            span: region.span.part(offset, segment.len),
            is_pinned: region.access & access::ON_DEMAND == 0,
        })
    }

    /// The same for an access by the peer of a QP, which may also go through a window.
    pub(super) fn check_remote(&self, qp: u32, segment: Segment, right: u32) -> Option<Checked> {
        let pd = self.qps[qp].pd;
        let KeyKind::Window(window) = &self.key(pd, segment.key)?.kind else {
            return self.check_region(pd, segment, right);
        };
        let Binding { target, start, access, qp: only } = window.binding?;
        if access & right == 0 || only.is_some_and(|only| only != qp) {
            return None;
        }
        let offset = offset_within(start, target.len, segment.address, segment.len)?;
        let part = Segment { key: target.key, address: target.address + offset, len: segment.len };
        self.check_region(pd, part, 0)
    }

    pub(super) fn check_local(
        &self,
        pd: u32,
        segments: &[Segment],
        rights: u32,
    ) -> Result<Vec<Checked>, Syndrome> {
        let checked = segments.iter().map(|&segment| self.check_region(pd, segment, rights));
        checked.collect::<Option<_>>().ok_or(Syndrome::LocalProtection)
    }

    pub(super) fn gather(&self, pd: u32, payload: Payload<'_>) -> Result<Source, Syndrome> {
        match payload {
            Payload::Inline(bytes) => Ok(Source::Bytes(bytes.to_vec())),
            Payload::Segments(segments) => self.check_local(pd, &segments, 0).map(Source::Memory),
        }
    }

    /// Whether a failed access means that the process has ended.
    fn has_ended(&self, part: &Checked, errno: Errno) -> bool {
        if errno != Errno::SRCH && part.is_pinned {
            let address = part.span.address;
            self.fault(format!(
                "memory at {address:#x} was unmapped or protected while registered"
            ));
        }
        errno == Errno::SRCH
    }

    pub(super) fn load(
        &self,
        from: &Source,
        offset: u64,
        len: u64,
    ) -> Result<Vec<u8>, Unreachable> {
        let parts = match from {
            Source::Bytes(bytes) => return Ok(bytes[offset as usize..][..len as usize].to_vec()),
            Source::Memory(parts) => parts,
        };
        let mut bytes = vec![0; len as usize];
        let mut rest = &mut bytes[..];
        for part in within(parts, offset, len) {
            let filled;
            (filled, rest) = rest.split_at_mut(part.span.len as usize);
            let read = part.span.memory.read_into(part.span.address, filled);
            read.map_err(|errno| Unreachable::Source { has_ended: self.has_ended(&part, errno) })?;
        }
        Ok(bytes)
    }

    /// Copies all of `from` to the start of `to`, in order.
    pub(super) fn copy(&self, from: &Source, to: &[Checked]) -> Result<(), Unreachable> {
        let total = from.len();
        for offset in (0..total).step_by(CHUNK_BYTES as usize) {
            let len = CHUNK_BYTES.min(total - offset);
            let bytes = self.load(from, offset, len)?;
            let mut rest = &bytes[..];
            for part in within(to, offset, len) {
                let stored;
                (stored, rest) = rest.split_at(part.span.len as usize);
                let written = part.span.memory.write(part.span.address, stored);
                written.map_err(|errno| Unreachable::Sink {
                    has_ended: self.has_ended(&part, errno),
                })?;
            }
        }
        Ok(())
    }

    /// Ends the binding of a type-2 window, for the QP that bound it.
    pub(super) fn invalidate(&mut self, qp: u32, key: u32) -> Option<()> {
        self.key(self.qps[qp].pd, key)?;
        let KeyKind::Window(window) = &mut self.keys[key >> 8].kind else { return None };
        window.binding.take_if(|binding| binding.qp == Some(qp)).map(drop)
    }

    /// Carries out a UMR, by which libmlx5 binds, unbinds or invalidates the window with `key`.
    pub(super) fn change_window(
        &mut self,
        qp: u32,
        key: u32,
        mut segments: Segments<'_>,
    ) -> Result<(), Syndrome> {
        let control: UmrControl = segments.take()?;
        let context: KeyContext = segments.take()?;
        let is_freed = context.free & umr::FREE != 0;
        if is_freed && control.flags & umr::CHECK_QPN != 0 {
            return self.invalidate(qp, key).ok_or(Syndrome::Bind);
        }
        let binding = if is_freed { None } else { Some(self.binding(qp, &context, segments)?) };

        // The card goes by a key's index alone here. Its low byte is replaced.
        let index = key >> 8;
        if self.keys.get(index).is_none_or(|found| found.pd != self.qps[qp].pd) {
            return Err(Syndrome::Bind);
        }
        let Key { key, kind: KeyKind::Window(window), .. } = &mut self.keys[index] else {
            return Err(Syndrome::Bind);
        };
        let is_for_type_2 = control.flags & umr::CHECK_FREE != 0;
        if is_for_type_2 != window.is_type_2 || is_for_type_2 && window.binding.is_some() {
            return Err(Syndrome::Bind);
        }
        window.binding = binding;
        *key = index << 8 | context.qpn_mkey.get() & 0xff;
        Ok(())
    }

    fn binding(
        &self,
        qp: u32,
        context: &KeyContext,
        mut segments: Segments<'_>,
    ) -> Result<Binding, Syndrome> {
        // The segment that names the MR has the form of a data segment.
        let target = Segment::from(segments.take::<Data>()?);
        let mut granted = 0;
        let mut needed = access::MW_BIND;
        for (flag, right, needs) in [
            (umr::REMOTE_READ, access::REMOTE_READ, 0),
            (umr::REMOTE_WRITE, access::REMOTE_WRITE, access::LOCAL_WRITE),
            (umr::ATOMIC, access::REMOTE_ATOMIC, access::LOCAL_WRITE),
        ] {
            if context.access_flags & flag != 0 {
                granted |= right;
                needed |= needs;
            }
        }
        if target.len != context.len.get() {
            return Err(Syndrome::Bind);
        }
        self.check_region(self.qps[qp].pd, target, needed).ok_or(Syndrome::Bind)?;
        let only = Some(context.qpn_mkey.get() >> 8).filter(|&number| number != umr::ANY_QP);
        Ok(Binding { target, start: context.start_addr.get(), access: granted, qp: only })
    }
}
