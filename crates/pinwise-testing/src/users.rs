//! Acting as two users in one test, which takes root.

use std::{env, io::Write, thread};

use rustix::{
    process::{Uid, geteuid},
    thread::set_thread_res_uid,
};

/// The id of a user who owns nothing.
pub const STRANGER: u32 = 54321;

/// Runs `act` on a thread of [`STRANGER`]'s. Threads that it starts are that user's too.
pub fn as_stranger<T: Send>(act: impl FnOnce() -> T + Send) -> T {
    let run = || {
        let user = Uid::from_raw(STRANGER);
        set_thread_res_uid(user, user, user).unwrap();
        act()
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Whether a test with two users must be skipped, which it then says.
pub fn lacks_root() -> bool {
    let lacks = !geteuid().is_root();
    if lacks {
        assert!(env::var_os("PINWISE_REQUIRE_TESTS").is_none(), "it needs root");
        let _ = writeln!(
            std::io::stderr(),
            "skipped: it needs root, to act as two users or containers"
        );
    }
    lacks
}
