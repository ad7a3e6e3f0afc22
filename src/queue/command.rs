//! What channels and queues say to each other. The words are the same whichever shards they live on.

use crate::amqp::Refusal;
use crate::message::{ConnectionId, Enclosed, QueueId, Span};
use crate::topology::Returned;

/// One life of a channel. Number 0 stands for the connection itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId {
    pub connection: ConnectionId,
    pub number: u16,
    /// Tells apart the channels that a connection opens under one number.
    pub epoch: u32,
}

/// Who sends commands and is answered with events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Channel(ChannelId),
    /// A queue that moves messages on: dead letters and due delays.
    Queue(QueueId),
}

/// A consumer's index at its queue.
pub type ConsumerSlot = u32;
/// A consumer's index at its channel.
pub type SourceSlot = u32;

#[derive(Debug)]
pub enum Command {
    /// Names the sender of the commands that follow.
    From(Origin),
    /// `durable` stores even a transient message, because its last home did.
    Publish {
        queue: QueueId,
        message: Enclosed,
        durable: bool,
        /// A full queue refuses it, whatever its `x-overflow`. An operator's move must push nothing out.
        needs_room: bool,
    },
    /// The source's next moves to this queue are its oldest, so they may enter although later ones were refused.
    Resume {
        queue: QueueId,
    },
    /// A direct reply for a channel of this shard.
    Reply {
        to: ChannelId,
        serial: u32,
        message: Enclosed,
    },
    /// Asks whether that channel still waits for direct replies.
    ProbeReply {
        to: ChannelId,
        serial: u32,
    },
    /// Makes the next `Confirm` wait until all that came before is on disk.
    Sync,
    /// Asks for the outcome of the publishes since the last `Confirm`.
    Confirm {
        sequence: u64,
    },
    /// Asks for publish credit back, once the shard has digested what came before.
    Charge {
        bytes: u32,
    },
    /// The same for work that gives the store nothing. It comes back in the next turn, whatever the disk does.
    Effort {
        bytes: u32,
    },
    /// The connection has room for this many more bytes of deliveries.
    Credit {
        bytes: u32,
    },
    Disconnect,
    Queue(QueueId, Operation),
}

#[derive(Clone, Debug)]
pub enum Operation {
    Settle {
        consumer: Option<ConsumerSlot>,
        lane: u8,
        verdict: Verdict,
        span: Span,
    },
    /// `renew` counts as a use, which holds off `x-expires`.
    Count {
        renew: bool,
    },
    Get,
    Purge,
    /// If the conditions hold, the queue takes no more requests; the sender then has it deleted.
    Condemn {
        if_unused: bool,
        if_empty: bool,
    },
    Consume(Box<Subscription>),
    Pace {
        consumer: ConsumerSlot,
        pace: Pace,
    },
    /// Lends part of a channel-wide prefetch, to be used at once or not at all.
    Grant {
        consumer: ConsumerSlot,
        source: SourceSlot,
        count: u32,
    },
    /// The channel-wide prefetch is full. A `Grant` follows when it has room.
    Decline {
        consumer: ConsumerSlot,
    },
    /// Stops deliveries. The consumer keeps its place until `Cancel`, so that what it hands back
    /// is in the queue before a successor starts.
    Halt {
        consumer: ConsumerSlot,
        source: SourceSlot,
    },
    Cancel {
        consumer: ConsumerSlot,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ack,
    /// Written to a no-ack consumer.
    Taken,
    Discard,
    Requeue(Returned),
    /// It never reached the client, so it goes back as it was.
    Unsent {
        redelivered: bool,
    },
}

impl Verdict {
    /// Returned messages are kept apart one by one, so their spans may not be merged.
    #[inline]
    pub fn is_final(self) -> bool {
        matches!(self, Self::Ack | Self::Taken | Self::Discard)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
    /// 0 means no limit of the client's.
    pub prefetch: u16,
    /// The most that the channel's own prefetch lets it hold. Unless it is 0, each delivery needs a grant.
    pub channel_wide: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Subscription {
    pub source: SourceSlot,
    /// What it has left unacknowledged from before it was cancelled.
    pub held: u32,
    pub pace: Pace,
    pub priority: i64,
    pub exclusive: bool,
    pub reading: Option<Reading>,
}

/// How a consumer reads a stream.
#[derive(Clone, Debug)]
pub struct Reading {
    pub start: Start,
    /// Empty lets everything through.
    pub filter: Vec<Vec<u8>>,
    pub match_unfiltered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Offset(u64),
    Last,
    Next,
    Since { clock_ms: u64 },
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub message: Enclosed,
    pub position: u64,
    /// How often it came back, where the queue counts that.
    pub returns: u32,
    pub lane: u8,
    pub durable: bool,
    pub redelivered: bool,
}

#[derive(Debug)]
pub enum Event {
    /// Names the receiver of the events that follow.
    To(Origin),
    Deliver {
        source: SourceSlot,
        delivery: Delivery,
    },
    Reply {
        serial: u32,
        message: Enclosed,
    },
    Confirmed {
        first: u64,
        count: u32,
        accepted: bool,
    },
    /// From a queue to itself, once the disk has caught up.
    Wake,
    PublishCredit {
        bytes: u32,
    },
    /// A consumer that needs a grant could be sent this many messages. `Grant` or `Decline` answers it at once.
    Wants {
        source: SourceSlot,
        count: u32,
    },
    GrantEnded {
        source: SourceSlot,
    },
    Halted {
        source: SourceSlot,
    },
    QueueDeleted {
        source: SourceSlot,
        queue: QueueId,
    },
    Answer(Answer),
}

/// Ends the one request that a channel may have under way.
#[derive(Debug)]
pub enum Answer {
    Counts { messages: u64, consumers: u32 },
    Got { delivery: Delivery, remaining: u32 },
    Empty,
    Consuming(ConsumerSlot),
    Gone,
    Refused(Box<Refusal>),
}
