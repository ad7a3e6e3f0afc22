//! An input read as a series of decisions. Once it is used up, each is the first of its options.

use arbitrary::Unstructured;

/// Numbers at which arithmetic and casts go wrong.
const EDGES: [u64; 12] = [
    0,
    1,
    0xff,
    0xffff,
    1 << 24,
    0x7fff_ffff,
    0xffff_ffff,
    1 << 32,
    1 << 55,
    (1 << 63) - 1,
    1 << 63,
    u64::MAX,
];

pub struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(Unstructured::new(input))
    }

    pub fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.choose_index(count).unwrap_or(0)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let length = self.below(most + 1).min(self.0.len());
        self.0.bytes(length).expect("they are there")
    }

    /// Mostly a small one.
    pub fn number(&mut self) -> u64 {
        match self.below(16) {
            ..10 => self.below(8) as u64,
            10..13 => self.below(256) as u64,
            13..15 => self.pick(&EDGES),
            _ => self.0.arbitrary().unwrap_or(0),
        }
    }

    /// Changes a byte or a little-endian number, or adds or removes a few bytes.
    pub fn spoil(&mut self, bytes: &mut Vec<u8>) {
        let start = self.below(bytes.len());
        let end = bytes.len().min(start + self.pick(&[1, 4, 8]));
        let mut word = [0; 8];
        word[..end - start].copy_from_slice(&bytes[start..end]);
        let old = u64::from_le_bytes(word);
        let new = match self.below(6) {
            0 => old.wrapping_add(self.number()),
            1 => old.wrapping_sub(self.number()),
            2 => self.pick(&EDGES),
            3 | 4 => self.number(),
            _ => return drop(bytes.splice(start..end, self.bytes(24).iter().copied())),
        };
        bytes[start..end].copy_from_slice(&new.to_le_bytes()[..end - start]);
    }
}

/// Seeds for a target to which any bytes mean something.
pub fn random_seeds(count: u64, length: usize) -> Vec<Vec<u8>> {
    let seed = |number| {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(number).fill(&mut bytes);
        bytes
    };
    (0..count).map(seed).collect()
}
