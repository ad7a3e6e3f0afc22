//! Names for queues and connections that mean the same on every shard.

/// Never reused, so a late message cannot reach a later queue of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(pub u64);

impl QueueId {
    #[inline]
    pub fn shard(self, shard_count: u16) -> u16 {
        (self.0 % u64::from(shard_count)) as u16
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    pub shard: u16,
    /// A small index, reused once the connection is gone.
    pub slot: u32,
    /// Tells the users of one slot apart.
    pub serial: u32,
}
