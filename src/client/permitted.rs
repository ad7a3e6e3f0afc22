//! The routing keys that a topic permission has allowed, remembered so that its pattern runs once for each.

use std::cell::Cell;

use foldhash::HashSet;

use crate::amqp::SHORT_STRING_MAX;

/// For one channel and exchange, and for all of a shard's together.
const KEYS: usize = 16 * 1024;
const KEYS_PER_SHARD: usize = 8 * KEYS;

thread_local! {
    static REMEMBERED: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(super) struct PermittedKeys(HashSet<Box<[u8]>>);

impl PermittedKeys {
    #[inline]
    pub fn contains(&self, key: &[u8]) -> bool {
        self.0.contains(key)
    }

    /// At a limit it starts anew. A `CC` key may be of any length, so a long one is never kept.
    pub fn remember(&mut self, key: &[u8]) {
        if self.0.len() == KEYS || REMEMBERED.get() >= KEYS_PER_SHARD {
            *self = Self::default();
        }
        if key.len() <= SHORT_STRING_MAX && self.0.insert(key.into()) {
            REMEMBERED.set(REMEMBERED.get() + 1);
        }
    }
}

impl Drop for PermittedKeys {
    fn drop(&mut self) {
        REMEMBERED.set(REMEMBERED.get() - self.0.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_channels_share_one_limit_and_each_keeps_its_last_key() {
        let mut channels = Vec::from_iter((0..16).map(|_| PermittedKeys::default()));
        for keys in &mut channels {
            (0..KEYS).for_each(|number| keys.remember(&number.to_le_bytes()));
            assert!(keys.contains(&(KEYS - 1).to_le_bytes()));
        }
        let remembered: usize = channels.iter().map(|keys| keys.0.len()).sum();
        assert_eq!(remembered, KEYS_PER_SHARD + 8);
        drop(channels);
        assert_eq!(REMEMBERED.get(), 0);
    }
}
