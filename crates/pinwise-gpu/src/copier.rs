//! Asynchronous copies between GPUs and one buffer of pinned host memory.

use std::ptr::{self, NonNull};

use pinwise_base::{ByteSize, Result};

use crate::{Gpu, driver::HOST_PORTABLE, gpu::Stream};

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the buffer to the GPU.
    ToDevice,
    /// From the GPU to the buffer.
    ToHost,
}

/// One copy of a [`Copier`].
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The GPU.
    pub gpu: Gpu,
    /// Where the bytes are on it.
    pub address: u64,
    /// Where they are in the buffer.
    pub offset: usize,
    /// How many there are.
    pub len: usize,
}

/// A buffer of pinned host memory, and the streams that copy it. Copies take effect in the order
/// in which they were started, also across GPUs. Dropping it waits for them.
#[derive(Debug)]
pub struct Copier {
    /// The GPU whose driver pinned the buffer.
    pinned_by: Gpu,
    buffer: NonNull<u8>,
    len: usize,
    streams: Vec<Stream>,
    /// The one stream that may have copies under way.
    busy: Option<usize>,
}

// SAFETY: the buffer is plain memory that the copier owns.
unsafe impl Send for Copier {}

impl Copier {
    /// Has `gpu`'s driver pin `len` bytes, at least 1. They serve other GPUs too.
    pub fn new(gpu: Gpu, len: usize) -> Result<Self> {
        let streams = vec![Stream::new(gpu)?];
        let mut buffer = ptr::null_mut();
        let size = ByteSize::from(len);
        // SAFETY: `buffer` is a place for a pointer.
        gpu.call(format_args!("pin {size} of host memory for"), |driver| unsafe {
            (driver.allocate_host)(&raw mut buffer, len, HOST_PORTABLE)
        })?;
        let buffer = NonNull::new(buffer).expect("the driver allocates what is not empty");
        Ok(Self { pinned_by: gpu, buffer, len, streams, busy: None })
    }

    /// The buffer's first byte. Its bytes start out uninitialised.
    pub fn buffer(&self) -> *mut u8 {
        self.buffer.as_ptr()
    }

    /// Starts copies. After an error, some may still be under way.
    ///
    /// # Safety
    ///
    /// Until [`wait`](Self::wait) returns, the ranges on the GPUs stay allocated, and nothing else
    /// touches those in the buffer. The targets are ours to write.
    pub unsafe fn start(&mut self, direction: Direction, transfers: &[Transfer]) -> Result<()> {
        for run in transfers.chunk_by(|a, b| a.gpu == b.gpu) {
            assert!(run.iter().all(|it| it.offset + it.len <= self.len), "beyond the buffer");
            let gpu = run[0].gpu;
            let index = self.switch_to(gpu)?;
            let stream = self.streams[index].handle();
            let verb = if direction == Direction::ToDevice { "copy to" } else { "copy from" };
            gpu.call(verb, |driver| {
                let mut codes = run.iter().map(|&Transfer { address, offset, len, .. }| {
                    let host = self.buffer().wrapping_add(offset);
                    // SAFETY: the caller's promise, and the range lies in the buffer.
                    unsafe {
                        match direction {
                            Direction::ToDevice => (driver.to_device)(address, host, len, stream),
                            Direction::ToHost => (driver.to_host)(host, address, len, stream),
                        }
                    }
                });
                codes.find(|&code| code != 0).unwrap_or(0)
            })?;
        }
        Ok(())
    }

    /// Makes the stream of `gpu` the busy one. Two streams keep no order, so another's copies must
    /// end first.
    fn switch_to(&mut self, gpu: Gpu) -> Result<usize> {
        let index = match self.streams.iter().position(|stream| stream.gpu == gpu) {
            Some(index) => index,
            None => {
                self.streams.push(Stream::new(gpu)?);
                self.streams.len() - 1
            }
        };
        if self.busy != Some(index) {
            self.wait()?;
            self.busy = Some(index);
        }
        Ok(index)
    }

    /// Waits until every copy has ended. An error means that the GPU gave some of them up.
    pub fn wait(&mut self) -> Result<()> {
        let Some(index) = self.busy.take() else { return Ok(()) };
        let stream = &self.streams[index];
        // SAFETY: the stream is live, and of this GPU.
        stream
            .gpu
            .call("finish copies on", |driver| unsafe { (driver.synchronize)(stream.handle()) })
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the buffer is ours, and no copy is under way.
        let _ = self.pinned_by.call("free pinned memory of", |driver| unsafe {
            (driver.free_host)(self.buffer.as_ptr())
        });
    }
}
