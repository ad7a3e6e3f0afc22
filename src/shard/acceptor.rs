//! Takes new connections from one shard's listening socket, as far as file descriptors allow.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Tls;

/// More connections than this wait for the next turn, so that a crowd arriving stalls no traffic.
const ACCEPTS_PER_TURN: usize = 32;
/// The pause after an error, which would only repeat if we tried again at once.
const RETRY_MS: u64 = 100;
const WARNING_INTERVAL_MS: u64 = 10_000;

/// How many more sockets all the shards together may open. The other descriptors are the store's.
pub struct Room(AtomicUsize);

/// One socket's share of the room, until it is dropped.
pub struct Place(Arc<Room>);

impl Room {
    pub fn new(sockets: usize) -> Arc<Self> {
        Arc::new(Self(AtomicUsize::new(sockets)))
    }

    pub fn take(self: &Arc<Self>) -> Option<Place> {
        let taken = self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(1));
        taken.is_ok().then(|| Place(self.clone()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Ordering::Relaxed);
    }
}

pub struct Arrival {
    pub stream: TcpStream,
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub tls: Option<Arc<Tls>>,
    pub place: Place,
}

pub struct Acceptor {
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    room: Arc<Room>,
    /// When to accept next. None until the poller reports a client.
    pub due_ms: Option<u64>,
    quiet_until_ms: u64,
}

impl Acceptor {
    pub fn new(listener: TcpListener, tls: Option<Arc<Tls>>, room: Arc<Room>) -> Self {
        Self { listener, tls, room, due_ms: None, quiet_until_ms: 0 }
    }

    pub fn accept(&mut self, now_ms: u64, arrivals: &mut Vec<Arrival>) {
        if self.due_ms.is_none_or(|due_ms| due_ms > now_ms) {
            return;
        }
        for _ in 0..ACCEPTS_PER_TURN {
            let (stream, remote) = match self.listener.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.due_ms = None,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    self.due_ms = Some(now_ms + RETRY_MS);
                    return self.warn(now_ms, &error.to_string());
                }
            };
            let Some(place) = self.room.take() else {
                self.warn(now_ms, "the limit of open files is reached; raise it (ulimit -n, LimitNOFILE)");
                continue;
            };
            if let (Ok(local), Ok(())) = (stream.local_addr(), stream.set_nonblocking(true)) {
                let (remote, local) = (canonical(remote), canonical(local));
                arrivals.push(Arrival { stream, remote, local, tls: self.tls.clone(), place });
            }
        }
    }

    fn warn(&mut self, now_ms: u64, cause: &str) {
        if now_ms >= self.quiet_until_ms {
            self.quiet_until_ms = now_ms + WARNING_INTERVAL_MS;
            tracing::warn!("refusing new connections: {cause}");
        }
    }
}

/// A listener on `[::]` sees 127.0.0.1 as `::ffff:127.0.0.1`, which would not count as loopback.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
