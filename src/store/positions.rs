//! A set of positions that is a plain range until it gets a hole, and a bitmap from then on.

use std::ops::Range;

use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct Positions {
    /// The lowest member, unless the set is empty.
    start: u64,
    end: u64,
    count: u64,
    /// The position of the bitmap's first bit.
    base: u64,
    words: Vec<u64>,
}

impl Positions {
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn bitmap_bytes(&self) -> usize {
        size_of_val(&self.words[..])
    }

    /// Adds a position above all that were added before.
    #[inline]
    pub fn push(&mut self, position: u64) {
        if self.count == 0 {
            *self = Self { start: position, end: position, ..Self::default() };
        }
        if position != self.end || !self.words.is_empty() {
            self.make_bitmap();
            let bit = (position - self.base) as usize;
            self.words.resize(bit / 64 + 1, 0);
            self.words[bit / 64] |= 1 << (bit % 64);
        }
        self.end = position + 1;
        self.count += 1;
    }

    fn make_bitmap(&mut self) {
        if self.words.is_empty() {
            self.base = self.start;
            self.words = vec![u64::MAX; self.count.div_ceil(64) as usize];
            *self.words.last_mut().expect("the set is not empty") >>= self.count.wrapping_neg() % 64;
        }
    }

    /// Says how many members the range had.
    pub fn remove(&mut self, range: Range<u64>) -> u64 {
        let (from, to) = (range.start.max(self.start), range.end.min(self.end));
        if from >= to {
            return 0;
        }
        let before = self.count;
        if self.words.is_empty() && (from == self.start || to == self.end) {
            (self.start, self.end) = if from == self.start { (to, self.end) } else { (self.start, from) };
            self.count -= to - from;
        } else {
            self.make_bitmap();
            for (index, mask) in masks(from - self.base..to - self.base) {
                let word = &mut self.words[index];
                self.count -= u64::from((*word & mask).count_ones());
                *word &= !mask;
            }
            match self.first_from(self.start) {
                Some(first) => self.start = first,
                None => *self = Self::default(),
            }
        }
        before - self.count
    }

    #[inline]
    pub fn first_from(&self, from: u64) -> Option<u64> {
        let from = from.max(self.start);
        if from >= self.end {
            return None;
        }
        if self.words.is_empty() {
            return Some(from);
        }
        let mut index = ((from - self.base) / 64) as usize;
        let mut word = self.words.get(index)? & (u64::MAX << ((from - self.base) % 64));
        while word == 0 {
            index += 1;
            word = *self.words.get(index)?;
        }
        Some(self.base + index as u64 * 64 + u64::from(word.trailing_zeros()))
    }

    pub fn count_within(&self, range: Range<u64>) -> u64 {
        let (from, to) = (range.start.max(self.start), range.end.min(self.end));
        if from >= to {
            0
        } else if (from, to) == (self.start, self.end) {
            self.count
        } else if self.words.is_empty() {
            to - from
        } else {
            self.ones_within(from..to)
        }
    }

    fn ones_within(&self, range: Range<u64>) -> u64 {
        let masks = masks(range.start - self.base..range.end - self.base);
        masks.map(|(index, mask)| u64::from((self.words[index] & mask).count_ones())).sum()
    }

    pub fn contains(&self, position: u64) -> bool {
        let is_set = |bit: u64| self.words[(bit / 64) as usize] >> (bit % 64) & 1 == 1;
        (self.start..self.end).contains(&position) && (self.words.is_empty() || is_set(position - self.base))
    }

    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        std::iter::successors(self.first_from(range.start), |position| self.first_from(position + 1))
            .take_while(move |position| *position < range.end)
    }

    /// Whether a set that was read from disk holds together, and lies within `bounds`.
    pub fn is_sound(&self, bounds: Range<u64>) -> bool {
        let in_bounds = bounds.start <= self.start && self.start < self.end && self.end <= bounds.end;
        in_bounds
            && match self.words.len() as u64 {
                0 => self.count == self.end - self.start,
                words => {
                    let ones: u64 = self.words.iter().map(|word| u64::from(word.count_ones())).sum();
                    self.base <= self.start
                        && (self.end - self.base).div_ceil(64) == words
                        && self.count == ones
                        && self.count == self.ones_within(self.start..self.end)
                        && self.contains(self.start)
                }
            }
    }
}

/// The words that hold a range of bits, which is not empty, and its bits in each.
fn masks(bits: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    let (from, last) = (bits.start, bits.end - 1);
    (from / 64..=last / 64).map(move |index| {
        let low = if index == from / 64 { from % 64 } else { 0 };
        let high = if index == last / 64 { last % 64 } else { 63 };
        (index as usize, (u64::MAX << low) & (u64::MAX >> (63 - high)))
    })
}

impl FromIterator<u64> for Positions {
    fn from_iter<I: IntoIterator<Item = u64>>(ascending: I) -> Self {
        let mut set = Self::default();
        ascending.into_iter().for_each(|position| set.push(position));
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut set, mut model, mut end) = (Positions::default(), BTreeSet::new(), random.u64(..100));
            for _ in 0..30 {
                if random.bool() {
                    end += if random.u8(..4) == 0 { random.u64(..150) } else { 0 };
                    for _ in 0..random.usize(..130) {
                        set.push(end);
                        model.insert(end);
                        end += 1;
                    }
                } else {
                    let from = random.u64(..=end);
                    let range = from..from + random.u64(..200);
                    assert_eq!(set.remove(range.clone()), model.extract_if(range, |_| true).count() as u64);
                }
                let probe = random.u64(..=end);
                assert_eq!(set.contains(probe), model.contains(&probe));
                assert!(set.within(probe..u64::MAX).eq(model.range(probe..).copied()));
                assert_eq!(
                    set.count_within(probe..probe + 70),
                    model.range(probe..probe + 70).count() as u64
                );
                assert_eq!(set.count(), model.len() as u64);
                assert_eq!(set.is_sound(0..end), !model.is_empty());
            }
        }
    }
}
