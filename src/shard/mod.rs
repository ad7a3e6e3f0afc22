//! Drives an engine: the executor, its sockets, its disk and its links to other threads.
//!
//! `threads` starts the shards. Each runs one task, the `driver`. Its `poller` wakes it with news of its
//! `acceptor`s and `sockets`, and when another thread has posted to its `mailbox`.

mod acceptor;
mod allocator;
mod clock;
mod disk;
mod driver;
mod executor;
mod key_exchange;
mod listener;
mod mailbox;
mod poller;
mod process;
mod sockets;
mod stream;
mod threads;
mod tls;
mod trim;

pub use acceptor::{Room, canonical};
pub use allocator::Allocator;
pub use clock::{Clock, ClockMark, watch_wall_clock};
pub use listener::{Listener, TcpOptions};
pub use mailbox::Mailboxes;
pub use process::{prepare_process, socket_limit, thread_cpu_time};
pub use threads::{Shared, default_shard_count, start};
pub use tls::{LoginFrom, Tls, TlsSettings, cryptography};
pub use trim::{TRIM_AFTER, receive_or_trim, return_free_memory};
