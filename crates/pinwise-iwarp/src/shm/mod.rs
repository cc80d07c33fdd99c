//! What `shm` has in place of TCP: a pair of rings in shared memory, and a Unix socket.
//!
//! The socket carries MPA's two start-up frames, each with its sender's ring. After that it carries
//! only wake-ups, and its end tells of the peer's. This file has those uses of the socket.

pub(crate) mod address;
mod file;
mod ring;
pub(crate) mod sweep;
mod users;

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use pinwise_verbs::{Error, ErrorKind, Result};
use rustix::{
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    },
    param::page_size,
};

use self::file::Mapping;
pub(crate) use self::{
    ring::{MAX_PAYLOAD, RING_BYTES, Rings, Wants},
    users::Users,
};
use crate::socket;

/// What a connection's rings can come to take. Reading a hole in the peer's file allocates a page,
/// so that one counts too.
pub(crate) fn connection_bytes() -> usize {
    2 * ring::FILE_BYTES.next_multiple_of(page_size())
}

/// The two rings of a handshake, as far as they are known.
#[derive(Debug, Default)]
pub(crate) struct Exchange {
    own: Option<Mapping>,
    /// Our ring's descriptor, until it has been sent.
    unsent: Option<OwnedFd>,
    peer: Option<Result<Mapping>>,
}

impl Exchange {
    /// Makes our ring, which goes with the next bytes that are sent.
    pub(crate) fn offer(&mut self) -> Result<()> {
        let (own, descriptor) = Mapping::create()?;
        own.set_version();
        self.own = Some(own);
        self.unsent = Some(descriptor);
        Ok(())
    }

    pub(crate) fn send(&mut self, socket: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
        let Some(descriptor) = &self.unsent else { return socket::send(socket, bytes) };
        let descriptors = [descriptor.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let sent = net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
        self.unsent = None;
        Ok(sent)
    }

    /// Reads bytes, and maps the first ring that comes with any.
    pub(crate) fn receive(
        &mut self,
        socket: BorrowedFd<'_>,
        bytes: &mut [u8],
    ) -> Result<usize, Errno> {
        if self.peer.is_some() {
            return socket::receive(socket, bytes);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut pieces = [IoSliceMut::new(bytes)];
        let message = net::recvmsg(socket, &mut pieces, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if let Some(descriptor) = descriptor {
            let mapping = Mapping::of_peer(descriptor.as_fd());
            self.peer = Some(mapping.and_then(|peer| peer.check_version().map(|()| peer)));
        } else if message.flags.contains(ReturnFlags::CTRUNC) {
            self.peer = Some(Err(socket::failure("cannot take the peer's ring", Errno::MFILE)));
        }
        Ok(message.bytes)
    }

    /// Fails if the peer, whose start-up frame is whole, has sent no ring or a bad one. A want of
    /// this process's own is left for [`finish`](Self::finish) to report.
    pub(crate) fn check_peer(&self) -> Result<()> {
        match &self.peer {
            None => Err(Error::protocol("the peer sent no ring")),
            Some(Err(error)) if error.kind() != ErrorKind::SystemLimit => Err(error.clone()),
            Some(_) => Ok(()),
        }
    }

    /// The rings, once ours has been [offered](Self::offer) and the peer's frame is whole.
    pub(crate) fn finish(&mut self) -> Result<Rings> {
        self.check_peer()?;
        let peer = self.peer.take().expect("it has been checked")?;
        Ok(Rings::new(self.own.take().expect("ours was offered"), peer))
    }
}

/// Wakes the peer.
#[cold]
#[inline(never)]
pub(crate) fn ring_doorbell(socket: BorrowedFd<'_>) {
    // If this fails the peer has gone, which epoll reports, or it has left its socket full.
    let _ = socket::send(socket, &[0]);
}

/// Takes the wake-ups that have come. A peer that keeps the rules sends one for each wish.
pub(crate) fn clear_doorbell(socket: BorrowedFd<'_>) {
    let _ = socket::receive(socket, &mut [0; 64]);
}
