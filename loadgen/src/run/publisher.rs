//! A publishing channel: how much it may send, and its confirms.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use leveret::amqp::Method;

use super::ledger::Ledger;
use super::script::{Script, Stamp};
use crate::workload::Workload;

const NANOSECONDS: u128 = 1_000_000_000;

/// What all publishers go by.
pub struct Pace {
    publishers: u64,
    window: Option<u64>,
    confirms: Option<u64>,
    transaction: Option<u64>,
    pub rate: Option<u64>,
    /// When message 0 was due.
    pub start_ns: u64,
    /// The messages numbered below this, counting through the publishers in turn, may be sent.
    pub released: u64,
    /// No more will be released, so an unfinished transaction is to be committed.
    pub ending: bool,
    /// The broker may be dropping messages, so a gap must not hold the window shut.
    pub dropping: bool,
}

impl Pace {
    pub fn new(workload: &Workload) -> Self {
        Self {
            publishers: workload.publishers.into(),
            window: workload.window(),
            confirms: workload.confirms(),
            transaction: workload.transaction,
            rate: workload.rate,
            start_ns: 0,
            released: 0,
            ending: false,
            dropping: workload.drops_after().is_some_and(|after| after.is_zero()),
        }
    }

    pub fn awaits_answers(&self) -> bool {
        self.confirms.or(self.transaction).is_some()
    }

    pub fn due_ns(&self, number: u64) -> Option<u64> {
        Some(self.start_ns + (u128::from(number) * NANOSECONDS).div_ceil(self.rate?.into()) as u64)
    }

    /// How many messages are due by now.
    pub fn due_count(&self, now_ns: u64) -> u64 {
        let elapsed_ns = u128::from(now_ns - self.start_ns);
        self.rate.map_or(u64::MAX, |rate| (elapsed_ns * u128::from(rate) / NANOSECONDS) as u64 + 1)
    }
}

pub struct Publisher {
    pub index: u32,
    channel: u16,
    /// For each batch that awaits confirms: one past its last sequence number, and when it was written.
    batches: VecDeque<(u64, u64)>,
    committing: bool,
}

impl Publisher {
    pub fn new(index: u32, channel: u16) -> Self {
        Self { index, channel, batches: VecDeque::new(), committing: false }
    }

    /// Appends what it may send, stopping after `room` bytes. Tells whether it stopped for that reason.
    pub fn produce(&mut self, turn: &mut Turn, room: usize, frame_max: u32, out: &mut Vec<u8>) -> bool {
        let Turn { script, ledger, pace, now_ns } = turn;
        if self.committing {
            return false;
        }
        let account = &mut ledger.accounts[self.index as usize];
        let share = pace.released.saturating_sub(self.index.into()).div_ceil(pace.publishers);
        let mut end = share;
        if let Some(window) = pace.window {
            let mut gone = (account.received + account.written_off) / ledger.copies + account.nacked.count();
            if pace.dropping {
                gone = gone.max(account.reached);
            }
            end = end.min(gone + window);
        }
        if let Some(limit) = pace.confirms.or(pace.transaction) {
            end = end.min(account.answered.count() + limit);
        }

        let (first, full) = (account.sent, out.len() + room);
        let mut sequence = first;
        while sequence < end && out.len() < full {
            let number = sequence * pace.publishers + u64::from(self.index);
            let time_ns = pace.due_ns(number).unwrap_or(*now_ns);
            script.write(Stamp { publisher: self.index, sequence, time_ns }, self.channel, frame_max, out);
            sequence += 1;
        }
        account.sent = sequence;
        ledger.counts.published += sequence - first;

        if sequence > first && pace.awaits_answers() {
            self.batches.push_back((sequence, *now_ns));
        }
        let open = sequence - account.answered.count();
        if pace.transaction.is_some_and(|size| open == size || (open > 0 && pace.ending && sequence >= share))
        {
            Method::TxCommit.encode(self.channel, out);
            self.committing = true;
        }
        sequence < end
    }

    /// Takes a `basic.ack` or, if not `accepted`, a `basic.nack`.
    pub fn answer(&mut self, turn: &mut Turn, tag: u64, multiple: bool, accepted: bool) -> Result<()> {
        let ledger = &mut *turn.ledger;
        let account = &mut ledger.accounts[self.index as usize];
        let tag = if multiple && tag == 0 { account.sent } else { tag };
        ensure!((1..=account.sent).contains(&tag), "the broker confirmed message {tag}, which was not sent");
        ensure!(multiple || !account.answered.contains(tag - 1), "the broker confirmed message {tag} twice");
        let first = if multiple { account.answered.floor() } else { tag - 1 };
        let mut batch = self.batches.partition_point(|(end, _)| *end <= first);
        for sequence in first..tag {
            if !account.answered.insert(sequence) {
                continue;
            }
            if accepted {
                ledger.counts.confirmed += 1;
            } else {
                ledger.counts.nacked += 1;
                account.nacked.insert(sequence);
            }
            while self.batches.get(batch).is_some_and(|(end, _)| *end <= sequence) {
                batch += 1;
            }
            if let Some((_, written_ns)) = self.batches.get(batch) {
                let due_ns = turn.pace.due_ns(sequence * turn.pace.publishers + u64::from(self.index));
                ledger.confirm_latency.record(turn.now_ns - due_ns.unwrap_or(*written_ns));
            }
        }
        while self.batches.pop_front_if(|(end, _)| *end <= account.answered.floor()).is_some() {}
        Ok(())
    }

    pub fn committed(&mut self, turn: &mut Turn) -> Result<()> {
        ensure!(std::mem::take(&mut self.committing), "the broker sent tx.commit-ok unasked");
        self.answer(turn, 0, true, true)
    }
}

/// What a channel works with while its connection is served.
pub struct Turn<'a> {
    pub script: &'a Script,
    pub ledger: &'a mut Ledger,
    pub pace: &'a Pace,
    pub now_ns: u64,
}
