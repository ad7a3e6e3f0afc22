//! Writes deliveries to the client.

use std::cell::RefCell;

use bytes::Bytes;

use super::Context;
use super::channel::Channel;
use super::held::Held;
use super::session::Session;
use crate::amqp::{self, Properties, TableWriter, Value};
use crate::message::{Flags, Parcel, View};
use crate::queue::{Delivery, SourceSlot, Verdict};
use crate::topology::QueueKind;

/// From this size on, a body is sent from where it lies, and many consumers share one copy.
const SHARED_BYTES: usize = 12 * 1024;

/// A header that the broker adds as it delivers.
type Added = (&'static str, u64);

thread_local! {
    /// Every delivery from a stream is rewritten, and must not allocate for that.
    static REWRITTEN: RefCell<[Vec<u8>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

impl Channel {
    /// `remaining` is given for the answer to a get.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        slot: SourceSlot,
        delivery: &Delivery,
        parcel: &Parcel,
        remaining: Option<u32>,
        session: &mut Session,
        context: &mut Context,
    ) {
        let &Delivery { position, returns, lane, durable, redelivered, .. } = delivery;
        let view = &parcel.view(delivery.message);
        let (number, reachable) = (self.id.number, self.is_open() && !session.muted);
        let source = &mut self.sources[slot as usize];
        self.last_tag += 1;
        let (tag, body_bytes) = (self.last_tag, view.body.len() as u32);
        let deadline_ms = context.now.clock_ms.saturating_add(source.timeout_ms);
        let held = Held { tag, position, deadline_ms, body_bytes, source: slot, lane, durable };

        if source.no_ack && reachable {
            self.settlements.add(self.id, source, &held, Verdict::Taken, context);
        } else {
            source.held += 1;
            self.prefetch.unacknowledged += u32::from(source.takes_prefetch());
            if source.lent > 0 {
                source.lent -= 1;
                self.prefetch.lent -= 1;
            }
            if reachable {
                self.held.push(held);
                session.consumer_deadline_ms = session.consumer_deadline_ms.min(deadline_ms);
            } else {
                self.unsent.push_back((held, redelivered));
            }
        }
        // The queue has charged for it, whether or not it can be sent.
        if remaining.is_none() {
            session.flow.delivered(source.shard, delivery.message.flat_len());
        }
        if !reachable {
            return;
        }

        let out = session.output.buffer();
        if let Some(remaining) = remaining {
            amqp::write_get_ok(out, number, tag, redelivered, view.exchange, view.key, remaining);
        } else {
            let consumer_tag = source.tag.as_deref().unwrap_or_default().as_bytes();
            amqp::write_deliver(out, number, consumer_tag, tag, redelivered, view.exchange, view.key);
        }
        let added = match source.kind {
            QueueKind::Stream => Some(("x-stream-offset", position)),
            _ => (returns > 0).then_some(("x-delivery-count", returns.into())),
        };
        session.counters.delivered[usize::from(remaining.is_some())][usize::from(source.no_ack)] += 1;
        self.counters.delivered += 1;
        self.counters.redelivered += u64::from(redelivered);
        let block = if view.body.len() >= SHARED_BYTES { parcel.heap_block(delivery.message) } else { None };
        self.write_content(view, added, block, session);
    }

    /// `block` holds the message, if that may be kept until it is sent.
    #[inline(always)]
    pub fn write_content(
        &self,
        view: &View,
        added: Option<Added>,
        block: Option<&Bytes>,
        session: &mut Session,
    ) {
        let (output, frame_max) = (&mut session.output, session.frame_max);
        if added.is_none() && !view.flags.contains(Flags::BLIND_COPIES) {
            output.write_content(self.id.number, view.properties, view.body, frame_max, block);
        } else {
            REWRITTEN.with_borrow_mut(|scratch| {
                let properties = rewrite(view.properties, added, scratch);
                output.write_content(self.id.number, properties, view.body, frame_max, block);
            });
        }
    }
}

/// The properties without `BCC`, and with the added header.
fn rewrite<'a>(properties: &[u8], added: Option<Added>, scratch: &'a mut [Vec<u8>; 2]) -> &'a [u8] {
    scratch.iter_mut().for_each(Vec::clear);
    let [entries, rewritten] = scratch;
    let properties = Properties::decode_trusted(properties);
    let mut headers = TableWriter::new(entries);
    for (name, value) in properties.headers.unwrap_or_default().iter() {
        if name != b"BCC" && added.is_none_or(|(replaced, _)| name != replaced.as_bytes()) {
            headers.insert(name, value);
        }
    }
    if let Some((name, number)) = added {
        headers.insert(name, Value::I64(number as i64));
    }
    Properties { headers: Some(headers.finish()), ..properties }.encode(rewritten);
    rewritten
}
