//! A hierarchical timing wheel with 1 ms ticks.
//!
//! A deadline is read as digits of six bits. A timer sits on the level of the highest digit in which it
//! differs from the wheel's time, in the bucket that this digit names. When the time reaches a bucket, its
//! timers move down, so each moves at most once per level. A bitmap per level lets the time jump
//! straight to the next occupied bucket.

use slab::Slab;

const DIGIT_BITS: u32 = 6;
const BUCKETS_PER_LEVEL: usize = 1 << DIGIT_BITS;
const LEVELS: usize = u64::BITS.div_ceil(DIGIT_BITS) as usize;
const NONE: u32 = u32::MAX;

/// Names one timer, and never a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimerKey {
    index: u32,
    serial: u64,
}

#[derive(Debug)]
struct Timer<T> {
    due_ms: u64,
    serial: u64,
    previous: u32,
    next: u32,
    value: T,
}

#[derive(Clone, Copy, Debug)]
struct Bucket {
    first: u32,
    last: u32,
}

const EMPTY: Bucket = Bucket { first: NONE, last: NONE };

/// Timers with constant-time insert and cancel. Those with one deadline fire in the order of insertion.
#[derive(Debug)]
pub struct Wheel<T> {
    timers: Slab<Timer<T>>,
    buckets: Box<[[Bucket; BUCKETS_PER_LEVEL]; LEVELS]>,
    occupied: [u64; LEVELS],
    /// No timer is due before this.
    time_ms: u64,
    next_serial: u64,
}

impl<T> Wheel<T> {
    pub fn new(now_ms: u64) -> Self {
        Self {
            timers: Slab::new(),
            buckets: Box::new([[EMPTY; BUCKETS_PER_LEVEL]; LEVELS]),
            occupied: [0; LEVELS],
            time_ms: now_ms,
            next_serial: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.timers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.timers.is_empty()
    }

    /// A deadline that has passed fires at the next poll.
    pub fn insert(&mut self, due_ms: u64, value: T) -> TimerKey {
        let serial = self.next_serial;
        self.next_serial += 1;
        let timer = Timer { due_ms: due_ms.max(self.time_ms), serial, previous: NONE, next: NONE, value };
        let index = u32::try_from(self.timers.insert(timer)).expect("fewer than 2^32 timers");
        self.link(index);
        TimerKey { index, serial }
    }

    /// `None` if the timer has fired or was cancelled before.
    pub fn cancel(&mut self, key: TimerKey) -> Option<T> {
        (self.timers.get(key.index as usize)?.serial == key.serial).then(|| self.remove(key.index))
    }

    /// The earliest timer that is due at `now_ms`.
    pub fn poll(&mut self, now_ms: u64) -> Option<T> {
        while let Some((level, digit, start_ms)) = self.earliest_bucket()
            && start_ms <= now_ms
        {
            self.time_ms = start_ms;
            let mut index = self.buckets[level][digit].first;
            if level == 0 {
                return Some(self.remove(index));
            }
            self.buckets[level][digit] = EMPTY;
            self.occupied[level] &= !(1 << digit);
            while index != NONE {
                let next = self.timers[index as usize].next;
                self.link(index);
                index = next;
            }
        }
        self.time_ms = self.time_ms.max(now_ms);
        None
    }

    /// When to poll next. For a distant timer this is the start of its bucket, which is before its deadline.
    pub fn next_due(&self) -> Option<u64> {
        self.earliest_bucket().map(|(_, _, start_ms)| start_ms)
    }

    /// Its level, its digit, and the time at which it starts.
    fn earliest_bucket(&self) -> Option<(usize, usize, u64)> {
        let level = self.occupied.iter().position(|&bits| bits != 0)?;
        let digit = self.occupied[level].trailing_zeros();
        let shift = level as u32 * DIGIT_BITS;
        let higher_digits = self.time_ms & u64::MAX.unbounded_shl(shift + DIGIT_BITS);
        Some((level, digit as usize, higher_digits | u64::from(digit) << shift))
    }

    fn bucket_of(&self, due_ms: u64) -> (usize, usize) {
        let level = ((due_ms ^ self.time_ms) | 1).ilog2() / DIGIT_BITS;
        (level as usize, (due_ms >> (level * DIGIT_BITS)) as usize % BUCKETS_PER_LEVEL)
    }

    fn link(&mut self, index: u32) {
        let (level, digit) = self.bucket_of(self.timers[index as usize].due_ms);
        let bucket = &mut self.buckets[level][digit];
        let previous = std::mem::replace(&mut bucket.last, index);
        match previous {
            NONE => bucket.first = index,
            _ => self.timers[previous as usize].next = index,
        }
        let timer = &mut self.timers[index as usize];
        (timer.previous, timer.next) = (previous, NONE);
        self.occupied[level] |= 1 << digit;
    }

    fn remove(&mut self, index: u32) -> T {
        let Timer { due_ms, previous, next, value, .. } = self.timers.remove(index as usize);
        let (level, digit) = self.bucket_of(due_ms);
        let bucket = &mut self.buckets[level][digit];
        match previous {
            NONE => bucket.first = next,
            _ => self.timers[previous as usize].next = next,
        }
        match next {
            NONE => bucket.last = previous,
            _ => self.timers[next as usize].previous = previous,
        }
        if bucket.first == NONE {
            self.occupied[level] &= !(1 << digit);
        }
        value
    }
}

#[cfg(test)]
mod tests;
