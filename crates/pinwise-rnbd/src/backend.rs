//! The trait for where a disk's bytes are kept. It is all that the server knows of storage.

use pinwise::{Error, Exposed, Result};
use rustix::io::Errno;

use crate::SECTOR;

/// The storage behind one export. Several threads call it at once, and may block.
///
/// Every range that it is given lies within its size, in whole blocks. The client gets an error's
/// [errno](pinwise::Error::raw_os_error), or else `EIO`. Its size and settings are asked once.
pub trait Backend: Send + Sync + 'static {
    /// Its bytes: a multiple of the block size.
    fn size(&self) -> u64;

    /// A power of two from 512, which is the default, to 4096.
    fn block_size(&self) -> u32 {
        SECTOR
    }

    /// Whether to refuse writers.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Fills all of `into`.
    fn read(&self, offset: u64, into: &Exposed) -> Result<()>;

    /// As [`read`](Self::read), if that takes no waiting, and says whether it did. This alone runs on the
    /// network's thread, and spares a read two changes of thread.
    fn try_read(&self, offset: u64, into: &Exposed) -> bool {
        let _ = (offset, into);
        false
    }

    /// As [`read`](Self::read), into plain memory that starts on a page. With this the server does the second
    /// reading of a [`get`](crate::Disk::get) itself, and sends only checksums.
    ///
    /// By default it fails with `EOPNOTSUPP`, and the client fetches the bytes again.
    fn read_slice(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let _ = (offset, into);
        Err(Error::os("the disk has no checksums", Errno::OPNOTSUPP))
    }

    /// An offset up to which all from `offset` reads as zeros, so that a [`get`](crate::Disk::get) need not
    /// read that. By default it is `offset` itself, which is always right.
    fn next_data(&self, offset: u64) -> Result<u64> {
        Ok(offset)
    }

    /// Stores all of `from`, so that later reads find it.
    fn write(&self, offset: u64, from: &Exposed) -> Result<()>;

    /// Makes every change durable that had returned before this call. If one may be lost, it must fail.
    ///
    /// By default no change is acknowledged before this has followed it. One call serves all that wait, and
    /// other changes run meanwhile.
    fn sync(&self) -> Result<()>;

    /// Has the range read as zeros.
    fn write_zeroes(&self, offset: u64, len: u64) -> Result<()>;

    /// Has the range read as zeros, and takes no new storage for that if it can. A [`put`](crate::Disk::put)
    /// asks this for its source's holes. By default it is [`write_zeroes`](Self::write_zeroes).
    fn zero_thinly(&self, offset: u64, len: u64) -> Result<()> {
        self.write_zeroes(offset, len)
    }

    /// Learns that the range is no longer needed. It may read as anything afterwards.
    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        let _ = (offset, len);
        Ok(())
    }
}
