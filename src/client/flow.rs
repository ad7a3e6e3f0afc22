//! A connection's credit with each shard, in both directions. Every buffer on a message's way is bounded by it.

use crate::queue::{ChannelId, Command, MESSAGE_CHARGE, Post, delivery_window};

/// How much a connection may have published that the queues' shards have not digested.
const PUBLISH_WINDOW: usize = 512 * 1024;
/// Credit is asked for and returned in portions, so that a trickle of messages wakes no shard for it.
const PORTION: usize = 32 * 1024;
/// Delivery credit goes back only while less than this waits for the socket.
pub(super) const OUTPUT_LOW: usize = 256 * 1024;
/// Replies and returns that a client may leave unread before the broker stops reading it.
const UNREAD_REPLIES: usize = 8 << 20;

#[derive(Clone, Copy, Default)]
struct Account {
    /// Published to the shard since it was last charged.
    uncharged: usize,
    /// The same for work that is no publish.
    effort: usize,
    /// Delivered by the shard and not yet credited back.
    owed: usize,
    consumed_from: bool,
}

pub(super) struct Flow {
    accounts: Box<[Account]>,
    debt: usize,
    owed: usize,
}

impl Flow {
    pub fn new(shard_count: u16) -> Self {
        Self { accounts: vec![Account::default(); shard_count.into()].into(), debt: 0, owed: 0 }
    }

    #[inline]
    pub fn has_publish_credit(&self) -> bool {
        self.debt < PUBLISH_WINDOW
    }

    /// Deliveries have their own bound, so they never stop a client that publishes from being read.
    #[inline]
    pub fn is_overrun(&self, pending_output: usize) -> bool {
        pending_output > UNREAD_REPLIES + self.owed
    }

    #[inline]
    pub fn published(&mut self, from: ChannelId, shard: u16, bytes: usize, post: &mut Post) {
        let uncharged = &mut self.accounts[usize::from(shard)].uncharged;
        *uncharged += bytes;
        if *uncharged >= PORTION {
            let bytes = std::mem::take(uncharged) as u32;
            self.debt += bytes as usize;
            post.command(from, shard, Command::Charge { bytes });
        }
    }

    /// Charges for a frame that made work for each of `count` consumers, held messages or exchanges. A few bytes
    /// of input could otherwise ask for any amount of it.
    pub fn exerted(&mut self, from: ChannelId, shard: u16, count: usize, post: &mut Post) {
        let effort = &mut self.accounts[usize::from(shard)].effort;
        *effort += count * MESSAGE_CHARGE;
        if *effort >= PORTION {
            let bytes = std::mem::take(effort).min(PUBLISH_WINDOW);
            self.debt += bytes;
            post.command(from, shard, Command::Effort { bytes: bytes as u32 });
        }
    }

    /// Takes over what a connection has left unpaid, and what it was not yet charged for.
    pub fn inherit(&mut self, other: &Self, from: ChannelId, post: &mut Post) {
        self.debt += other.debt;
        for (shard, account) in (0..).zip(&other.accounts) {
            self.published(from, shard, account.uncharged, post);
        }
    }

    #[inline]
    pub fn debt(&self) -> usize {
        self.debt
    }

    pub fn repaid(&mut self, bytes: u32) {
        self.debt -= bytes as usize;
    }

    pub fn consumes_from(&mut self, shard: u16) {
        self.accounts[usize::from(shard)].consumed_from = true;
    }

    #[inline]
    pub fn delivered(&mut self, shard: u16, flat_len: usize) {
        self.accounts[usize::from(shard)].owed += flat_len + MESSAGE_CHARGE;
        self.owed += flat_len + MESSAGE_CHARGE;
    }

    pub fn return_credit(&mut self, from: ChannelId, pending_output: usize, post: &mut Post) {
        if self.owed < PORTION || pending_output >= OUTPUT_LOW {
            return;
        }
        debug_assert!(PORTION < delivery_window(post.shard_count()), "a shard would wait for ever");
        for (shard, account) in
            self.accounts.iter_mut().enumerate().filter(|(_, account)| account.owed >= PORTION)
        {
            let bytes = std::mem::take(&mut account.owed);
            self.owed -= bytes;
            post.command(from, shard as u16, Command::Credit { bytes: bytes as u32 });
        }
    }

    pub fn disconnect(&self, from: ChannelId, post: &mut Post) {
        for (shard, _) in self.accounts.iter().enumerate().filter(|(_, account)| account.consumed_from) {
            post.command(from, shard as u16, Command::Disconnect);
        }
    }
}
