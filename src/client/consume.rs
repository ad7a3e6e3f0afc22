//! Starting and stopping consumers, and `basic.get`.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::Context;
use super::channel::{Channel, Waiting};
use super::consumer_arguments::Arguments;
use super::reply_to::PSEUDO_QUEUE;
use super::session::{Session, Share};
use crate::amqp::{FieldTable, Method, Refusal, ReplyCode};
use crate::message::QueueId;
use crate::queue::{ConsumerSlot, MAX_UNACKNOWLEDGED, Operation, Pace, SourceSlot, Subscription};
use crate::topology::{Access, QueueDefinition, QueueKind};

/// Where deliveries come from: a consumer, or one `basic.get`. It lasts until the last of them is settled.
pub(super) struct Source {
    pub queue: QueueId,
    pub shard: u16,
    pub kind: QueueKind,
    /// Its index at the queue, while it is there.
    pub consumer: Option<ConsumerSlot>,
    /// `None` for a get.
    pub tag: Option<Arc<str>>,
    pub no_ack: bool,
    pub exclusive: bool,
    pub arguments: FieldTable,
    pub share: Option<Share>,
    pub pace: Pace,
    pub timeout_ms: u64,
    pub phase: Phase,
    pub held: u32,
    /// Its part of the channel-wide prefetch that is lent out, and its grants that have not ended.
    pub lent: u32,
    pub grants: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    Halting,
    Halted,
    Retired,
}

impl Source {
    fn new(queue: &QueueDefinition, no_ack: bool, context: &Context) -> Self {
        let timeout_ms = queue.settings.consumer_timeout_ms.or(context.settings.consumer_timeout_ms);
        Self {
            queue: queue.id,
            shard: context.post.shard_of(queue.id),
            kind: queue.kind,
            consumer: None,
            tag: None,
            no_ack,
            exclusive: false,
            arguments: FieldTable::default(),
            share: None,
            pace: Pace::default(),
            timeout_ms: timeout_ms.unwrap_or(u64::MAX),
            phase: Phase::Running,
            held: 0,
            lent: 0,
            grants: 0,
        }
    }

    #[inline]
    pub fn takes_prefetch(&self) -> bool {
        self.tag.is_some() && !self.no_ack
    }

    pub fn can_be_metered(&self) -> bool {
        self.kind == QueueKind::Classic
    }
}

impl Channel {
    pub fn get(
        &mut self,
        name: &str,
        no_ack: bool,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let queue = self.find_queue(name, Access::Read, session, context)?;
        let described = || context.topology.describe_queue(queue);
        if queue.kind == QueueKind::Stream {
            let text = format!("{} does not support basic.get", described());
            return Err(Refusal::new(ReplyCode::NotImplemented, text));
        }
        if queue.kind == QueueKind::Quorum && queue.settings.single_active_consumer {
            let text =
                format!("cannot obtain access to locked {}: it has a single active consumer", described());
            return Err(Refusal::new(ReplyCode::ResourceLocked, text));
        }
        let uncommitted = self.transaction.as_ref().map_or(0, |transaction| transaction.settlements.len());
        if self.held.len() + uncommitted >= MAX_UNACKNOWLEDGED as usize {
            return Err(Refusal::precondition(format!(
                "the channel holds {MAX_UNACKNOWLEDGED} unacknowledged messages"
            )));
        }
        let source = self.sources.insert(Source::new(queue, no_ack, context)) as SourceSlot;
        self.waiting = Some(Waiting::Get { name: queue.name.clone(), source });
        session.gets.line.push_back((self.id, queue.id));
        session.send_gets(context);
        Ok(())
    }

    pub fn consume(
        &mut self,
        method: Method,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        // RabbitMQ ignores `no_local` too.
        let Method::BasicConsume { queue: name, consumer_tag, no_ack, exclusive, no_wait, arguments, .. } =
            method
        else {
            return Ok(());
        };
        let name = self.queue_name(name)?;
        // A tag that a queue's consumer has is refused first, below.
        if name == PSEUDO_QUEUE && !self.consumer_tags.contains_key(consumer_tag) {
            return self.consume_replies(consumer_tag, no_ack, no_wait, session, context);
        }
        let tag = self.new_tag(consumer_tag)?;
        let queue = self.find_queue(&name, Access::Read, session, context)?;
        let described = context.topology.describe_queue(queue);
        // RabbitMQ ignores this flag on the other types, and applications have come to send it there.
        let exclusive = exclusive && queue.kind == QueueKind::Classic;
        let mut source =
            Source { exclusive, arguments: arguments.into(), ..Source::new(queue, no_ack, context) };
        source.share = Some(session.admit_consumer(arguments.as_bytes().len())?);
        source.pace.prefetch = if no_ack { 0 } else { self.prefetch.per_consumer };
        source.pace.channel_wide = self.prefetch.allowance(no_ack);

        let arguments = Arguments { table: arguments, queue: &described };
        let priority = arguments.read("x-priority", |value| value.as_integer())?.unwrap_or(0);
        let timeout_ms = arguments.read("x-consumer-timeout", |value| value.as_integer()?.try_into().ok())?;
        source.timeout_ms = timeout_ms.unwrap_or(source.timeout_ms);
        let reading =
            (queue.kind == QueueKind::Stream).then(|| arguments.reading(context.now)).transpose()?;
        check_supported(&source, self.prefetch.per_consumer, &arguments)?;
        if exclusive && queue.settings.single_active_consumer {
            return Err(Refusal::access(format!("{described} in exclusive use")));
        }

        session.flow.consumes_from(source.shard);
        let pace = source.pace;
        let slot = self.add_consumer(tag, source);
        let held = self.sources[slot as usize].held;
        let subscription = Subscription { source: slot, held, pace, priority, exclusive, reading };
        context.post.operate(self.id, queue.id, Operation::Consume(Box::new(subscription)));
        self.waiting = Some(Waiting::Consume { name: queue.name.clone(), source: slot, no_wait });
        Ok(())
    }

    /// As in RabbitMQ, a quorum queue's consumer that comes back under its tag goes on with what it holds.
    fn add_consumer(&mut self, tag: Arc<str>, source: Source) -> SourceSlot {
        let source = Source { tag: Some(tag.clone()), ..source };
        match self.resumable.remove(&(source.queue, tag)).filter(|_| !source.no_ack) {
            Some(slot) => {
                let former = &mut self.sources[slot as usize];
                *former = Source { held: former.held, ..source };
                slot
            }
            None => self.sources.insert(source) as SourceSlot,
        }
    }

    /// Also by a consumer or a get that has yet to hear from its queue.
    pub fn queues_being_read(&self) -> impl Iterator<Item = QueueId> {
        let sources = self.sources.iter().map(|(_, source)| source);
        sources.filter(|source| source.phase != Phase::Retired).map(|source| source.queue)
    }

    pub fn new_tag(&self, asked: &str) -> Result<Arc<str>, Refusal> {
        if self.consumer_tags.contains_key(asked) || self.is_reply_tag(asked) {
            Err(Refusal::new(ReplyCode::NotAllowed, format!("attempt to reuse consumer tag '{asked}'")))
        } else if asked.is_empty() {
            Ok(format!("amq.ctag-{}", URL_SAFE_NO_PAD.encode(fastrand::u128(..).to_le_bytes())).into())
        } else {
            Ok(asked.into())
        }
    }

    pub fn consuming(
        &mut self,
        slot: SourceSlot,
        consumer: ConsumerSlot,
        no_wait: bool,
        session: &mut Session,
        context: &mut Context,
    ) {
        let source = &mut self.sources[slot as usize];
        source.consumer = Some(consumer);
        let tag = source.tag.clone().unwrap_or_default();
        self.reply(no_wait, Method::BasicConsumeOk { consumer_tag: &tag }, session);
        self.consumer_tags.insert(tag, slot);
        if session.muted || !self.is_open() {
            self.halt(slot, context);
        }
    }

    pub fn cancel(&mut self, tag: &str, no_wait: bool, session: &mut Session, context: &mut Context) {
        if let Some(&slot) = self.consumer_tags.get(tag) {
            self.halt(slot, context);
            // The loss of the socket may have halted it already, and its queue says so only once.
            if self.sources[slot as usize].phase != Phase::Halted {
                self.waiting = Some(Waiting::Cancel { source: slot, no_wait });
                return;
            }
            self.retire(slot, context);
        } else if self.is_reply_tag(tag) {
            self.reply_consumer = None;
        }
        self.reply(no_wait, Method::BasicCancelOk { consumer_tag: tag }, session);
    }

    pub fn halt(&mut self, slot: SourceSlot, context: &mut Context) {
        self.settlements.flush(self.id, context);
        let source = &mut self.sources[slot as usize];
        if let (Phase::Running, Some(consumer)) = (source.phase, source.consumer) {
            source.phase = Phase::Halting;
            self.halting += 1;
            self.prefetch.wanting.retain(|&(other, _)| other != slot);
            context.post.operate(self.id, source.queue, Operation::Halt { consumer, source: slot });
        }
    }

    /// All that the queue sent to this consumer has arrived.
    pub fn halted(&mut self, slot: SourceSlot, session: &mut Session, context: &mut Context) {
        self.halting -= 1;
        self.sources[slot as usize].phase = Phase::Halted;
        if let Some(Waiting::Cancel { no_wait, .. }) = self
            .waiting
            .take_if(|waiting| matches!(waiting, Waiting::Cancel { source, .. } if *source == slot))
        {
            let tag = self.retire(slot, context);
            self.reply(no_wait, Method::BasicCancelOk { consumer_tag: &tag }, session);
        }
    }

    pub fn queue_deleted(
        &mut self,
        slot: SourceSlot,
        queue: QueueId,
        session: &mut Session,
        context: &mut Context,
    ) {
        // One that is halting hears that it has halted, and one that is retired may have left its slot.
        let is_running = |source: &Source| source.phase == Phase::Running && source.consumer.is_some();
        if self.sources.get(slot as usize).is_some_and(|source| is_running(source) && source.queue == queue) {
            self.prefetch.wanting.retain(|&(other, _)| other != slot);
            let tag = self.retire(slot, context);
            if session.capabilities.consumer_cancel {
                self.send(Method::BasicCancel { consumer_tag: &tag, no_wait: true }, session);
            }
        }
    }

    /// Takes a consumer off its queue, or ends a get, and gives its tag.
    pub fn retire(&mut self, slot: SourceSlot, context: &mut Context) -> Arc<str> {
        self.settlements.flush(self.id, context);
        let source = &mut self.sources[slot as usize];
        source.phase = Phase::Retired;
        let tag = source.tag.clone().unwrap_or_default();
        if let Some(consumer) = source.consumer.take() {
            self.consumer_tags.remove(&tag);
            if source.kind == QueueKind::Quorum && !source.no_ack {
                self.resumable.insert((source.queue, tag.clone()), slot);
            }
            context.post.operate(self.id, source.queue, Operation::Cancel { consumer });
        }
        self.drop_if_unused(slot);
        tag
    }

    #[inline]
    pub fn drop_if_unused(&mut self, slot: SourceSlot) {
        let source = &self.sources[slot as usize];
        if source.phase == Phase::Retired && source.held == 0 && source.grants == 0 {
            self.drop_source(slot);
        }
    }

    fn drop_source(&mut self, slot: SourceSlot) {
        let Source { queue, tag, .. } = self.sources.remove(slot as usize);
        if let Some(key) = tag.map(|tag| (queue, tag)).filter(|key| self.resumable.get(key) == Some(&slot)) {
            self.resumable.remove(&key);
        }
    }
}

/// Refuses what RabbitMQ does not do on this type of queue.
fn check_supported(source: &Source, prefetch: u16, arguments: &Arguments) -> Result<(), Refusal> {
    let Arguments { table, queue } = arguments;
    let not_implemented = |text| Err(Refusal::new(ReplyCode::NotImplemented, text));
    match source.kind {
        QueueKind::Stream if table.get("x-priority").is_some() => {
            Err(Refusal::precondition(format!("invalid arg 'x-priority' for {queue}: it is a stream")))
        }
        QueueKind::Stream if prefetch == 0 => {
            Err(Refusal::precondition(format!("consumer prefetch count is not set for stream {queue}")))
        }
        QueueKind::Stream if source.no_ack => {
            not_implemented(format!("automatic acknowledgement not supported by stream {queue}"))
        }
        _ if source.pace.channel_wide > 0 && !source.can_be_metered() => {
            not_implemented(format!("{queue} does not support global qos"))
        }
        QueueKind::Classic | QueueKind::Quorum if table.get("x-stream-offset").is_some() => Err(
            Refusal::precondition(format!("invalid arg 'x-stream-offset' for {queue}: it is not a stream")),
        ),
        _ => Ok(()),
    }
}
