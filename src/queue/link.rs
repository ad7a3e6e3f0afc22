//! Delivery credit: how much this shard's queues may send to each connection before it has caught up.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;

use crate::message::{ConnectionId, QueueId};

/// What a delivery or a publish costs in credit beyond its bytes, so that empty messages are bounded too.
pub const MESSAGE_CHARGE: usize = 64;

/// The credit that each shard starts with for a connection.
pub fn delivery_window(shard_count: u16) -> usize {
    (1024 * 1024 / usize::from(shard_count)).clamp(128 * 1024, 512 * 1024)
}

pub type LinkKey = usize;

struct Link {
    /// One message may overdraw it, whatever its size.
    credit: isize,
    /// Queues take turns here, so that one backlog cannot starve a connection's other consumers.
    waiting: VecDeque<QueueId>,
}

pub struct Links {
    window: isize,
    links: Slab<Link>,
    keys: HashMap<ConnectionId, LinkKey>,
}

impl Links {
    pub fn new(shard_count: u16) -> Self {
        Self { window: delivery_window(shard_count) as isize, links: Slab::new(), keys: HashMap::default() }
    }

    pub(super) fn open(&mut self, connection: ConnectionId) -> LinkKey {
        let link = || self.links.insert(Link { credit: self.window, waiting: VecDeque::new() });
        *self.keys.entry(connection).or_insert_with(link)
    }

    /// The connection's consumers are gone. Returns the queues that still wait for it.
    pub fn close(&mut self, connection: ConnectionId) -> Option<(LinkKey, VecDeque<QueueId>)> {
        let key = self.keys.remove(&connection)?;
        Some((key, self.links.remove(key).waiting))
    }

    #[inline]
    pub(super) fn has_credit(&self, key: LinkKey) -> bool {
        self.links[key].credit > 0
    }

    #[inline]
    pub(super) fn charge(&mut self, key: LinkKey, flat_len: usize) {
        self.links[key].credit -= (flat_len + MESSAGE_CHARGE) as isize;
    }

    pub(super) fn wait(&mut self, key: LinkKey, queue: QueueId) {
        self.links[key].waiting.push_back(queue);
    }

    pub fn refill(&mut self, connection: ConnectionId, bytes: u32) -> Option<LinkKey> {
        let key = *self.keys.get(&connection)?;
        self.links[key].credit += bytes as isize;
        Some(key)
    }

    /// The queue whose turn it is, while credit lasts.
    pub fn next_waiting(&mut self, key: LinkKey) -> Option<QueueId> {
        self.has_credit(key).then(|| self.links[key].waiting.pop_front())?
    }
}
