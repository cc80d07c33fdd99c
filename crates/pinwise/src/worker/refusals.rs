//! Why a work request is refused, in words. None of this is on the hot path.

use std::sync::LazyLock;

use super::{
    connection::{Conn, State},
    request::Opcode,
};
use crate::{ByteSize, Device, Error, ErrorKind};

impl Conn {
    /// Refuses a request for want of room, and notes that `Writable` is owed.
    #[cold]
    pub(super) fn refuse_for_room(&mut self) -> Error {
        self.owes_writable = true;
        queue_full()
    }
}

/// A full queue is part of the steady state, so reporting it allocates nothing.
pub(super) fn queue_full() -> Error {
    static FULL: LazyLock<Error> = LazyLock::new(|| {
        Error::new(ErrorKind::QueueFull, "cannot post: the queue is at its depth")
            .with_help("wait for completions, or make the queue deeper")
    });
    FULL.clone()
}

#[cold]
pub(super) fn cannot_post(opcode: Opcode, why: &str) -> Error {
    Error::invalid_input(format!("cannot post the {opcode}: {why}"))
}

#[cold]
pub(super) fn not_allowed(conn: &Conn, opcode: Opcode, device: &Device) -> Error {
    match (&conn.state, opcode.lacks(device.capabilities().features, conn.cold.service)) {
        (State::Closed(cause), _) => {
            cause.clone().context(format_args!("cannot post the {opcode}"))
        }
        (_, Some(feature)) => {
            cannot_post(opcode, &format!("{} does not support {feature}", device.name()))
                .with_kind(ErrorKind::Unsupported)
        }
        (_, None) => cannot_post(opcode, "the connection is not up yet")
            .with_help("wait for `Event::Connected`, or call `wait_connected`"),
    }
}

#[cold]
pub(super) fn cannot_receive(conn: &Conn) -> Error {
    match &conn.state {
        State::Closed(cause) => cause.clone().context("cannot post the receive"),
        _ if conn.receive_depth == 0 => {
            cannot_post(Opcode::Receive, "the connection has no receive queue")
        }
        _ => queue_full(),
    }
}

#[cold]
pub(super) fn unpaged(opcode: Opcode) -> Error {
    cannot_post(opcode, "the device has no on-demand paging for it on this kind of queue")
        .with_kind(ErrorKind::Unsupported)
        .with_help("register the memory without on-demand paging")
}

#[cold]
pub(super) fn too_long(opcode: Opcode, len: usize, limit: usize) -> Error {
    let why = format!("it has {len} bytes, and the device allows {}", ByteSize::from(limit));
    cannot_post(opcode, &why).with_kind(ErrorKind::DeviceLimit).with_help("split the message")
}

#[cold]
pub(super) fn beyond_remote(opcode: Opcode, len: usize, remote_len: usize) -> Error {
    cannot_post(opcode, &format!("it has {len} bytes, and the remote range {remote_len}"))
}

#[cold]
pub(super) fn too_many_segments(opcode: Opcode, segments: usize, limit: u32) -> Error {
    cannot_post(opcode, &format!("it has {segments} pieces, and the queue takes {limit}"))
        .with_help("raise `send_segments` or `receive_segments` in the `ConnectionConfig`")
}

#[cold]
pub(super) fn unregistered(opcode: Opcode, len: usize, inline: usize) -> Error {
    let mut why = String::from("its memory is not registered with the connection's domain");
    if opcode == Opcode::Receive {
        why += ", or takes no receives there: it has a chosen address, or is a GPU's and \
                MLX5_SCATTER_TO_CQE=0 is not in the environment";
    } else if !opcode.fetches() {
        why += &format!(", and its {len} bytes exceed the {inline} that can go inline");
    }
    cannot_post(opcode, &why)
        .with_help("take it from a registered arena, or call `Buffer::register`")
}
