//! What the broker has promised, judged only by what clients have sent and seen.
//!
//! A message is followed from each queue that it was published to, its home, into the queue for dead letters.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::client::Delivery;

/// Begins the text of each broken promise, which tells it from other failures.
pub const BROKEN: &str = "broken promise";

pub const QUEUE_TTL_MS: u64 = 150;
pub const RETRY_PAUSE_MS: u64 = 20;
pub const DELIVERY_LIMIT: i64 = 2;
pub const MAX_PRIORITY: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    Plain,
    Priority,
    Quorum,
    Ttl,
    Retry,
    Unique,
    /// Drops its head, as a dead letter.
    Short,
    /// Behind the delayed exchange. It is often full.
    Later,
    Dead,
    /// Where an operator moves dead letters.
    Parked,
}

impl Queue {
    pub const ALL: [Self; 10] = {
        use Queue::*;
        [Plain, Priority, Quorum, Ttl, Retry, Unique, Short, Later, Dead, Parked]
    };

    pub fn name(self) -> String {
        format!("{self:?}")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Stop,
    /// Some shards may have stopped cleanly.
    FailedStop,
    Crash,
}

/// A message's number and its home.
pub type Key = (u64, Queue);

#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub number: u64,
    pub size: usize,
    pub persistent: bool,
    pub priority: u8,
    pub expiration_ms: Option<u64>,
    pub delay_ms: u64,
    pub in_transaction: bool,
}

impl Message {
    pub fn body(&self) -> Vec<u8> {
        let mut body = self.number.to_le_bytes().repeat(1 + self.size / 8);
        body.truncate(self.size.max(8));
        body
    }
}

#[derive(Clone, Debug, Default)]
struct Fate {
    message: Message,
    sent_ms: u64,
    confirmed_ms: Option<u64>,
    /// It must still be delivered: it is confirmed, and was never acknowledged or purged.
    owed: bool,
    let_go: bool,
    /// The most copies that may exist. A crash during a move adds one.
    copies: u32,
    /// Copies that a client holds.
    held: u32,
    /// Acknowledgements that a crash may yet undo.
    recent_acks: u32,
    discarded: bool,
    seen_since_start: bool,
    must_be_flagged: bool,
    /// Published twice, so its place in the order is open.
    repeated: bool,
    /// An operator may have moved or replayed it, so it can be anywhere.
    moved: bool,
    /// The count of returns, and the end of the pause: as now, and as a crash must leave them.
    retry: (i64, u64),
    synced_retry: (i64, u64),
}

impl Fate {
    fn lifetime_ms(&self, home: Queue) -> Option<u64> {
        self.message.expiration_ms.into_iter().chain((home == Queue::Ttl).then_some(QUEUE_TTL_MS)).min()
    }

    fn may_have_expired(&self, home: Queue, now_ms: u64) -> bool {
        self.lifetime_ms(home).is_some_and(|lifetime| now_ms >= self.sent_ms + lifetime)
    }

    /// Whether this long has certainly passed since the broker took the message.
    fn is_older_than(&self, duration_ms: Option<u64>, now_ms: u64) -> bool {
        self.confirmed_ms.zip(duration_ms).is_some_and(|(confirmed, duration)| now_ms > confirmed + duration)
    }

    fn may_have_died(&self, home: Queue, now_ms: u64) -> bool {
        self.discarded || matches!(home, Queue::Short | Queue::Retry) || self.may_have_expired(home, now_ms)
    }

    fn level(&self, home: Queue) -> u8 {
        if home == Queue::Priority { self.message.priority.min(MAX_PRIORITY) } else { 0 }
    }
}

#[derive(Default)]
pub struct Model {
    fates: BTreeMap<Key, Fate>,
    /// Since the start: the last number first seen, by queue, priority and publisher.
    last_seen: BTreeMap<(Queue, u8, bool), u64>,
    /// Since the start: how often an operator has sent the dead letters on.
    errands: u32,
    pub delivered: u64,
}

macro_rules! promise {
    ($holds:expr, $key:expr, $fate:expr, $text:literal) => {
        assert!($holds, "{BROKEN}: {:?} {}: {:?}", $key, $text, $fate)
    };
}

impl Model {
    pub fn sent(&mut self, message: Message, home: Queue, now_ms: u64) {
        let fresh = Fate { message, sent_ms: now_ms, copies: 1, ..Fate::default() };
        self.fates.entry((message.number, home)).and_modify(|fate| fate.repeated = true).or_insert(fresh);
    }

    pub fn confirmed(&mut self, key: Key, now_ms: u64) {
        let fate = self.fate(key);
        fate.owed = !fate.let_go;
        fate.confirmed_ms.get_or_insert(now_ms);
    }

    pub fn delivered(&mut self, from: Queue, delivery: &Delivery, now_ms: u64) -> Key {
        let first_death = delivery.text("x-first-death-queue");
        let home = Queue::ALL.into_iter().find(|queue| first_death == Some(&queue.name())).unwrap_or(from);
        let key = (u64::from_le_bytes(*delivery.body.first_chunk().expect("a number")), home);
        let Some(fate) = self.fates.get_mut(&key) else { panic!("{BROKEN}: {key:?} was never sent there") };
        self.delivered += 1;
        let is_intact = delivery.body == fate.message.body()
            && delivery.properties().priority == Some(fate.message.priority);
        promise!(is_intact, key, fate, "is damaged");
        promise!(fate.held < fate.copies, key, fate, "is delivered once too often");
        promise!(now_ms >= fate.sent_ms + fate.message.delay_ms, key, fate, "is released early");
        fate.held += 1;
        if fate.moved {
            return key;
        }
        if matches!(from, Queue::Dead | Queue::Parked) {
            let had_cause = match delivery.text("x-first-death-reason") {
                Some("rejected") => fate.discarded,
                Some("expired") => fate.may_have_expired(home, now_ms),
                Some("maxlen") => home == Queue::Short,
                Some("delivery_limit") => matches!(home, Queue::Retry | Queue::Quorum),
                _ => false,
            };
            promise!(had_cause, key, fate, "died without cause");
            return key;
        }
        promise!(
            delivery.redelivered || !fate.must_be_flagged || home == Queue::Later,
            key,
            fate,
            "is not flagged"
        );
        if home == Queue::Retry {
            let returns = delivery.number("x-delivery-count").unwrap_or(0);
            promise!((fate.retry.0..=DELIVERY_LIMIT).contains(&returns), key, fate, "has the wrong count");
            promise!(now_ms >= fate.retry.1, key, fate, "came back early");
            fate.retry.0 = returns;
        } else if home != Queue::Later && !fate.seen_since_start && !fate.repeated {
            let last = self.last_seen.insert((home, fate.level(home), fate.message.in_transaction), key.0);
            promise!(last < Some(key.0), key, fate, "is out of order");
        }
        (fate.seen_since_start, fate.must_be_flagged) = (true, true);
        key
    }

    pub fn acknowledged(&mut self, key: Key) {
        let fate = self.fate(key);
        (fate.owed, fate.let_go) = (false, true);
        fate.held -= 1;
        fate.copies -= 1;
        fate.recent_acks += 1;
    }

    pub fn discarded(&mut self, key: Key) {
        let fate = self.fate(key);
        fate.held -= 1;
        fate.discarded = true;
    }

    pub fn requeued(&mut self, key: Key, from: Queue, now_ms: u64) {
        let fate = self.fate(key);
        fate.held -= 1;
        if from == Queue::Retry && fate.copies == 1 {
            fate.retry = (fate.retry.0 + 1, now_ms + RETRY_PAUSE_MS);
        }
    }

    /// A purge or a delete was asked for while the broker was at rest. It is `done` once answered.
    pub fn emptied(&mut self, queue: Queue, done: bool, now_ms: u64) {
        for (_, fate) in self.fates.iter_mut().filter(|((_, home), _)| *home == queue) {
            let may_have_died = fate.may_have_died(queue, now_ms);
            if fate.held == 0 || may_have_died {
                (fate.owed, fate.let_go) = (false, true);
            }
            if done && fate.held == 0 && !may_have_died {
                fate.copies = 0;
            }
        }
    }

    pub fn pending_delays(&self, now_ms: u64) -> Vec<Key> {
        let is_pending = |fate: &Fate| fate.owed && now_ms < fate.sent_ms + fate.message.delay_ms;
        self.fates.iter().filter(|(_, fate)| is_pending(fate)).map(|(&key, _)| key).collect()
    }

    pub fn cancelled(&mut self, key: Key, done: bool) {
        let fate = self.fate(key);
        (fate.owed, fate.copies) = (false, u32::from(!done));
    }

    pub fn released(&mut self, key: Key) {
        self.fate(key).message.delay_ms = 0;
    }

    pub fn dead_letters_moved(&mut self, now_ms: u64) {
        self.errands += 1;
        for (&(_, home), fate) in &mut self.fates {
            fate.moved |= fate.may_have_died(home, now_ms);
        }
    }

    /// The broker has had the time that it may take to put settlements on disk.
    pub fn checkpoint(&mut self) {
        for fate in self.fates.values_mut() {
            (fate.recent_acks, fate.synced_retry) = (0, fate.retry);
        }
    }

    pub fn restarted(&mut self, ending: Ending, now_ms: u64) {
        let crashed = ending != Ending::Stop;
        self.last_seen.clear();
        // A copy can move on while its original waits for the confirm: once as a dead letter, and with each
        // replay back to its queue and out again.
        let chain = 2 + 2 * std::mem::take(&mut self.errands);
        if !crashed {
            self.checkpoint();
        }
        for (&(_, home), fate) in &mut self.fates {
            let may_be_moving = match home {
                Queue::Later => now_ms >= fate.sent_ms + fate.message.delay_ms,
                _ => fate.may_have_died(home, now_ms),
            };
            fate.copies += std::mem::take(&mut fate.recent_acks);
            if crashed && may_be_moving && fate.copies > 0 {
                fate.copies = if fate.moved { fate.copies.min(1000) * chain } else { fate.copies + 1 };
            }
            (fate.held, fate.seen_since_start, fate.retry) = (0, false, fate.synced_retry);
            fate.must_be_flagged = if fate.repeated || home == Queue::Unique && !fate.owed {
                false
            } else {
                fate.must_be_flagged || ending == Ending::Crash
            };
            if !fate.message.persistent && !matches!(home, Queue::Quorum | Queue::Later) {
                (fate.copies, fate.owed) = (0, false);
            }
        }
    }

    /// With the broker at rest, `basic.get` gave this. No message that is owed may have a better claim.
    pub fn got(&self, from: Queue, got: Option<Key>, now_ms: u64) {
        if got.is_some_and(|key| self.fates[&key].moved) {
            return;
        }
        if let Some(key) = got.filter(|_| from != Queue::Dead) {
            let fate = &self.fates[&key];
            promise!(!fate.is_older_than(fate.lifetime_ms(from), now_ms), key, fate, "has outlived its time");
        }
        for (key, fate) in self.fates.iter().filter(|(_, fate)| fate.owed && fate.held == 0 && !fate.moved) {
            let (number, home) = *key;
            let is_there = match from {
                Queue::Dead => fate.is_older_than(fate.lifetime_ms(home), now_ms),
                // A full target is tried again only after a pause.
                Queue::Later => false,
                _ => home == from && !fate.may_have_died(home, now_ms),
            };
            let is_ahead = got.is_none_or(|got| {
                let other = &self.fates[&got];
                let is_comparable = fate.message.in_transaction == other.message.in_transaction
                    && !fate.repeated
                    && !other.repeated;
                let rank =
                    |fate: &Fate, number| (Reverse(fate.level(home)), if is_comparable { number } else { 0 });
                from != Queue::Dead && rank(fate, number) < rank(other, got.0)
            });
            promise!(!(is_there && is_ahead), key, fate, "is passed over");
        }
    }

    /// Every queue has been drained.
    pub fn finish(&self) {
        self.fates.iter().for_each(|(key, fate)| promise!(!fate.owed, key, fate, "is lost"));
    }

    fn fate(&mut self, key: Key) -> &mut Fate {
        self.fates.get_mut(&key).expect("it was sent")
    }
}
