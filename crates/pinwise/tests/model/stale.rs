//! Looking for bytes that an earlier holder or peer left.
//!
//! The other steps fill every slot to its capacity with bytes that are not zero. This one takes a short
//! buffer from any source, puts it through one of the ways in which a length or a key is set, and then
//! grows it. It must show what this holder put there, and beyond that zeros.

use pinwise::{Access, Buffer, Domain, RegionOptions, Request, Result};

use crate::{pair::contents, world::World};

/// What the present holder writes.
const OWN: u8 = 0xa5;

impl World {
    pub(crate) fn uncover(&mut self, [i, j]: [usize; 2], len: usize) -> Result<bool> {
        let domain = self.domains[0].clone();
        let Some(mut buffer) = self.short_buffer(&domain, i, len)? else { return Ok(false) };
        assert!(buffer.iter().all(|&byte| byte == 0), "a new buffer holds old bytes");
        let used = len.div_ceil(2);
        buffer.set_len(used)?;
        buffer.fill(OWN);
        let (mut buffer, used) = match j % 7 {
            0 => (buffer.freeze().thaw()?, used),
            1 => (buffer.assemble().finish()?, used),
            2 => {
                let exposed = buffer.expose(&domain, Access::WRITE)?;
                assert!(contents(&exposed) == vec![OWN; used]);
                (exposed.revoke()?, used)
            }
            3 if !self.pairs.is_empty() => (self.receive_one_byte(buffer)?, 1),
            4 | 5 if !self.pairs.is_empty() => (self.lend_and_look(buffer)?, used),
            6 => {
                buffer.truncate(used / 2);
                (buffer, used / 2)
            }
            _ => (buffer, used),
        };
        buffer.set_len(buffer.capacity())?;
        assert!(buffer[..used] == vec![OWN; used], "the holder's bytes were lost");
        assert!(buffer[used..] == vec![0; buffer.len() - used], "growing uncovered old bytes");
        self.keep(buffer);
        Ok(true)
    }

    /// A buffer from the chosen source, as that hands it out.
    fn short_buffer(&self, domain: &Domain, which: usize, len: usize) -> Result<Option<Buffer>> {
        let options = RegionOptions::new();
        let index = which / 5;
        let pool = self.pools.iter().cycle().nth(index);
        let arena = self.arenas.iter().cycle().nth(index);
        let cache = self.caches.iter().cycle().nth(index);
        let buffer = match which % 5 {
            0 => pool.map(|pool| pool.take(len)),
            1 => pool.map(|pool| pool.take_zeroed(len)),
            2 => arena.map(|arena| arena.take_zeroed(len)),
            3 => cache.map(|cache| cache.take(domain, len, options)),
            _ => cache.map(|cache| {
                // The second region is the first again, if the cache kept that.
                let expose = |len| cache.expose(&self.domains[1], len, Access::WRITE, options);
                expose(len)?.write_at(0, &vec![!OWN; len])?;
                Ok(expose(len.div_ceil(2))?.revoke()?)
            }),
        };
        buffer.transpose()
    }

    fn receive_one_byte(&mut self, mut buffer: Buffer) -> Result<Buffer> {
        buffer.register(&self.domains[0])?;
        let pair = &self.pairs[0];
        self.b.worker.receive(&pair.to_a, buffer, 0).unwrap();
        self.a.worker.post(&pair.to_b, Request::send(&[OWN])).unwrap();
        self.a.done(&mut self.b);
        self.b.done(&mut self.a).into_buffer()
    }

    /// Lends a buffer to `b`. If a key for the whole slot results, `b` must find zeros in the slack, and
    /// what it writes there must not show either.
    fn lend_and_look(&mut self, buffer: Buffer) -> Result<Buffer> {
        let start = buffer.as_ptr().addr();
        let used = buffer.len();
        let capacity = buffer.capacity();
        let mut seen = Buffer::from(vec![1; capacity]);
        seen.register(&self.domains[0])?;
        let loan = self.a.worker.lend(&self.pairs[0].to_b, buffer, Access::READ | Access::WRITE)?;
        self.announce(0);
        let reach = self.faults.state().latest_window.clone();
        if loan.is_window() {
            assert!(reach.start == start && reach.len() <= capacity, "a loan opens its neighbours");
        }
        if loan.is_window() && reach.len() > used {
            let whole = pinwise::Remote::new(start as u64, loan.remote().key(), capacity);
            let to_a = self.pairs[0].to_a.id();
            self.b.worker.post(to_a, Request::read(seen, whole)).unwrap();
            let seen = self.b.done(&mut self.a).into_buffer().unwrap();
            assert!(seen[used..] == vec![0; capacity - used], "a loan shows old bytes");
            let scribble = Request::write(&[!OWN], whole.slice(used..)?).signalled(false);
            self.b.worker.post(to_a, scribble).unwrap();
            self.b.worker.post(to_a, Request::read((), Default::default())).unwrap();
            self.b.done(&mut self.a);
        }
        self.a.worker.revoke(loan, 0).unwrap();
        self.a.done(&mut self.b).into_buffer()
    }
}
