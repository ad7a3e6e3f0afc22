//! Streams: each consumer reads the one lane from a position of its own, and only retention removes.

use std::ops::Range;

use super::backlog::{Handout, Next, span_of};
use super::{Context, Event, Origin, Queue, Reading, Start};
use crate::amqp::Properties;
use crate::message::Message;
use crate::store::{Lane, Read, Store};

pub(super) struct Stream {
    lane: Lane,
    /// The batch that was synced last. Readers stop at its end, so no offset they see is ever reused.
    last_batch: Range<u64>,
    /// The end of what is synced or about to be.
    submitted: u64,
    /// Readers that had nothing to read may have something now.
    has_news: bool,
}

impl Stream {
    pub fn new(lane: Lane, store: &Store) -> Box<Self> {
        let end = store.end(lane);
        Box::new(Self { lane, last_batch: end.saturating_sub(1)..end, submitted: end, has_news: false })
    }

    pub fn synced(&mut self, first: u64, count: u32) {
        self.last_batch = first..first + u64::from(count);
        self.has_news = true;
    }
}

pub(super) struct Reader {
    next: u64,
    /// While it searches for a time: that time, and the position at or before which the answer lies.
    search: Option<(u64, u64)>,
    reading: Reading,
}

impl Reader {
    pub fn new(reading: Reading, stream: &Stream, store: &Store) -> Self {
        let end = store.end(stream.lane);
        let (next, search) = match reading.start {
            Start::Offset(offset) => (offset, None),
            Start::Last => (stream.last_batch.start, None),
            Start::Next => (end, None),
            Start::Since { clock_ms } => (store.cursor(stream.lane), Some((clock_ms, end))),
        };
        Self { next, search, reading }
    }

    fn read(&mut self, stream: &Stream, store: &mut Store) -> Read {
        while let Some((since_ms, high)) = self.search.filter(|&(_, high)| self.next < high) {
            let middle = self.next.midpoint(high);
            match store.read(stream.lane, middle) {
                Read::Ready(entry) if entry.stamp_ms >= since_ms => self.search = Some((since_ms, middle)),
                Read::Pending => return Read::Pending,
                _ => self.next = middle + 1,
            }
        }
        self.search = None;
        match store.scan(stream.lane, self.next) {
            Read::Ready(entry) if entry.position >= stream.last_batch.end => Read::End,
            read => read,
        }
    }

    fn wants(&self, message: &Message) -> bool {
        let Reading { filter, match_unfiltered, .. } = &self.reading;
        filter.is_empty() || {
            let value = Properties::decode_trusted(message.view().properties).header("x-stream-filter-value");
            let value = value.and_then(|value| value.as_bytes());
            value.map_or(*match_unfiltered, |value| filter.iter().any(|wanted| wanted == value))
        }
    }
}

impl Queue {
    pub(super) fn commit_stream(&mut self, context: &mut Context) {
        let Some(stream) = &mut self.stream else { return };
        let (first, end) = (stream.submitted, context.store.end(stream.lane));
        if first < end {
            stream.submitted = end;
            context.unconfirmed += end - first;
            let synced = Event::Confirmed { first, count: (end - first) as u32, accepted: true };
            context.after_sync.push((Origin::Queue(self.definition.id), synced));
        }
    }

    pub(super) fn dispatch_stream(&mut self, context: &mut Context) {
        if self.stream.as_mut().is_some_and(|stream| std::mem::take(&mut stream.has_news)) {
            self.consumers.offer_all();
        }
        while let Some(slot) = self.consumers.next(self.definition.id, &mut context.links)
            && self.step()
            && let (Some(stream), Some(reader)) = (&mut self.stream, &mut self.consumers.get(slot).reader)
        {
            match reader.read(stream, &mut context.store) {
                Read::Ready(entry) => {
                    reader.next = entry.position + 1;
                    if reader.wants(&entry.message) {
                        let handout = Handout { lane: 0, lent: entry.lend(), redelivered: false, returns: 0 };
                        self.deliver(slot, handout, &mut context.links, &mut context.post);
                    }
                }
                waiting => {
                    stream.has_news |= matches!(waiting, Read::Pending);
                    self.consumers.set_idle(slot);
                }
            }
        }
    }

    pub(super) fn enforce_retention(&mut self, context: &mut Context) {
        let settings = &self.definition.settings;
        let (max_bytes, max_age_ms) = (settings.max_length_bytes, settings.max_age_ms);
        self.head_deadline = None;
        loop {
            if max_bytes.is_none_or(|limit| self.backlog.ready().body_bytes <= limit) {
                let Some(max_age_ms) = max_age_ms else { return };
                let Some(deadline) = self.oldest_deadline(max_age_ms, &mut context.store) else { return };
                if deadline > context.now.clock_ms {
                    self.head_deadline = Some(deadline);
                    return;
                }
            }
            if !self.step() {
                return;
            }
            let Next::Ready(taken) = self.backlog.take_fresh(0, &mut context.store) else { return };
            self.forget(0, span_of(&taken.entry), context);
        }
    }

    /// It is noted, or a message that is larger than the store's cache would be read again and again.
    fn oldest_deadline(&mut self, max_age_ms: u64, store: &mut Store) -> Option<u64> {
        self.backlog.noted_deadline(0, false, store).or_else(|| {
            let Read::Ready(oldest) = self.backlog.head(0, false, store) else { return None };
            let deadline = oldest.stamp_ms.saturating_add(max_age_ms).saturating_add(1);
            self.backlog.note_head(0, false, oldest.position, deadline);
            Some(deadline)
        })
    }
}
