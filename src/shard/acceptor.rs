//! Takes new connections from one shard's listening socket, as far as file descriptors allow.

use std::net::SocketAddr;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use glommio::net::{TcpListener, TcpStream};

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
        let taken = self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(1));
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
    waker: Waker,
    /// When to accept next. None while the reactor watches the listener.
    pub due_ms: Option<u64>,
    quiet_until_ms: u64,
}

impl Acceptor {
    pub fn new(socket: std::net::TcpListener, tls: Option<Arc<Tls>>, room: Arc<Room>, waker: Waker) -> Self {
        // SAFETY: the descriptor is a listening socket, and `into_raw_fd` gives up its only owner.
        let listener = unsafe { TcpListener::from_raw_fd(socket.into_raw_fd()) };
        Self { listener, tls, room, waker, due_ms: Some(0), quiet_until_ms: 0 }
    }

    pub fn accept(&mut self, now_ms: u64, arrivals: &mut Vec<Arrival>) {
        if self.due_ms.is_none_or(|due_ms| due_ms > now_ms) {
            return;
        }
        for _ in 0..ACCEPTS_PER_TURN {
            let stream = match self.listener.poll_accept(&mut Context::from_waker(&self.waker)) {
                Poll::Pending => return self.due_ms = None,
                Poll::Ready(Ok(stream)) => stream,
                Poll::Ready(Err(error)) => {
                    self.due_ms = Some(now_ms + RETRY_MS);
                    return self.warn(now_ms, &error.to_string());
                }
            };
            let Some(place) = self.room.take() else {
                self.warn(now_ms, "the limit of open files is reached; raise it (ulimit -n, LimitNOFILE)");
                continue;
            };
            // A client that has left already has no address.
            if let (Ok(remote), Ok(local)) = (stream.peer_addr(), stream.local_addr()) {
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
