//! Tells the fake card when libmlx5 has rung a doorbell, so that the card need not poll.
//!
//! A doorbell is a store to a register, which is plain memory here. libmlx5 makes it under a spin
//! lock, whichever of its two interfaces posted the request. So the registers are looked at before
//! each such lock is released.

use std::{
    ffi::{c_int, c_void},
    os::fd::{AsRawFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

use crate::{
    kernel, nodes,
    protocol::{self, Doorbells, Request},
    sys,
};

/// Null until the process has connected. A mapping is never undone.
static DOORBELLS: AtomicPtr<Doorbells> = AtomicPtr::new(ptr::null_mut());

pub(crate) fn attach(memory: &OwnedFd) -> Result<(), c_int> {
    let len = size_of::<Doorbells>();
    let fd = memory.as_raw_fd();
    // SAFETY: a new mapping overlaps nothing.
    let mapping =
        unsafe { nodes::mmap(ptr::null_mut(), len, sys::PROT_READ_WRITE, sys::MAP_SHARED, fd, 0) };
    if mapping == sys::MAP_FAILED {
        return Err(sys::errno());
    }
    DOORBELLS.store(mapping.cast(), Ordering::Release);
    Ok(())
}

/// Clears one register that has been written, and returns the number of the QP that it names.
fn take_doorbell(doorbells: &Doorbells) -> Option<u32> {
    let contexts = doorbells.contexts.load(Ordering::Relaxed) as usize;
    for uar in &doorbells.uars[..contexts] {
        for offset in protocol::REGISTER_HALVES {
            let register = &uar[offset / 8];
            if register.load(Ordering::Relaxed) == 0 {
                continue;
            }
            // These are the first bytes of a request's control segment.
            let [.., high, middle, low, _size] = register.swap(0, Ordering::AcqRel).to_ne_bytes();
            let number = u32::from_be_bytes([0, high, middle, low]);
            if number != 0 {
                return Some(number);
            }
        }
    }
    None
}

fn tell(request: Request) {
    let errno = sys::errno();
    // Without a kernel the request is never carried out, as on a card that has gone.
    if kernel::call(request).is_ok_and(|(reply, _)| reply.action == protocol::MARK) {
        fake_card_mark();
    }
    sys::set_errno(errno);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fake_card_mark() {
    std::hint::black_box(());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_spin_unlock(lock: *mut c_void) -> c_int {
    // SAFETY: the caller keeps the contract of the C function.
    let unlock = || unsafe { next!(pthread_spin_unlock(lock: *mut c_void) -> c_int) };
    // SAFETY: the pointer is null, or to a mapping that stays and holds only atomics.
    let Some(doorbells) = (unsafe { DOORBELLS.load(Ordering::Acquire).as_ref() }) else {
        return unlock();
    };
    // The registers are emptied while the lock still keeps the next request from overwriting them.
    // The last one is told of afterwards, so that other threads do not spin while this one waits.
    let ring = |number: u32| {
        tell(Request { kind: protocol::DOORBELL, argument: number.into(), ..Request::default() });
    };
    let mut last = None;
    while let Some(number) = take_doorbell(doorbells) {
        if let Some(earlier) = last.replace(number) {
            ring(earlier);
        }
    }
    let code = unlock();
    if let Some(number) = last {
        ring(number);
    } else if doorbells.watched[protocol::watch_bucket(lock as u64)].load(Ordering::SeqCst) != 0 {
        tell(Request { kind: protocol::UNLOCKED, address: lock as u64, ..Request::default() });
    }
    code
}
