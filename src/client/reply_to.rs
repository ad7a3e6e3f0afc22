//! Direct reply-to: an address that names a channel, signed so that it cannot be altered or guessed.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Context;
use super::channel::Channel;
use super::session::Session;
use crate::amqp::{self, Method, Properties, Refusal};
use crate::message::{ConnectionId, View};
use crate::queue::ChannelId;

pub(super) const PSEUDO_QUEUE: &str = "amq.rabbitmq.reply-to";
/// Replies are sent at most once: past this much unread output they are dropped.
const UNREAD_BYTES: usize = 64 << 20;
const FIELD_BYTES: usize = 20;
const ADDRESS_BYTES: usize = FIELD_BYTES + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReplyAddress {
    pub channel: ChannelId,
    /// Tells apart the reply consumers that a channel has had.
    pub serial: u32,
}

/// The input has one fixed length, so a keyed hash is as good as an HMAC.
fn sign(fields: &[u8], session: &Session, context: &Context) -> [u8; ADDRESS_BYTES - FIELD_BYTES] {
    let vhost = session.identity.vhost.0.to_be_bytes();
    let digest =
        Sha256::new().chain_update(context.secret).chain_update(vhost).chain_update(fields).finalize();
    std::array::from_fn(|index| digest[index])
}

impl ReplyAddress {
    pub fn is_one(name: &[u8]) -> bool {
        name.strip_prefix(PSEUDO_QUEUE.as_bytes()).is_some_and(|rest| rest.starts_with(b"."))
    }

    fn spell(self, session: &Session, context: &Context) -> String {
        let ChannelId { connection: ConnectionId { shard, slot, serial }, number, epoch } = self.channel;
        let words = [u32::from(shard) << 16 | u32::from(number), slot, serial, epoch, self.serial];
        let mut bytes = words.map(u32::to_be_bytes).concat();
        bytes.extend(sign(&bytes, session, context));
        format!("{PSEUDO_QUEUE}.{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    #[inline]
    pub fn parse(name: &[u8], session: &Session, context: &Context) -> Option<Self> {
        let mut bytes = [0; ADDRESS_BYTES];
        let spelt = Self::is_one(name).then(|| &name[PSEUDO_QUEUE.len() + 1..])?;
        URL_SAFE_NO_PAD.decode_slice(spelt, &mut bytes).ok().filter(|&length| length == ADDRESS_BYTES)?;
        let (fields, signature) = bytes.split_at(FIELD_BYTES);
        let [both, slot, serial, epoch, own] =
            std::array::from_fn(|word| u32::from_be_bytes(fields.as_chunks().0[word]));
        let connection = ConnectionId { shard: (both >> 16) as u16, slot, serial };
        let address = Self { channel: ChannelId { connection, number: both as u16, epoch }, serial: own };
        bool::from(signature.ct_eq(&sign(fields, session, context))).then_some(address)
    }
}

pub(super) struct ReplyConsumer {
    pub tag: Arc<str>,
    serial: u32,
    address: String,
}

impl Channel {
    pub fn is_reply_tag(&self, tag: &str) -> bool {
        self.reply_consumer.as_ref().is_some_and(|consumer| *consumer.tag == *tag)
    }

    pub fn awaits_replies(&self, serial: u32) -> bool {
        self.is_open() && self.reply_consumer.as_ref().is_some_and(|consumer| consumer.serial == serial)
    }

    pub fn consume_replies(
        &mut self,
        tag: &str,
        no_ack: bool,
        no_wait: bool,
        session: &mut Session,
        context: &Context,
    ) -> Result<(), Refusal> {
        if self.reply_consumer.is_some() {
            return Err(Refusal::precondition("reply consumer already set"));
        }
        let tag = self.new_tag(tag)?;
        if !no_ack {
            return Err(Refusal::precondition("reply consumer cannot acknowledge"));
        }
        let serial = fastrand::u32(..);
        let address = ReplyAddress { channel: self.id, serial }.spell(session, context);
        self.reply(no_wait, Method::BasicConsumeOk { consumer_tag: &tag }, session);
        self.reply_consumer = Some(Box::new(ReplyConsumer { tag, serial, address }));
        Ok(())
    }

    /// A request's properties, with the pseudo-queue in `reply_to` replaced by this channel's address.
    pub fn with_reply_address(&self, properties: &Properties) -> Result<Vec<u8>, Refusal> {
        let consumer = self.reply_consumer.as_ref();
        let consumer = consumer.ok_or_else(|| Refusal::precondition("fast reply consumer does not exist"))?;
        let mut addressed = Vec::with_capacity(256);
        Properties { reply_to: Some(consumer.address.as_bytes()), ..*properties }.encode(&mut addressed);
        Ok(addressed)
    }

    pub fn deliver_reply(&mut self, serial: u32, view: &View, session: &mut Session) {
        let deliverable =
            self.awaits_replies(serial) && !session.muted && session.output.pending_bytes() < UNREAD_BYTES;
        let Some(consumer) = self.reply_consumer.as_ref().filter(|_| deliverable) else { return };
        self.last_tag += 1;
        self.counters.delivered += 1;
        let (out, tag) = (session.output.buffer(), consumer.tag.as_bytes());
        amqp::write_deliver(out, self.id.number, tag, self.last_tag, false, view.exchange, view.key);
        self.write_content(view, None, None, session);
    }
}
