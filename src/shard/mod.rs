//! Drives an engine: the executor, its sockets, its disk and its links to other threads.

mod clock;
mod mailbox;

pub use clock::Clock;
pub use mailbox::Mailboxes;
