//! Gathers what a turn has to say into one batch for each shard.

use std::collections::VecDeque;
use std::mem;

use super::{ChannelId, Command, Event, Operation, Origin};
use crate::message::{Packer, Parcel, QueueId};
use crate::topology::Request;

#[derive(Debug)]
pub struct Batch {
    pub commands: Vec<Command>,
    pub events: Vec<Event>,
    pub parcel: Parcel,
}

/// The batch that is being filled for one shard.
#[derive(Default)]
pub struct Outbox {
    pub commands: Vec<Command>,
    pub events: Vec<Event>,
    pub packer: Packer,
    from: Option<Origin>,
    to: Option<Origin>,
}

impl Outbox {
    fn is_empty(&self) -> bool {
        self.from.is_none() && self.to.is_none()
    }

    fn seal(&mut self) -> Batch {
        (self.from, self.to) = (None, None);
        Batch {
            commands: renew(&mut self.commands),
            events: renew(&mut self.events),
            parcel: self.packer.seal(),
        }
    }
}

/// Takes the list, and leaves room for one as long: the next turn is likely to be like this one.
fn renew<T>(list: &mut Vec<T>) -> Vec<T> {
    if list.is_empty() {
        return Vec::new();
    }
    let room = Vec::with_capacity(list.len().next_power_of_two().min(4096));
    mem::replace(list, room)
}

pub struct Post {
    shard: u16,
    outboxes: Vec<Outbox>,
    /// The other shards whose outboxes hold something.
    filled: Vec<u16>,
    requests: VecDeque<(Request, Option<ChannelId>)>,
}

impl Post {
    pub fn new(shard: u16, shard_count: u16) -> Self {
        let outboxes = (0..shard_count).map(|_| Outbox::default()).collect();
        Self { shard, outboxes, filled: Vec::new(), requests: VecDeque::new() }
    }

    #[inline]
    pub fn shard_count(&self) -> u16 {
        self.outboxes.len() as u16
    }

    #[inline]
    pub fn shard_of(&self, queue: QueueId) -> u16 {
        queue.shard(self.shard_count())
    }

    /// The outbox for `shard`, ready for commands from `origin`.
    #[inline(always)]
    pub fn from(&mut self, origin: Origin, shard: u16) -> &mut Outbox {
        if self.outboxes[usize::from(shard)].from != Some(origin) {
            let outbox = self.fill(shard);
            outbox.from = Some(origin);
            outbox.commands.push(Command::From(origin));
        }
        &mut self.outboxes[usize::from(shard)]
    }

    /// The outbox for the shard of `origin`, ready for events to it.
    #[inline(always)]
    pub fn to(&mut self, origin: Origin) -> &mut Outbox {
        let shard = match origin {
            Origin::Channel(channel) => channel.connection.shard,
            Origin::Queue(queue) => self.shard_of(queue),
        };
        if self.outboxes[usize::from(shard)].to != Some(origin) {
            let outbox = self.fill(shard);
            outbox.to = Some(origin);
            outbox.events.push(Event::To(origin));
        }
        &mut self.outboxes[usize::from(shard)]
    }

    fn fill(&mut self, shard: u16) -> &mut Outbox {
        let outbox = &mut self.outboxes[usize::from(shard)];
        if outbox.is_empty() && shard != self.shard {
            self.filled.push(shard);
        }
        outbox
    }

    /// Keeps the outcome of its earlier, unconfirmed publishes out of its next confirm.
    pub fn start_afresh(&mut self, origin: Origin) {
        for outbox in self.outboxes.iter_mut().filter(|outbox| outbox.from == Some(origin)) {
            outbox.commands.push(Command::From(origin));
        }
    }

    pub fn command(&mut self, channel: ChannelId, shard: u16, command: Command) {
        self.from(Origin::Channel(channel), shard).commands.push(command);
    }

    pub fn operate(&mut self, channel: ChannelId, queue: QueueId, operation: Operation) {
        self.command(channel, self.shard_of(queue), Command::Queue(queue, operation));
    }

    pub fn tell(&mut self, channel: ChannelId, event: Event) {
        self.to(Origin::Channel(channel)).events.push(event);
    }

    /// Asks the control thread. The request leaves after this turn's batches, so it cannot overtake them.
    pub fn request(&mut self, request: Request, reply_to: Option<ChannelId>) {
        self.requests.push_back((request, reply_to));
    }

    pub fn take_local(&mut self) -> Option<Batch> {
        let outbox = &mut self.outboxes[usize::from(self.shard)];
        (!outbox.is_empty()).then(|| outbox.seal())
    }

    pub fn take_remote(&mut self) -> Option<(u16, Batch)> {
        let shard = self.filled.pop()?;
        Some((shard, self.outboxes[usize::from(shard)].seal()))
    }

    pub fn take_request(&mut self) -> Option<(Request, Option<ChannelId>)> {
        self.requests.pop_front()
    }

    pub fn shrink(&mut self) {
        self.outboxes
            .iter_mut()
            .filter(|outbox| outbox.is_empty())
            .for_each(|outbox| *outbox = Outbox::default());
    }

    pub fn has_local(&self) -> bool {
        !self.outboxes[usize::from(self.shard)].is_empty()
    }

    pub fn has_outgoing(&self) -> bool {
        !self.filled.is_empty() || !self.requests.is_empty()
    }
}
