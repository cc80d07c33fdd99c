//! A TCP relay on loopback, as a link that can fail.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

struct Pipe {
    near: TcpStream,
    far: TcpStream,
    /// The client's bytes are held back, and the server does not learn of the client's end.
    holding: AtomicBool,
}

impl Pipe {
    fn forward(&self) {
        let mut bytes = [0; 5000];
        loop {
            let len = (&self.near).read(&mut bytes).unwrap_or(0);
            while self.holding.load(SeqCst) {
                thread::sleep(Duration::from_micros(200));
            }
            if len == 0 || (&self.far).write_all(&bytes[..len]).is_err() {
                break;
            }
        }
        let _ = self.far.shutdown(Shutdown::Write);
    }

    fn back(&self) {
        let _ = io::copy(&mut &self.far, &mut &self.near);
        let _ = self.near.shutdown(Shutdown::Both);
        let _ = io::copy(&mut &self.far, &mut io::sink());
    }
}

pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    pipes: Arc<Mutex<Vec<Arc<Pipe>>>>,
}

/// Connections whose bytes towards the server are held back, until this is dropped.
pub(crate) struct Held(Vec<Arc<Pipe>>);

impl Relay {
    pub(crate) fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let pipes = Arc::default();
        let relay = Self { address: listener.local_addr().unwrap(), pipes: Arc::clone(&pipes) };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(server) else { return };
                near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                let pipe = Arc::new(Pipe { near, far, holding: false.into() });
                pipes.lock().unwrap().push(pipe.clone());
                for direction in [Pipe::forward, Pipe::back] {
                    let pipe = pipe.clone();
                    thread::spawn(move || direction(&pipe));
                }
            }
        });
        relay
    }

    /// Of the present connections. Later ones work.
    pub(crate) fn hold(&self) -> Held {
        let pipes = std::mem::take(&mut *self.pipes.lock().unwrap());
        for pipe in &pipes {
            pipe.holding.store(true, SeqCst);
        }
        Held(pipes)
    }
}

impl Held {
    pub(crate) fn cut_off_client(&self) {
        for pipe in &self.0 {
            let _ = pipe.near.shutdown(Shutdown::Both);
        }
    }

    pub(crate) fn cut_off_server(&self) {
        for pipe in &self.0 {
            let _ = pipe.far.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        for pipe in &self.0 {
            pipe.holding.store(false, SeqCst);
        }
    }
}
