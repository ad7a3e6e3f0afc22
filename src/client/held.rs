//! A channel's unacknowledged deliveries, by tag. Their bytes stay in the store.

use std::collections::VecDeque;

use crate::message::Span;
use crate::queue::SourceSlot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Held {
    pub tag: u64,
    pub position: u64,
    pub deadline_ms: u64,
    pub body_bytes: u32,
    pub source: SourceSlot,
    pub lane: u8,
    pub durable: bool,
}

impl Held {
    #[inline]
    pub fn span(&self) -> Span {
        Span::one(self.position, self.body_bytes as usize, self.durable)
    }
}

#[derive(Default)]
pub(super) struct HeldList {
    /// In the order of their tags, each with whether it is still held.
    entries: VecDeque<(Held, bool)>,
    count: usize,
}

impl HeldList {
    pub fn len(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn push(&mut self, held: Held) {
        self.entries.push_back((held, true));
        self.count += 1;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Held> {
        self.entries.iter().filter(|(_, live)| *live).map(|(held, _)| held)
    }

    #[inline]
    fn find(&self, tag: u64) -> Option<usize> {
        let guess = tag.checked_sub(self.entries.front()?.0.tag)? as usize;
        let index = match self.entries.get(guess) {
            Some((held, _)) if held.tag == tag => guess,
            _ => self.entries.binary_search_by_key(&tag, |(held, _)| held.tag).ok()?,
        };
        self.entries[index].1.then_some(index)
    }

    /// Hands out what an ack with these arguments covers. False if the tag is not held.
    #[inline]
    pub fn remove(&mut self, tag: u64, multiple: bool, mut each: impl FnMut(Held)) -> bool {
        let end = match self.find(tag) {
            Some(index) => index + 1,
            None if multiple && tag == 0 => self.entries.len(),
            None => return false,
        };
        if multiple || end == 1 {
            for _ in 0..end {
                if let Some((held, true)) = self.entries.pop_front() {
                    self.count -= 1;
                    each(held);
                }
            }
        } else {
            self.entries[end - 1].1 = false;
            self.count -= 1;
            each(self.entries[end - 1].0);
        }
        if self.entries.len() > 2 * self.count {
            self.entries.retain(|(_, live)| *live);
        }
        if self.count == 0 {
            self.entries.shrink_to(4096);
        }
        true
    }

    /// Takes back what a transaction had settled, and says how many entries that took handling.
    pub fn restore(&mut self, settled: impl DoubleEndedIterator<Item = Held>) -> usize {
        let (before, mut squeezed_out) = (self.count, Vec::new());
        for held in settled.rev() {
            match self.entries.binary_search_by_key(&held.tag, |(held, _)| held.tag) {
                Ok(index) => self.entries[index].1 = true,
                Err(0) => self.entries.push_front((held, true)),
                Err(_) => squeezed_out.push((held, true)),
            }
            self.count += 1;
        }
        if squeezed_out.is_empty() {
            return self.count - before;
        }
        self.entries.extend(squeezed_out);
        self.entries.make_contiguous().sort_by_key(|(held, _)| held.tag);
        self.entries.len()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn any_order_of_acks_agrees_with_a_set_and_leaves_few_gaps() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut list, mut model, mut tag) = (HeldList::default(), BTreeSet::new(), 0);
        for _ in 0..20_000 {
            tag += random.u64(1..3);
            list.push(Held {
                tag,
                position: 0,
                deadline_ms: 0,
                body_bytes: 0,
                source: 0,
                lane: 0,
                durable: false,
            });
            model.insert(tag);

            let (acked, multiple) = (random.u64(tag.saturating_sub(30)..tag + 2), random.u8(..60) == 0);
            let everything = multiple && acked == 0;
            let known = model.contains(&acked) || everything;
            let covers = |&other: &u64| known && (everything || other == acked || multiple && other < acked);
            let (expected, mut removed): (Vec<_>, _) = (model.extract_if(.., covers).collect(), Vec::new());
            assert_eq!(list.remove(acked, multiple, |held| removed.push(held.tag)), known);
            assert_eq!((removed, list.len()), (expected, model.len()));
            assert!(list.entries.len() <= 2 * list.len());
        }
    }
}
