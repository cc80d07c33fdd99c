//! Keeping a `fork` from taking pinned pages away from the process.
//!
//! A kernel without copy-on-fork shares pinned private pages with the child. The parent's next
//! store then moves it to a copy, while the device goes on using the old page. libibverbs prevents
//! that by leaving MRs and queues out of every child, if it is asked before the first of them is
//! made.

use std::{ffi::c_int, sync::Mutex};

use pinwise_base::sync::lock;
use pinwise_verbs::{Error, Result};

use crate::sys::{
    check,
    verbs::{IBV_FORK_DISABLED, Verbs},
};

/// Turns libibverbs' protection on, unless the kernel needs none.
pub(crate) fn protect(verbs: &Verbs) -> Result<()> {
    // `ibv_fork_init` takes no lock of its own.
    static CALLING: Mutex<()> = Mutex::new(());
    let _calling = lock(&CALLING);
    // SAFETY: neither function takes an argument, and pinwise calls them one thread at a time.
    unsafe {
        let status = verbs.ibv_is_fork_initialized.map(|status| status());
        protect_unless_safe(status, || (verbs.ibv_fork_init)())
    }
}

/// Old releases give no `status`, and so cannot tell that a kernel is safe.
fn protect_unless_safe(status: Option<c_int>, fork_init: impl FnOnce() -> c_int) -> Result<()> {
    if status.is_some_and(|status| status != IBV_FORK_DISABLED) {
        return Ok(());
    }
    check(fork_init()).map_err(|cause| {
        Error::os("cannot protect registered memory from `fork`, as this kernel needs", cause)
            .with_help(
                "if another library of this process uses libibverbs first, set RDMAV_FORK_SAFE=1",
            )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const IBV_FORK_ENABLED: c_int = 1;
    const IBV_FORK_UNNEEDED: c_int = 2;

    #[test]
    fn protection_is_turned_on_unless_the_kernel_is_known_to_be_safe() {
        for (status, is_needed) in [
            (None, true),
            (Some(IBV_FORK_DISABLED), true),
            (Some(IBV_FORK_ENABLED), false),
            (Some(IBV_FORK_UNNEEDED), false),
        ] {
            let mut was_called = false;
            let fork_init = || {
                was_called = true;
                0
            };
            protect_unless_safe(status, fork_init).unwrap();
            assert_eq!(was_called, is_needed, "{status:?}");
        }
    }

    #[test]
    fn protection_that_comes_too_late_is_an_error() {
        let error = protect_unless_safe(None, || libc::EINVAL).unwrap_err();
        assert!(error.help().is_some_and(|help| help.contains("RDMAV_FORK_SAFE")), "{error:?}");
    }
}
