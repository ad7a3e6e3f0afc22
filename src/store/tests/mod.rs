//! Tests of whole stores on a [`MemoryDisk`].

mod damage;
mod model;
mod nonsense;
mod rig;
mod room;
mod simulation;

use crate::message::{Message, QueueId};
use crate::store::LaneKey;

fn key(queue: u64) -> LaneKey {
    LaneKey { queue: QueueId(queue), number: 0 }
}

/// A body that differs from that of every other number.
fn body(number: u64, length: usize) -> Vec<u8> {
    let mut body = number.to_le_bytes().repeat(length.div_ceil(8));
    body.truncate(length);
    body
}

fn message(number: u64, length: usize) -> Message {
    Message::opaque(&body(number, length))
}
