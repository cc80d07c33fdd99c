//! The traits of protection domains (PD), memory regions (MR) and memory windows (MW). The library
//! frees memory on the strength of their promises. This module only declares them.

use std::{any::Any, fmt, os::fd::BorrowedFd, ptr::NonNull};

use crate::{Error, ErrorKind, Result, flags::flags};

flags! {
    /// What peers may do with a range of memory (the remote bits of `ibv_access_flags`).
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u8 {
        /// Read it (`IBV_ACCESS_REMOTE_READ`).
        #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
        const READ = 1 << 0;
        /// Write it (`IBV_ACCESS_REMOTE_WRITE`).
        #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
        const WRITE = 1 << 1;
        /// Run atomics on it (`IBV_ACCESS_REMOTE_ATOMIC`).
        #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
        const ATOMIC = 1 << 2;
    }
}

impl Access {
    /// Reads, writes and atomics.
    pub const fn all() -> Self {
        Self::READ.union(Self::WRITE).union(Self::ATOMIC)
    }
}

/// The attributes of an MR: the access flags and IOVA of `ibv_reg_mr_iova`.
#[doc(alias("MR", "ibv_reg_mr_iova"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RegionOptions {
    /// What peers may do with the region's own key.
    pub access: Access,
    /// The device only reads it, so it may be read-only memory. Excludes remote writes and atomics.
    pub read_only: bool,
    /// Windows may be bound to it.
    pub bindable: bool,
    /// The device may reorder its writes. A hint, dropped where the device or library lacks it.
    pub relaxed_ordering: bool,
    /// Pages are faulted in on use. Needs [`ON_DEMAND_PAGING`](crate::Features::ON_DEMAND_PAGING).
    pub on_demand: bool,
    /// The address by which peers name its first byte, at the same offset in a page as that byte.
    /// Needs [`CHOSEN_ADDRESS`](crate::Features::CHOSEN_ADDRESS).
    pub address: Option<u64>,
}

/// The memory behind a region.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// A range of this process's address space.
    Address {
        /// Its first byte.
        start: NonNull<u8>,
        /// False for memory that only a card can reach, such as a GPU's. A provider that moves
        /// bytes with the processor refuses that.
        host_accessible: bool,
    },
    /// A range of a dma-buf. The region keeps its own reference to it.
    DmaBuf {
        /// The dma-buf.
        fd: BorrowedFd<'a>,
        /// Where the range starts in it.
        offset: u64,
    },
}

/// How requests name an MR's bytes: its lkey and rkey, with their addresses.
#[doc(alias = "lkey", alias = "rkey", alias = "STag")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionKeys {
    /// For [`Segment::key`](crate::Segment::key).
    pub local_key: u32,
    /// The [`Segment::address`](crate::Segment::address) of its first byte.
    pub local_address: u64,
    /// For a peer's [`Target::key`](crate::Target::key).
    pub remote_key: u32,
    /// A peer's [`Target::address`](crate::Target::address) of its first byte.
    pub remote_address: u64,
}

/// A charge to the budget, which ends when this is dropped.
pub type Receipt = Box<dyn Any + Send + Sync>;

/// Charges the budget for so many bytes of a provider's own.
pub type Pay<'a> = &'a dyn Fn(usize) -> Result<Receipt>;

/// A protection domain (PD): the scope within which keys work.
///
/// # Safety
///
/// A peer reaches a region's bytes only through a live key of this domain, within that key's
/// bounds and rights, and on a queue pair of this domain. With
/// [`UNBOUNDED_WINDOWS`](crate::Features::UNBOUNDED_WINDOWS), a window's key has its region's
/// bounds. Regions and windows keep alive whatever they need of the domain.
#[doc(alias = "PD", alias = "ibv_pd")]
pub unsafe trait Domain: Any + fmt::Debug + Send + Sync {
    /// Registers `len` bytes, at least 1 (`ibv_reg_mr`).
    ///
    /// # Safety
    ///
    /// The memory stays mapped (and writable, unless `read_only`) until [`Region::deregister`] has
    /// succeeded. While a peer holds a right to it, no Rust reference to it exists.
    #[doc(alias = "ibv_reg_mr")]
    unsafe fn register(
        &self,
        source: Source<'_>,
        len: usize,
        options: &RegionOptions,
    ) -> Result<Box<dyn Region>>;

    /// Registers `len` bytes of a GPU's memory, to be copied through host memory that `pay` is asked
    /// for. Only a device with [`HOST_PROGRESS`](crate::Features::HOST_PROGRESS) does that.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until [`Region::deregister`] has succeeded.
    unsafe fn register_staged(
        &self,
        _address: u64,
        _len: usize,
        _options: &RegionOptions,
        _pay: Pay<'_>,
    ) -> Result<Box<dyn Region>> {
        Err(Error::new(ErrorKind::Unsupported, "the device does not stage a GPU's memory"))
    }

    /// Makes an MW that is bound to nothing (`ibv_alloc_mw`). See
    /// [`Engine::bind`](crate::Engine::bind).
    #[doc(alias = "ibv_alloc_mw")]
    fn create_window(&self, kind: WindowKind) -> Result<Box<dyn Window>>;
}

/// A memory region (MR). Dropping it deregisters it, with no word of a failure.
///
/// # Safety
///
/// Once [`deregister`](Self::deregister) has returned `Ok`, on any thread, no peer reads or writes
/// the memory through it, even in the middle of a message.
#[doc(alias = "MR", alias = "ibv_mr")]
pub unsafe trait Region: Any + fmt::Debug + Send + Sync {
    /// Its keys and addresses.
    fn keys(&self) -> RegionKeys;

    /// Ends the registration (`ibv_dereg_mr`). While a window is bound to it, a device either
    /// refuses, and then the memory must stay, or leaves the window open to nothing. After one
    /// success, further calls do nothing.
    #[doc(alias = "ibv_dereg_mr")]
    fn deregister(&mut self) -> Result<()>;
}

/// The two kinds of memory window (`ibv_mw_type`).
#[doc(alias = "ibv_mw_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WindowKind {
    /// Works on every queue pair of its domain. Binding again, to an empty range if need be,
    /// revokes its last key. It cannot be invalidated.
    Type1,
    /// Works on the queue pair that bound it, and must be invalidated, by either end, before it is
    /// bound again.
    Type2,
}

/// A memory window (MW): an rkey whose range and rights are set by a posted request. Dropping it
/// deallocates it, with no word of a failure.
///
/// # Safety
///
/// Once [`deallocate`](Self::deallocate) has returned `Ok`, or an invalidation or new binding has
/// completed, no peer reaches memory through its former key.
#[doc(alias = "MW", alias = "ibv_mw")]
pub unsafe trait Window: Any + fmt::Debug + Send + Sync {
    /// Its kind.
    fn kind(&self) -> WindowKind;

    /// Unbinds and frees it (`ibv_dealloc_mw`). After one success, further calls do nothing.
    #[doc(alias = "ibv_dealloc_mw")]
    fn deallocate(&mut self) -> Result<()>;
}

/// What a window is to be bound to (`ibv_mw_bind_info`).
#[doc(alias = "ibv_mw_bind_info")]
#[derive(Clone, Copy, Debug)]
pub struct Binding<'a> {
    /// A [`bindable`](RegionOptions::bindable) region of the window's domain.
    pub region: &'a dyn Region,
    /// Where the range starts in the region. Peers name that byte by the region's
    /// [`remote_address`](RegionKeys::remote_address) plus this.
    pub offset: u64,
    /// The range's length; 0 unbinds a type-1 window.
    pub len: u64,
    /// What peers may do with it.
    pub access: Access,
}
