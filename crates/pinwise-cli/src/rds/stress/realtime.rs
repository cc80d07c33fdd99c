//! `-R` of `rds stress`: real-time scheduling for this process's threads.

use std::io;

use pinwise::{Error, Result};
use thread_priority::{
    RealtimeThreadSchedulePolicy::RoundRobin, ThreadPriority, ThreadSchedulePolicy::Realtime,
    set_thread_priority_and_policy, thread_native_id,
};

/// Puts this thread, and those that it starts from now on, under `SCHED_RR`.
pub(super) fn enter() -> Result<()> {
    let set = set_thread_priority_and_policy(
        thread_native_id(),
        ThreadPriority::Min,
        Realtime(RoundRobin),
    );
    set.map_err(|error| {
        let cause = match error {
            thread_priority::Error::OS(errno) => io::Error::from_raw_os_error(errno),
            other => io::Error::other(other),
        };
        Error::os("cannot run at a real-time priority", cause)
            .with_help("-R needs CAP_SYS_NICE, or `ulimit -r` of at least 1")
    })
}
