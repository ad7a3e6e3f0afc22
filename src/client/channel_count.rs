//! Counts each user's open channels, over all connections and shards.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

/// One for the whole broker. It is locked when a channel opens and when it closes.
#[derive(Debug, Default)]
pub struct ChannelCounts(Mutex<HashMap<Arc<str>, u32>>);

/// One open channel, which counts until this is dropped.
pub(super) struct Counted(Arc<ChannelCounts>, Arc<str>);

impl ChannelCounts {
    fn lock(&self) -> MutexGuard<'_, HashMap<Arc<str>, u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the user has reached the limit.
    pub(super) fn add(self: &Arc<Self>, user: &Arc<str>, limit: u32) -> Option<Counted> {
        let mut counts = self.lock();
        let count = counts.get(user).copied().unwrap_or(0);
        (count < limit).then(|| {
            counts.insert(user.clone(), count + 1);
            Counted(self.clone(), user.clone())
        })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.0.lock().entry(self.1.clone()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
