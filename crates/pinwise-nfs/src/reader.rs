//! Reading a file from start to end, with calls in flight ahead of the caller.
//!
//! A server may answer from a cache of attributes that is out of date. Ganesha then also sets `eof` by the old
//! size, but sends the data that the file really has. So a reader always asks for one byte past the size.
//!
//! A `Reader` owns its calls in flight, and cancels them when it is dropped.

use std::{
    collections::VecDeque,
    fmt,
    path::{Path, PathBuf},
};

use futures_util::future::try_join;
use pinwise::{Error, ErrorKind, Result};
use pinwise_files::Target;
use pinwise_runtime::time::yield_now;
use rustix::io::Errno;

use crate::{
    Attributes, Client, Kind,
    client::attempt,
    connection::{Answer, PendingCall},
    operation::{Fetched, GetAttributes, Node, Read, ReadAndCheck},
    paths::Last,
    window::Window,
};

/// A file of up to this size is read and checked in one call. That costs the server a copy.
const SMALL: u64 = 64 << 10;

const STALE_ATTRIBUTES: &str = "if nothing is writing the file, the server's cache of attributes is out of \
    date: try again later, or give Ganesha's export `Attr_Expiration_Time = 0`";

/// Gives the bytes of one file in order. If the file has changed since it was [opened](Client::open), an
/// error comes in place of its last bytes, so trust none of them before the end. The same holds if it is
/// longer or shorter than the server has said.
///
/// It reads ahead by 4 to 8 pieces of up to 1 MiB, and by less if the server or the memory budget allows
/// less. Dropping it cancels those reads.
pub struct Reader {
    client: Client,
    path: PathBuf,
    node: Node,
    piece: usize,
    window: Window,
    /// The first byte that the caller has not had.
    position: u64,
    /// The file has been seen to end at `position`, unchanged.
    has_ended: bool,
    /// By offset. A short, failed or cancelled read leaves a gap before the first.
    in_flight: VecDeque<(u64, PendingCall)>,
    /// The first byte that has not been asked for.
    frontier: u64,
    /// What the caller is looking at.
    current: Option<Answer>,
}

pub(crate) fn check_regular(attributes: &Attributes) -> Result<()> {
    let errno = match attributes.kind {
        Kind::File => return Ok(()),
        Kind::Directory => Errno::ISDIR,
        _ => Errno::INVAL,
    };
    Err(Error::os("it is not a regular file", errno))
}

/// Each read ends at a multiple of the piece, so one that fills a gap ends where the next starts. The last ends
/// one byte past the size, if that is within its piece.
fn read_at(node: &Node, piece: usize, offset: u64) -> Read<'_> {
    let left = (node.attributes.size - offset).saturating_add(1);
    let count = (piece as u64 - offset % piece as u64).min(left);
    Read { file: &node.handle, offset, count: count as u32 }
}

impl Client {
    /// As [`open`](Self::open), under any runtime.
    pub async fn open_async(&self, path: impl AsRef<Path>) -> Result<Reader> {
        let path = path.as_ref();
        attempt("read", path, async {
            let node = self.locate(path, Last::Follow).await?.existing()?.clone();
            check_regular(&node.attributes)?;
            let size = Some(node.attributes.size);
            let piece = self.connection().piece_within(size, &node.handle, |it| it.read).await?;
            Ok(Reader::new(self, path, node, piece))
        })
        .await
    }

    /// As [`get`](Self::get), under any runtime. The local file is written and synced on the task's own
    /// thread. If the future is dropped, a regular file stays as it was.
    pub async fn get_async(&self, path: impl AsRef<Path>, file: impl AsRef<Path>) -> Result<u64> {
        let reader = self.open_async(path).await?;
        let target = Target::create(file, reader.attributes().mode)?;
        reader.save_async(target, |_| {}).await
    }
}

impl Reader {
    pub(crate) fn new(client: &Client, path: &Path, node: Node, piece: usize) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            node,
            piece,
            window: Window::new(piece),
            position: 0,
            has_ended: false,
            in_flight: VecDeque::new(),
            frontier: 0,
            current: None,
        }
    }

    /// The file's attributes when it was opened.
    pub fn attributes(&self) -> &Attributes {
        &self.node.attributes
    }

    /// As [`save`](Self::save), under any runtime. `target` is written and synced on the task's own thread.
    pub async fn save_async(
        mut self,
        mut target: Target,
        mut progress: impl FnMut(u64),
    ) -> Result<u64> {
        target.check_room(self.node.attributes.size - self.position)?;
        while let Some(bytes) = self.read_async().await? {
            target.write(bytes)?;
            progress(self.position);
            // Behind a slow target every piece is there already, and the copy could not be cancelled.
            yield_now().await;
        }
        target.finish()
    }

    /// As [`read`](Self::read), under any runtime. If the future is dropped, nothing is skipped.
    pub async fn read_async(&mut self) -> Result<Option<&[u8]>> {
        if let Err(error) = self.advance().await {
            let Self { path, position, .. } = self;
            return Err(error.context(format_args!("cannot read {path:?} at {position}")));
        }
        self.current()
    }

    /// What [`advance`](Self::advance) has brought.
    pub(crate) fn current(&self) -> Result<Option<&[u8]>> {
        self.current.as_ref().map(Answer::data).transpose()
    }

    pub(crate) async fn advance(&mut self) -> Result<()> {
        self.current = None;
        while self.current.is_none() && !self.has_ended {
            match self.next_piece().await {
                // An empty file is read too, as the server may refuse that or have data after all.
                Ok(_) if self.node.attributes.size == 0 => {}
                Ok(answer) => self.current = Some(answer),
                // Others have taken memory that was free at first.
                Err(error) if error.kind() == ErrorKind::OverBudget && self.window.try_halve() => {
                    self.in_flight.clear();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn next_piece(&mut self) -> Result<Answer> {
        let size = self.node.attributes.size;
        let (answer, fetched, after) = if self.position == 0 && size <= SMALL.min(self.piece as u64)
        {
            let call = ReadAndCheck(read_at(&self.node, self.piece, 0));
            let answer = self.client.connection().call(&call).await?;
            let (fetched, after) = answer.decode(&call)?;
            (answer, fetched, after)
        } else {
            let (answer, fetched) = self.read_with_others_ahead().await?;
            (answer, fetched, None)
        };
        let end = self.position + fetched.count as u64;
        if end >= size {
            // Before the last piece is given out, so that a caller who sees it can trust them all.
            self.check_end(&fetched, after).await?;
            self.has_ended = true;
        } else if fetched.count == 0 {
            let message = format!("the file had {size} bytes, and has been cut short");
            return Err(Error::new(ErrorKind::System, message).with_help(STALE_ATTRIBUTES));
        }
        self.position = end;
        Ok(answer)
    }

    /// Fails unless the file is unchanged and ends at its size, which the `last` read has reached. `after` are
    /// the attributes that came with that.
    async fn check_end(&mut self, last: &Fetched, after: Option<Attributes>) -> Result<()> {
        let connection = self.client.connection();
        let Node { handle, attributes: before } = &self.node;
        let size = before.size;
        let has_passed_size = self.position + last.count as u64 > size;
        let asked = read_at(&self.node, self.piece, self.position).count as usize;
        // A piece that ends with the file has had no room for the byte past it.
        let has_met_end = last.eof && last.count < asked;
        let is_longer = async {
            if has_passed_size || has_met_end {
                return Ok(has_passed_size);
            }
            let beyond = connection.run(&Read { file: handle, offset: size, count: 1 }).await?;
            Ok(beyond.count > 0)
        };
        let after = async {
            match after {
                Some(after) => Ok(after),
                None => connection.run(&GetAttributes(handle)).await,
            }
        };
        let (is_longer, after) = try_join(is_longer, after).await?;
        if after.differ_from(before) {
            return Err(Error::new(ErrorKind::System, "the file changed while it was read"));
        }
        if is_longer {
            let message = format!("the server says that the file has {size} bytes, and sends more");
            return Err(Error::new(ErrorKind::System, message).with_help(STALE_ATTRIBUTES));
        }
        Ok(())
    }

    /// The answer for the bytes at the position.
    async fn read_with_others_ahead(&mut self) -> Result<(Answer, Fetched)> {
        let Self { client, node, piece, window, position, in_flight, frontier, .. } = self;
        let connection = client.connection();
        let size = node.attributes.size;
        let read = |offset| read_at(node, *piece, offset);
        let first = read(*position);
        let sent = match in_flight.pop_front_if(|(offset, _)| offset == position) {
            Some((_, sent)) => sent,
            None => connection.send(connection.permit().await?, &first).await?,
        };
        if in_flight.is_empty() {
            *frontier = first.offset + u64::from(first.count);
        }
        while 1 + in_flight.len() < window.depth() && *frontier < size {
            let Some(permit) = connection.spare_permit().await? else { break };
            let next = read(*frontier);
            in_flight.push_back((next.offset, connection.send(permit, &next).await?));
            *frontier += u64::from(next.count);
        }
        let sent_at = sent.sent_at;
        let answer = connection.finish(sent, &first).await?;
        window.handle_piece(sent_at.elapsed(), connection.round_trip());
        let fetched = answer.decode(&first)?;
        Ok((answer, fetched))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, position, .. } = self;
        f.debug_struct("Reader").field("path", path).field("position", position).finish()
    }
}
