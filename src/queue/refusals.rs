//! Keeps moves in order. A target that has refused one refuses all that its source sent behind it, which would
//! overtake it, until the source starts again from the oldest.

use foldhash::HashSet;

use super::Context;
use crate::message::QueueId;

/// Sources, each with a target on this shard.
pub(super) type Refusals = HashSet<(QueueId, QueueId)>;

impl Context {
    pub fn is_refusing(&self, source: QueueId, target: QueueId) -> bool {
        self.refusals.contains(&(source, target))
    }

    #[cold]
    pub fn begin_refusing(&mut self, source: QueueId, target: QueueId) {
        // Deleted queues never start again, so they are weeded out before the set grows.
        if self.refusals.len() == self.refusals.capacity() {
            let exists = |id| self.topology.queue_by_id(id).is_some();
            self.refusals.retain(|&(source, target)| exists(source) && exists(target));
            self.refusals.reserve(self.refusals.len());
        }
        self.refusals.insert((source, target));
    }

    pub fn end_refusing(&mut self, source: QueueId, target: QueueId) {
        self.refusals.remove(&(source, target));
    }
}
