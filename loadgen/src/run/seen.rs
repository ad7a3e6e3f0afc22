//! A set of sequence numbers that takes no memory for the unbroken run at its start.

use std::collections::VecDeque;

#[derive(Clone, Default)]
pub struct Seen {
    /// All numbers below this are in the set.
    floor: u64,
    /// A bit for each number, from the multiple of 64 at or below the floor. Empty while there is no gap.
    words: VecDeque<u64>,
    count: u64,
}

impl Seen {
    /// Tells whether the number is new.
    #[inline]
    pub fn insert(&mut self, number: u64) -> bool {
        if number == self.floor && self.words.is_empty() {
            self.floor += 1;
            self.count += 1;
            return true;
        }
        if self.contains(number) {
            return false;
        }
        let index = (number / 64 - self.floor / 64) as usize;
        if index >= self.words.len() {
            self.words.resize(index + 1, 0);
        }
        self.words[index] |= 1 << (number % 64);
        self.count += 1;
        while self.contains(self.floor) {
            self.floor += 1;
            if self.floor.is_multiple_of(64) {
                self.words.pop_front();
            }
        }
        if self.floor == self.count {
            self.words.clear();
        }
        true
    }

    #[inline]
    pub fn contains(&self, number: u64) -> bool {
        number < self.floor || {
            let word = self.words.get((number / 64 - self.floor / 64) as usize);
            word.is_some_and(|word| word >> (number % 64) & 1 != 0)
        }
    }

    /// The least number that is missing.
    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn count(&self) -> u64 {
        self.count
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for reach in [1, 2, 5, 70, 300] {
            let (mut seen, mut model, mut floor) = (Seen::default(), BTreeSet::new(), 0u64);
            for _ in 0..5000 {
                let number = floor.saturating_sub(1) + random.u64(..=reach);
                assert_eq!(seen.insert(number), model.insert(number));
                floor = (floor..).find(|number| !model.contains(number)).unwrap();
                assert_eq!((seen.floor(), seen.count()), (floor, model.len() as u64));
                assert!(seen.words.len() as u64 <= reach / 64 + 2);
            }
        }
    }
}
