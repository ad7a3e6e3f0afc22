//! A message as its wire bytes, and the blocks and parcels that carry messages.

mod address;
mod block;
mod flat;
mod parcel;
mod span;

pub use address::{ConnectionId, QueueId};
pub use block::Block;
pub use flat::{Flags, Message, View, write_message};
pub use parcel::{Enclosed, Packer, Parcel, Unpacked};
pub use span::Span;

/// The time, as state machines are told it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// The broker's clock, for every deadline. It never steps while the broker runs.
    pub clock_ms: u64,
    /// The wall clock, for times that users see.
    pub wall_ms: u64,
}

impl Now {
    /// How far the broker's clock is ahead of the wall clock.
    pub fn offset_ms(self) -> i64 {
        self.clock_ms.wrapping_sub(self.wall_ms) as i64
    }
}
