//! One command on its way through the kernel and the driver.
//!
//! A command and its response each have a part that all drivers share, and then the driver's own.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    kernel::{
        Answer, Result,
        abi::verbs::{EXTENDED, ExtendedHeader, Header},
        process::Memory,
    },
    protocol::{self, Reply},
};

/// The start of `bytes` as a `T`. What an older library does not send is zero.
pub(crate) fn prefix<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let len = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    value
}

pub(crate) struct Call<'a> {
    pub(crate) command: u32,
    /// The bytes of the shared parts of an extended command and of its response.
    extended: Option<(usize, usize)>,
    input: &'a [u8],
    /// Where the driver's part of `input` starts.
    driver_start: usize,
    response_address: u64,
    response_len: usize,
    response: Vec<u8>,
    driver_response: Vec<u8>,
    /// A descriptor whose number is the first field of the response.
    file: Option<OwnedFd>,
}

impl<'a> Call<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (header, mut input) = Header::read_from_prefix(bytes).map_err(|_| Errno::INVAL)?;
        let in_words = usize::from(header.in_words);
        let out_words = usize::from(header.out_words);
        let mut extended = None;
        let mut response_address = 0;
        let mut response_len = 4 * out_words;
        if header.command & EXTENDED != 0 {
            let more;
            (more, input) = ExtendedHeader::read_from_prefix(input).map_err(|_| Errno::INVAL)?;
            if input.len() != 8 * (in_words + usize::from(more.provider_in_words)) {
                return Err(Errno::INVAL);
            }
            extended = Some((8 * in_words, 8 * out_words));
            response_address = more.response;
            response_len = 8 * (out_words + usize::from(more.provider_out_words));
        } else if out_words != 0 {
            (response_address, input) = u64::read_from_prefix(input).map_err(|_| Errno::INVAL)?;
        }
        Ok(Self {
            command: header.command & !EXTENDED,
            extended,
            input,
            driver_start: extended.map_or(0, |(len, _)| len),
            response_address,
            response_len,
            response: Vec::new(),
            driver_response: Vec::new(),
            file: None,
        })
    }

    /// The shared part of the command.
    pub(super) fn request<T: FromBytes + IntoBytes>(&mut self) -> T {
        if self.extended.is_none() {
            self.driver_start = size_of::<T>().min(self.input.len());
        }
        prefix(&self.input[..self.driver_start])
    }

    pub(crate) fn driver_request<T: FromBytes + IntoBytes>(&self) -> T {
        prefix(&self.input[self.driver_start..])
    }

    /// The room for the shared part of the response, if the command is an extended one.
    pub(super) fn extended_response_len(&self) -> Option<usize> {
        self.extended.map(|(_, len)| len)
    }

    pub(super) fn respond(&mut self, response: impl Immutable + IntoBytes) {
        self.response = response.as_bytes().to_vec();
    }

    pub(crate) fn driver_respond(&mut self, response: impl Immutable + IntoBytes) {
        self.driver_response = response.as_bytes().to_vec();
    }

    pub(super) fn install(&mut self, file: OwnedFd) {
        self.file = Some(file);
    }

    /// Writes the response, within the room that the library gave for it.
    pub(super) fn finish(mut self, memory: &Memory) -> Result<Answer> {
        if let Some(len) = self.extended_response_len() {
            self.response.resize(len, 0);
        }
        self.response.append(&mut self.driver_response);
        self.response.resize(self.response_len, 0);
        memory.write(self.response_address, &self.response)?;
        let action = if self.file.is_some() { protocol::INSTALL } else { 0 };
        let reply = Reply { action, address: self.response_address, ..Reply::default() };
        Ok(Answer { reply, file: self.file })
    }
}
