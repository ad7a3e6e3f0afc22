//! A queue's ready messages in the order of delivery: by priority, the returned ones before the fresh.
//!
//! The bytes are in the store. What is kept here grows with the messages out of line, not with the backlog.

use std::collections::BTreeMap;
use std::mem;

use crate::message::{Message, QueueId, Span};
use crate::store::{Entry, Lane, LaneKey, Lent, Read, Store, Tally};

/// How many high-priority messages a quorum queue delivers for each normal one.
const QUORUM_HIGH_SHARE: u8 = 2;

/// A message that has left the backlog and is not settled yet.
pub(super) struct Taken {
    pub lane: u8,
    pub entry: Entry,
    pub redelivered: bool,
}

/// All that a delivery needs to know.
#[derive(Clone, Copy)]
pub(super) struct Handout<'a> {
    pub lane: u8,
    pub lent: Lent<'a>,
    pub redelivered: bool,
    pub returns: u32,
}

pub(super) enum Next {
    Ready(Taken),
    Pending,
    Empty,
}

#[inline]
pub(super) fn span_of(entry: &Entry) -> Span {
    Span::one(entry.position, entry.message.body_len(), entry.durable)
}

#[inline]
fn tally_of(span: &Span) -> Tally {
    Tally { count: span.count.into(), body_bytes: span.body_bytes }
}

/// The messages of one priority.
struct Level {
    lane: Lane,
    /// Behind the cursor and ready again, each with its redelivered flag.
    returned: BTreeMap<u64, (Span, bool)>,
    /// Ahead of the cursor, but on their way to another queue.
    withheld: BTreeMap<u64, Span>,
    delivered_before: u64,
    /// The latest `expiration` deadline since the lane was empty. One that is later still needs no index.
    latest_deadline: u64,
    /// The fresh and the returned head when last read, with their deadlines. Without this, heads that
    /// do not fit the store's cache together would push each other out of it for ever.
    read_heads: [Option<(u64, u64)>; 2],
}

impl Level {
    /// The first fresh message.
    #[inline]
    fn front(&mut self, store: &mut Store) -> Read {
        loop {
            match store.front(self.lane) {
                Read::Ready(entry) if self.withheld.remove(&entry.position).is_some() => {
                    store.take(self.lane)
                }
                read => return read,
            };
        }
    }

    fn first_returned(&mut self, store: &mut Store, ready: &mut Tally) -> Read {
        while let Some(first) = self.returned.first_entry() {
            match store.read(self.lane, *first.key()) {
                // Lost to damage, which the store has reported.
                Read::End => *ready -= tally_of(&first.remove().0),
                read => return read,
            }
        }
        Read::End
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    /// By priority. A level is made on first use.
    levels: Vec<Option<Box<Level>>>,
    /// No level above this one has a ready message.
    top: usize,
    ready: Tally,
    high_streak: u8,
    /// No ready message of the lowest level arrived before this, so its head need not be read to learn that.
    lowest_since_ms: u64,
}

impl Backlog {
    #[inline]
    pub fn ready(&self) -> Tally {
        self.ready
    }

    pub fn adopt(&mut self, number: u8, lane: Lane, store: &Store) {
        let index = usize::from(number);
        if self.levels.len() <= index {
            self.levels.reserve_exact(index + 1 - self.levels.len());
            self.levels.resize_with(index + 1, || None);
        }
        self.levels[index] = Some(Box::new(Level {
            lane,
            returned: BTreeMap::new(),
            withheld: BTreeMap::new(),
            delivered_before: store.delivered_before(lane),
            latest_deadline: u64::MAX,
            read_heads: [None; 2],
        }));
        self.ready += store.ahead(lane);
        self.top = self.top.max(index);
    }

    /// The store's lane for a priority, if that was ever used.
    #[inline]
    pub fn lane(&self, number: u8) -> Option<Lane> {
        Some(self.levels.get(usize::from(number))?.as_ref()?.lane)
    }

    /// The priorities in use, highest first.
    pub fn lanes(&self) -> impl Iterator<Item = (u8, Lane)> {
        let levels = self.levels.iter().enumerate().rev();
        levels.filter_map(|(number, level)| Some((number as u8, level.as_ref()?.lane)))
    }

    pub fn highest(&self) -> u8 {
        self.top as u8
    }

    #[inline]
    fn level(&mut self, number: u8) -> &mut Level {
        self.levels[usize::from(number)].as_mut().expect("a message's level outlives it")
    }

    #[inline]
    pub fn open(&mut self, queue: QueueId, stored: bool, number: u8, store: &mut Store) -> Lane {
        self.lane(number).unwrap_or_else(|| {
            let lane = store.open_lane(LaneKey { queue, number: number.into() }, stored);
            self.adopt(number, lane, store);
            lane
        })
    }

    /// Appends to an open level, and gives the position.
    #[inline]
    pub fn append(
        &mut self,
        number: u8,
        message: &Message,
        stamp_ms: u64,
        durable: bool,
        store: &mut Store,
    ) -> u64 {
        self.ready += Tally { count: 1, body_bytes: message.body_len() as u64 };
        self.top = self.top.max(number.into());
        store.append(self.level(number).lane, message, stamp_ms, durable)
    }

    /// Whether a message about to be appended expires no sooner than all that a restart would put ahead of it.
    #[inline]
    pub fn keeps_order(&mut self, number: u8, deadline: u64, store: &Store) -> bool {
        let level = self.level(number);
        let in_order = deadline >= level.latest_deadline || store.first_live(level.lane, 0).is_none();
        if in_order {
            level.latest_deadline = deadline;
        }
        in_order
    }

    /// The next message of a level.
    fn first(&mut self, number: u8, store: &mut Store) -> Read {
        match self.head(number, true, store) {
            Read::End => self.head(number, false, store),
            read => read,
        }
    }

    /// Whether the next message, by priority alone, is on its way from the disk.
    pub fn is_loading(&mut self, store: &mut Store) -> bool {
        let mut firsts = (0..=self.highest()).rev().map(|number| self.first(number, store));
        matches!(firsts.find(|read| !matches!(read, Read::End)), Some(Read::Pending))
    }

    /// The lowest level's share. `Empty` if its next message came after that of the highest.
    fn take_share(&mut self, store: &mut Store) -> Next {
        let high_ms = match self.first(self.highest(), store) {
            Read::Ready(entry) => entry.stamp_ms,
            _ => u64::MAX,
        };
        if self.lowest_since_ms <= high_ms {
            match self.first(0, store) {
                Read::Ready(entry) => self.lowest_since_ms = entry.stamp_ms,
                Read::Pending => return Next::Pending,
                Read::End => return Next::Empty,
            }
        }
        if self.lowest_since_ms <= high_ms { self.take_from(0, store) } else { Next::Empty }
    }

    /// [`Backlog::take`] for the usual case, without a handle of its own: the next message is in memory, has
    /// never been out, and `is_wanted`.
    #[inline(always)]
    pub fn lend<'a>(
        &mut self,
        weighted: bool,
        is_wanted: impl FnOnce(&Lent) -> bool,
        store: &'a mut Store,
    ) -> Option<Handout<'a>> {
        let level = self.levels.get(self.top)?.as_ref()?;
        if !level.returned.is_empty() || !level.withheld.is_empty() || weighted && self.top > 0 {
            return None;
        }
        let lent =
            store.lend(level.lane, |lent| lent.position >= level.delivered_before && is_wanted(lent))?;
        self.ready -= Tally { count: 1, body_bytes: lent.body_bytes.into() };
        Some(Handout { lane: self.top as u8, lent, redelivered: false, returns: 0 })
    }

    /// `weighted` gives the lowest level a share even while higher ones have messages that came later.
    #[inline]
    pub fn take(&mut self, weighted: bool, store: &mut Store) -> Next {
        if weighted && self.top > 0 {
            let share =
                if self.high_streak == QUORUM_HIGH_SHARE { self.take_share(store) } else { Next::Empty };
            // It keeps its turn while it is loaded, or it might be evicted before each next one.
            if !matches!(share, Next::Pending) {
                self.high_streak = (self.high_streak + 1) % (QUORUM_HIGH_SHARE + 1);
            }
            if !matches!(share, Next::Empty) {
                return share;
            }
        }
        loop {
            match self.take_from(self.top as u8, store) {
                Next::Empty if self.top > 0 => self.top -= 1,
                Next::Empty => {
                    // It is not zero only if the store lost messages to damage.
                    self.ready = Tally::default();
                    return Next::Empty;
                }
                next => return next,
            }
        }
    }

    #[inline]
    fn take_from(&mut self, number: u8, store: &mut Store) -> Next {
        let Some(Some(level)) = self.levels.get_mut(usize::from(number)) else { return Next::Empty };
        if !level.returned.is_empty() {
            match level.first_returned(store, &mut self.ready) {
                Read::Ready(entry) => {
                    let (_, redelivered) = self.take_returned(number, entry.position).expect("it was first");
                    return Next::Ready(Taken { lane: number, entry, redelivered });
                }
                Read::Pending => return Next::Pending,
                Read::End => {}
            }
        }
        self.take_fresh(number, store)
    }

    #[inline]
    pub fn take_fresh(&mut self, number: u8, store: &mut Store) -> Next {
        let level = self.level(number);
        loop {
            match store.take(level.lane) {
                Read::Ready(entry)
                    if level.withheld.is_empty() || level.withheld.remove(&entry.position).is_none() =>
                {
                    let redelivered = entry.position < level.delivered_before;
                    self.ready -= tally_of(&span_of(&entry));
                    return Next::Ready(Taken { lane: number, entry, redelivered });
                }
                Read::Ready(_) => {}
                Read::Pending => return Next::Pending,
                Read::End => return Next::Empty,
            }
        }
    }

    /// The oldest fresh message of a level, or its oldest returned one.
    pub fn head(&mut self, number: u8, returned: bool, store: &mut Store) -> Read {
        match self.levels.get_mut(usize::from(number)) {
            Some(Some(level)) if returned => level.first_returned(store, &mut self.ready),
            Some(Some(level)) => level.front(store),
            _ => Read::End,
        }
    }

    pub fn note_head(&mut self, number: u8, returned: bool, position: u64, deadline: u64) {
        self.level(number).read_heads[usize::from(returned)] = Some((position, deadline));
    }

    /// The deadline that was noted, if that message is still the head.
    pub fn noted_deadline(&self, number: u8, returned: bool, store: &Store) -> Option<u64> {
        let level = self.levels.get(usize::from(number))?.as_ref()?;
        let (position, deadline) = level.read_heads[usize::from(returned)]?;
        let is_head = if returned {
            level.returned.first_key_value().is_some_and(|(&first, _)| first == position)
        } else {
            position >= store.cursor(level.lane)
                && !level.withheld.contains_key(&position)
                && self.is_live(number, position, store)
        };
        is_head.then_some(deadline)
    }

    pub fn forget_heads(&mut self) {
        self.levels.iter_mut().flatten().for_each(|level| level.read_heads = [None; 2]);
    }

    /// Whether the message is unsettled, wherever it is.
    pub fn is_live(&self, number: u8, position: u64, store: &Store) -> bool {
        self.lane(number).is_some_and(|lane| store.first_live(lane, position) == Some(position))
    }

    pub fn put_back(&mut self, number: u8, span: Span, redelivered: bool) {
        self.count_again(number, &span);
        self.level(number).returned.insert(span.first, (span, redelivered));
    }

    fn count_again(&mut self, number: u8, span: &Span) {
        self.ready += tally_of(span);
        self.top = self.top.max(number.into());
        if number == 0 {
            self.lowest_since_ms = 0;
        }
    }

    pub fn take_returned(&mut self, number: u8, position: u64) -> Option<(Span, bool)> {
        let returned = self.level(number).returned.remove(&position)?;
        self.ready -= tally_of(&returned.0);
        Some(returned)
    }

    /// Whether a live message at this position waits for a consumer.
    pub fn is_ready(&self, number: u8, position: u64, store: &Store) -> bool {
        let Some(Some(level)) = self.levels.get(usize::from(number)) else { return false };
        if position < store.cursor(level.lane) {
            level.returned.contains_key(&position)
        } else {
            !level.withheld.contains_key(&position)
        }
    }

    pub fn is_redelivered(&self, number: u8, position: u64) -> bool {
        let Some(Some(level)) = self.levels.get(usize::from(number)) else { return false };
        level.returned.get(&position).map_or(position < level.delivered_before, |returned| returned.1)
    }

    /// The first ready message of a level at or after a position.
    pub fn scan(&self, number: u8, from: u64, store: &mut Store) -> Read {
        let Some(Some(level)) = self.levels.get(usize::from(number)) else { return Read::End };
        for (&position, _) in level.returned.range(from..) {
            if let read @ (Read::Ready(_) | Read::Pending) = store.read(level.lane, position) {
                return read;
            }
        }
        let mut from = from.max(store.cursor(level.lane));
        // Passed over unread: each try starts here again, and they may not fit the store's cache together.
        while let Some(leaving) = store.first_live(level.lane, from)
            && level.withheld.contains_key(&leaving)
        {
            from = leaving + 1;
        }
        store.scan(level.lane, from)
    }

    /// The position after `count` ready messages from `from` on, and how many there really were.
    pub fn skip(&self, number: u8, from: u64, count: u64, store: &Store) -> (u64, u64) {
        let Some(Some(level)) = self.levels.get(usize::from(number)) else { return (from, 0) };
        let returned = level.returned.range(from..).take(count as usize);
        let (mut next, mut skipped) =
            returned.fold((from, 0), |(_, skipped), (position, _)| (position + 1, skipped + 1));
        while skipped < count && next < store.end(level.lane) {
            let start = next.max(store.cursor(level.lane));
            let live;
            (next, live) = store.skip(level.lane, start, count - skipped);
            skipped += live.saturating_sub(level.withheld.range(start..next).count() as u64);
        }
        (next, skipped)
    }

    /// Takes a ready message out from wherever it stands.
    pub fn pull(&mut self, number: u8, span: Span) {
        if self.take_returned(number, span.first).is_none() {
            self.ready -= tally_of(&span);
            self.level(number).withheld.insert(span.first, span);
        }
    }

    /// Takes the message at this position if it is the first fresh one, which is cheaper than to pull it.
    pub fn take_if_first(&mut self, number: u8, position: u64, store: &mut Store) -> bool {
        let level = self.level(number);
        let is_first = store.first_live(level.lane, store.cursor(level.lane)).is_some_and(|first| {
            first == position
                || level.withheld.contains_key(&first)
                    && matches!(level.front(store), Read::Ready(entry) if entry.position == position)
        });
        is_first && matches!(self.take_fresh(number, store), Next::Ready(_))
    }

    pub fn is_at_cursor(&self, number: u8, position: u64, store: &Store) -> bool {
        self.lane(number).is_some_and(|lane| store.cursor(lane) == position)
    }

    /// Undoes [`Backlog::pull`].
    pub fn restore(&mut self, number: u8, span: Span) {
        match self.level(number).withheld.remove(&span.first) {
            Some(_) => self.count_again(number, &span),
            None => self.put_back(number, span, true),
        }
    }

    /// Settles messages that were taken, or that were pulled.
    #[inline]
    pub fn settle(&mut self, number: u8, span: Span, store: &mut Store) {
        let level = self.level(number);
        if !level.withheld.is_empty() {
            level.withheld.extract_if(span.positions(), |_, _| true).for_each(drop);
        }
        store.settle(level.lane, span);
    }

    /// Removes everything ahead of a level's cursor, withheld or not, and hands out its returned messages.
    pub fn purge(&mut self, number: u8, store: &mut Store) -> impl Iterator<Item = Span> + use<> {
        let level = self.level(number);
        let (mut gone, returned) = (store.ahead(level.lane), mem::take(&mut level.returned));
        mem::take(&mut level.withheld).values().for_each(|span| gone -= tally_of(span));
        returned.values().for_each(|(span, _)| gone += tally_of(span));
        store.purge(level.lane);
        self.ready -= gone;
        returned.into_values().map(|(span, _)| span)
    }
}
