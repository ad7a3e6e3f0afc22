//! A lane of small records, each of which says something about one message of the same queue.

use crate::message::{Message, QueueId, Span};
use crate::store::{Entry, Lane, LaneKey, Read, Store};

/// A message's lane and position.
pub(super) type Place = (u8, u64);

/// What it takes to settle a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Receipt {
    pub position: u64,
    pub durable: bool,
}

/// Records are a place and `BYTES` more. The lane is opened for the first.
#[derive(Debug)]
pub(super) struct SideLane<const BYTES: usize> {
    key: LaneKey,
    stored: bool,
    lane: Option<Lane>,
    loading_from: Option<u64>,
}

const PLACE_BYTES: usize = 9;

impl<const BYTES: usize> SideLane<BYTES> {
    pub fn new(queue: QueueId, number: u32, stored: bool) -> Self {
        Self { key: LaneKey { queue, number }, stored, lane: None, loading_from: None }
    }

    pub fn recover(queue: QueueId, number: u32, lane: Lane) -> Self {
        Self { lane: Some(lane), loading_from: Some(0), ..Self::new(queue, number, true) }
    }

    /// Hands over the recovered records that are at hand; true when there are no more.
    pub fn load(
        &mut self,
        store: &mut Store,
        mut found: impl FnMut(Receipt, Place, [u8; BYTES], u64),
    ) -> bool {
        while let (Some(lane), Some(from)) = (self.lane, self.loading_from) {
            match store.scan(lane, from) {
                Read::Pending => return false,
                Read::End => self.loading_from = None,
                Read::Ready(Entry { position, stamp_ms, durable, message }) => {
                    self.loading_from = Some(position + 1);
                    if let Some((place, content)) = Self::decode(message.view().body) {
                        found(Receipt { position, durable }, place, content, stamp_ms);
                    }
                }
            }
        }
        true
    }

    fn decode(record: &[u8]) -> Option<(Place, [u8; BYTES])> {
        let (&[lane, ref position @ ..], content) = record.split_first_chunk::<PLACE_BYTES>()?;
        Some(((lane, u64::from_le_bytes(*position)), content.try_into().ok()?))
    }

    pub fn append(
        &mut self,
        (lane, position): Place,
        content: [u8; BYTES],
        stamp_ms: u64,
        durable: bool,
        store: &mut Store,
    ) -> Receipt {
        let mut record = smallvec::SmallVec::<u8, 32>::inline([lane]);
        record.extend(&position.to_le_bytes());
        record.extend(&content);
        let lane = *self.lane.get_or_insert_with(|| store.open_lane(self.key, self.stored));
        let durable = durable && self.stored;
        Receipt { position: store.append(lane, &Message::opaque(&record), stamp_ms, durable), durable }
    }

    pub fn settle(&self, receipt: Receipt, store: &mut Store) {
        let lane = self.lane.expect("a receipt comes from an open lane");
        store.settle(lane, Span::one(receipt.position, PLACE_BYTES + BYTES, receipt.durable));
    }

    pub fn remove(self, store: &mut Store) {
        if let Some(lane) = self.lane {
            store.remove_lane(lane);
        }
    }
}
