//! Which of a channel's publishes still wait for a shard's answer.

use std::collections::VecDeque;

/// Past this many unanswered publishes the channel's frames wait. Credit bounds only those that are routed.
const MAX_PENDING: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Pending {
    shards: u16,
    refused: bool,
}

#[derive(Default)]
pub(super) struct Confirms {
    answered: u64,
    pending: VecDeque<Pending>,
}

/// Consecutive publishes with the same outcome.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub last: u64,
    pub count: u64,
    pub accepted: bool,
}

impl Confirms {
    #[inline]
    pub fn next_sequence(&self) -> u64 {
        self.answered + self.pending.len() as u64 + 1
    }

    #[inline]
    pub fn push(&mut self, shards: u16) {
        self.pending.push_back(Pending { shards, refused: false });
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.pending.len() >= MAX_PENDING
    }

    pub fn record(&mut self, first: u64, count: u32, accepted: bool) {
        let start = (first - self.answered - 1) as usize;
        for pending in self.pending.range_mut(start..start + count as usize) {
            pending.shards -= 1;
            pending.refused |= !accepted;
        }
    }

    /// Answers go out in order, so that one frame can cover many.
    pub fn next_run(&mut self) -> Option<Run> {
        let refused = self.pending.front().filter(|first| first.shards == 0)?.refused;
        let count =
            self.pending.iter().take_while(|next| next.shards == 0 && next.refused == refused).count();
        self.pending.drain(..count);
        if self.pending.is_empty() {
            self.pending.shrink_to(1024);
        }
        self.answered += count as u64;
        Some(Run { last: self.answered, count: count as u64, accepted: !refused })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_publish_is_answered_once_in_order_and_only_after_all_its_shards() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let (mut confirms, mut answers, mut expected) = (Confirms::default(), Vec::new(), Vec::new());
            for _ in 0..random.usize(1..40) {
                let shards: Vec<bool> = (0..random.usize(..4)).map(|_| random.u8(..5) > 0).collect();
                answers.extend(shards.iter().map(|&accepted| (confirms.next_sequence(), accepted)));
                expected.push(!shards.contains(&false));
                confirms.push(shards.len() as u16);
            }
            random.shuffle(&mut answers);
            let mut seen = Vec::new();
            loop {
                while let Some(run) = confirms.next_run() {
                    seen.extend((0..run.count).map(|_| run.accepted));
                    assert_eq!(run.last, seen.len() as u64);
                    assert!(answers.iter().all(|&(waiting, _)| waiting > run.last));
                }
                let Some((sequence, accepted)) = answers.pop() else { break };
                confirms.record(sequence, 1, accepted);
            }
            assert_eq!(seen, expected);
        }
    }
}
