//! The newest messages of a lane, in memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Entry, Tally};
use crate::message::{Block, Message};

pub const SLOT_BYTES: usize = size_of::<Slot>();
/// So many settled slots may always wait behind a live one.
const SPARE_SLOTS: usize = 64;

pub struct Slot {
    pub position: u64,
    pub stamp_ms: u64,
    /// `None` once it is settled.
    pub message: Option<Message>,
    pub body_bytes: u32,
    /// The number of the oldest journal file that its record may be in; 0 for a transient message.
    pub stated_in: u32,
}

impl Slot {
    #[inline]
    pub fn is_durable(&self) -> bool {
        self.stated_in != 0
    }

    /// Of a live slot.
    #[inline]
    pub fn message(&self) -> &Message {
        self.message.as_ref().expect("the slot is live")
    }

    #[inline(always)]
    pub fn entry(&self) -> Entry {
        let Self { position, stamp_ms, .. } = *self;
        Entry { position, stamp_ms, durable: self.is_durable(), message: self.message().clone() }
    }

    #[inline]
    pub fn cost(&self) -> usize {
        self.message().flat_len() + SLOT_BYTES
    }
}

/// What all of a store's windows hold.
#[derive(Default)]
pub struct Usage {
    /// The cost of transient and of durable messages. Shared ones count once for each lane.
    pub bytes: [usize; 2],
    pub slot_capacity: usize,
}

impl Usage {
    #[inline]
    pub fn total_bytes(&self) -> usize {
        self.bytes[0] + self.bytes[1]
    }
}

/// Slots in rising order. They are consecutive but where settled ones were squeezed out.
#[derive(Default)]
pub struct Window {
    slots: VecDeque<Slot>,
    live: usize,
    bytes: usize,
}

impl Window {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn push(&mut self, slot: Slot, usage: &mut Usage) {
        let cost = slot.cost();
        self.live += 1;
        self.bytes += cost;
        usage.bytes[usize::from(slot.is_durable())] += cost;
        if self.slots.len() == self.slots.capacity() {
            self.resize(usage, |slots| slots.reserve_exact(slots.len().max(1)));
        }
        self.slots.push_back(slot);
    }

    #[cold]
    fn resize(&mut self, usage: &mut Usage, change: impl FnOnce(&mut VecDeque<Slot>)) {
        usage.slot_capacity -= self.slots.capacity();
        change(&mut self.slots);
        usage.slot_capacity += self.slots.capacity();
    }

    /// The index of the first slot at or after a position.
    #[inline(always)]
    fn index_from(&self, position: u64) -> usize {
        let Some(last) = self.slots.back() else { return 0 };
        let Some(behind) = last.position.checked_sub(position) else { return self.slots.len() };
        // Exact if there is no gap after the position, and never too high.
        let guess = (self.slots.len() - 1).saturating_sub(behind as usize);
        if self.slots[guess].position >= position {
            return guess;
        }
        self.slots.partition_point(|slot| slot.position < position)
    }

    #[inline(always)]
    pub fn first_from(&self, position: u64) -> Option<&Slot> {
        let mut index = self.index_from(position);
        loop {
            let slot = self.slots.get(index)?;
            if slot.message.is_some() {
                return Some(slot);
            }
            index += 1;
        }
    }

    #[inline]
    pub fn get(&self, position: u64) -> Option<&Slot> {
        let slot = self.slots.get(self.index_from(position))?;
        (slot.position == position && slot.message.is_some()).then_some(slot)
    }

    /// The position after `count` live slots from `from` on or, if there are fewer, their number.
    pub fn skip(&self, from: u64, count: u64) -> Result<u64, u64> {
        let slots = self.slots.range(self.index_from(from)..);
        if self.live == self.slots.len() {
            let found = slots.len() as u64;
            return slots.clone().nth(count as usize - 1).map(|slot| slot.position + 1).ok_or(found);
        }
        let mut found = 0;
        for slot in slots.filter(|slot| slot.message.is_some()) {
            found += 1;
            if found == count {
                return Ok(slot.position + 1);
            }
        }
        Err(found)
    }

    pub fn live(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.message.is_some())
    }

    pub fn live_from(&mut self, position: u64) -> impl Iterator<Item = &mut Slot> {
        let index = self.index_from(position);
        self.slots.range_mut(index..).filter(|slot| slot.message.is_some())
    }

    /// Shows each live message of the range to `each` and drops it. Tallies the transient and the durable.
    #[inline]
    pub fn remove(
        &mut self,
        range: Range<u64>,
        usage: &mut Usage,
        mut each: impl FnMut(&Slot),
    ) -> [Tally; 2] {
        let mut removed = [Tally::default(); 2];
        let mut index = self.index_from(range.start);
        while let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.position < range.end) {
            if slot.message.is_some() {
                each(slot);
                let (kind, cost) = (usize::from(slot.is_durable()), slot.cost());
                removed[kind] += Tally::one(slot.body_bytes);
                usage.bytes[kind] -= cost;
                self.bytes -= cost;
                self.live -= 1;
                slot.message = None;
            }
            index += 1;
        }
        let settled = self.slots.iter().take_while(|slot| slot.message.is_none()).count();
        self.slots.drain(..settled);
        if self.slots.len() > 2 * self.live + SPARE_SLOTS {
            self.slots.retain(|slot| slot.message.is_some());
        }
        removed
    }

    pub fn clear(&mut self, usage: &mut Usage) {
        self.remove(0..u64::MAX, usage, |_| {});
        self.resize(usage, VecDeque::shrink_to_fit);
    }

    /// Gives back unused slots, and copies messages out of blocks that they use less than half of.
    /// It starts at a position, and says where to go on if `budget` bytes of work ran out.
    pub fn tidy(&mut self, from: u64, budget: &mut usize, usage: &mut Usage) -> Option<u64> {
        if self.slots.capacity() > 4 * self.slots.len() {
            self.resize(usage, |slots| slots.shrink_to(2 * slots.len()));
        }
        let mut slots = self.live_from(from).peekable();
        let mut run = Vec::new();
        while let Some(first) = slots.next() {
            if *budget == 0 {
                return Some(first.position);
            }
            let block = first.message().block().clone();
            run.push(first);
            run.extend(std::iter::from_fn(|| slots.next_if(|slot| slot.message().block().is_same(&block))));
            let used: usize = run.iter().map(|slot| slot.message().flat_len()).sum();
            *budget = budget.saturating_sub(run.len() * SLOT_BYTES);
            if 2 * used < block.heap_bytes() {
                *budget = budget.saturating_sub(used);
                move_to_own_block(&mut run, used);
            }
            run.clear();
        }
        None
    }
}

fn move_to_own_block(run: &mut [&mut Slot], bytes: usize) {
    let mut copy = Vec::with_capacity(bytes);
    run.iter().for_each(|slot| copy.extend_from_slice(slot.message().as_bytes()));
    let (block, mut offset) = (Block::from_vec(copy), 0);
    for slot in run {
        let length = slot.message().flat_len();
        slot.message = Some(Message::from_block(&block, offset, length).expect("a copy of a message"));
        offset += length;
    }
}
