//! The account of what was sent and what came of it.

use serde::Serialize;

use super::latency::Recorder;
use super::script::Arrival;
use super::seen::Seen;
use crate::workload::Workload;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Counts {
    pub published: u64,
    /// Confirmed or committed.
    pub confirmed: u64,
    pub nacked: u64,
    pub received: u64,
    /// Delayed messages that came before their time.
    pub early: u64,
    /// Of churn.
    pub cycles: u64,
}

/// Any of these fails a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Faults {
    pub lost: u64,
    pub duplicated: u64,
    pub damaged: u64,
    pub misrouted: u64,
    pub out_of_order: u64,
    /// Nacked although no limit was set.
    pub refused: u64,
    /// Came back after a rejection without the mark of that, or came first with it.
    pub mismarked: u64,
}

impl Faults {
    /// Such as "2 lost, 1 damaged", or `None` if there are none.
    pub fn describe(&self) -> Option<String> {
        let Self { lost, duplicated, damaged, misrouted, out_of_order, refused, mismarked } = *self;
        let kinds = [
            (lost, "lost"),
            (duplicated, "duplicated"),
            (damaged, "damaged"),
            (misrouted, "misrouted"),
            (out_of_order, "out of order"),
            (refused, "refused"),
            (mismarked, "mismarked"),
        ];
        let found =
            kinds.iter().filter(|(count, _)| *count > 0).map(|(count, kind)| format!("{count} {kind}"));
        Some(found.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    }
}

/// One publisher's messages.
#[derive(Clone, Default)]
pub struct Account {
    pub sent: u64,
    /// Deliveries, of all copies.
    pub received: u64,
    /// Deliveries that are no longer waited for, because the broker may have dropped them.
    pub written_off: u64,
    /// One past the highest sequence number received.
    pub reached: u64,
    /// Those confirmed or nacked.
    pub answered: Seen,
    pub nacked: Seen,
    /// Those that a consumer has rejected.
    pub rejected: Seen,
}

pub struct Ledger {
    pub accounts: Vec<Account>,
    /// By publisher, then by copy.
    seen: Vec<Seen>,
    pub copies: u64,
    pub counts: Counts,
    pub faults: Faults,
    pub latency: Recorder,
    pub confirm_latency: Recorder,
}

impl Ledger {
    pub fn new(workload: &Workload) -> Self {
        let publishers = workload.publishers as usize;
        Self {
            accounts: vec![Account::default(); publishers],
            seen: vec![Seen::default(); publishers * workload.copies() as usize],
            copies: workload.copies().into(),
            counts: Counts::default(),
            faults: Faults::default(),
            latency: Recorder::default(),
            confirm_latency: Recorder::default(),
        }
    }

    #[inline]
    pub fn receive(&mut self, arrival: &Arrival, copy: u32, now_ns: u64) {
        let stamp = arrival.stamp;
        let account = &mut self.accounts[stamp.publisher as usize];
        if stamp.sequence >= account.sent {
            self.faults.damaged += 1;
            return;
        }
        if !self.seen[stamp.publisher as usize * self.copies as usize + copy as usize].insert(stamp.sequence)
        {
            self.faults.duplicated += 1;
            return;
        }
        account.received += 1;
        account.reached = account.reached.max(stamp.sequence + 1);
        self.counts.received += 1;
        let late_ns = stamp.age_ns(now_ns.wrapping_sub(arrival.delay_ns));
        self.counts.early += u64::from(late_ns < 0);
        self.latency.record(late_ns.max(0) as u64);
    }

    /// Deliveries that have not come, of messages that were not nacked.
    pub fn missing(&self) -> u64 {
        ((self.counts.published - self.counts.nacked) * self.copies).saturating_sub(self.counts.received)
    }

    /// Deliveries that have not come, of messages that were confirmed.
    pub fn missing_confirmed(&self) -> u64 {
        let owners =
            self.accounts.iter().flat_map(|account| std::iter::repeat_n(account, self.copies as usize));
        let missing = owners.zip(&self.seen).map(|(account, seen)| {
            let confirmed = |number| account.answered.contains(number) && !account.nacked.contains(number);
            (seen.floor()..account.sent).filter(|&number| confirmed(number) && !seen.contains(number)).count()
        });
        missing.sum::<usize>() as u64
    }
}
