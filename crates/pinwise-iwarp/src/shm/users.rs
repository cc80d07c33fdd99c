//! Which users an `shm` device talks to. Both ends of a connection ask the kernel who the other is.

use std::{env, fs, os::fd::BorrowedFd};

use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::User,
};
use pinwise_verbs::{Error, ErrorKind, Result};
use rustix::process::geteuid;

/// The variable that names further users.
const VARIABLE: &str = "PINWISE_SHM_USERS";

/// The users that are admitted besides the process's own.
#[derive(Clone, Debug, Default)]
pub(crate) struct Users {
    everyone: bool,
    ids: Vec<u32>,
}

impl Users {
    pub(crate) fn from_environment() -> Result<Self> {
        let list = env::var_os(VARIABLE).unwrap_or_default();
        Self::parse(&list.to_string_lossy()).map_err(|error| error.context(VARIABLE))
    }

    /// Reads names and ids with commas between them. `*` stands for every user.
    pub(crate) fn parse(list: &str) -> Result<Self> {
        let mut users = Self::default();
        for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            if word == "*" {
                users.everyone = true;
            } else if let Ok(id) = word.parse() {
                users.ids.push(id);
            } else {
                let user = User::from_name(word).map_err(|cause| {
                    Error::os(format_args!("cannot look up the user {word:?}"), cause)
                })?;
                let unknown = || Error::invalid_input(format!("there is no user named {word:?}"));
                users.ids.push(user.ok_or_else(unknown)?.uid.as_raw());
            }
        }
        Ok(users)
    }

    /// Checks the other end of a connected Unix socket, and returns its user's id.
    pub(super) fn admit(&self, socket: BorrowedFd<'_>) -> Result<u32> {
        // A peer in another PID namespace has the process id 0, which rustix's type cannot hold.
        let credentials = getsockopt(&socket, PeerCredentials)
            .map_err(|cause| Error::os("cannot find the peer's user", cause))?;
        let id = credentials.uid();
        let is_named = id == geteuid().as_raw() || self.ids.contains(&id);
        if self.everyone || is_named && !may_be_anyone(id) {
            return Ok(id);
        }
        let message = format!("the peer runs as user {id}, whom this end does not admit on shm");
        Err(Error::new(ErrorKind::Rejected, message)
            .with_help(format!("at each end, name the other's user in {VARIABLE}")))
    }
}

/// Whether this is the id that the kernel shows for every user whom our user namespace does not map.
fn may_be_anyone(id: u32) -> bool {
    const USUAL: u32 = 65534;
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid");
    let overflow = overflow.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(USUAL);
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    id == overflow && !fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_go_by_name_or_id() {
        let users = Users::parse(" root, 1234 ,").unwrap();
        assert_eq!((users.everyone, users.ids), (false, vec![0, 1234]));
        assert!(Users::parse("*").unwrap().everyone);
        assert_eq!(Users::parse("no such user").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
