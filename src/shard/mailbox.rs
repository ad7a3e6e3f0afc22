//! The one way into a shard from another thread.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

/// One first-in, first-out mailbox for each shard. Credit bounds what they hold, so posting never waits.
pub struct Mailboxes<T>(Arc<[Mailbox<T>]>);

/// Aligned so that two shards' mailboxes share no cache line.
#[repr(align(128))]
struct Mailbox<T> {
    /// Spares the reader the lock while there is nothing to take.
    filled: AtomicBool,
    contents: Mutex<Contents<T>>,
}

struct Contents<T> {
    items: Vec<T>,
    reader: Option<Arc<Waker>>,
}

impl<T> Mailbox<T> {
    fn lock(&self) -> MutexGuard<'_, Contents<T>> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the reader if it has to be woken, which is best done once the lock is released.
    fn push(&self, contents: &mut Contents<T>, item: T) -> Option<Arc<Waker>> {
        contents.items.push(item);
        self.filled.store(true, Ordering::SeqCst);
        if contents.items.len() == 1 { contents.reader.clone() } else { None }
    }
}

impl<T> Mailboxes<T> {
    pub fn new(shard_count: u16) -> Self {
        let empty = |_| Mailbox {
            filled: AtomicBool::new(false),
            contents: Mutex::new(Contents { items: Vec::new(), reader: None }),
        };
        Self((0..shard_count).map(empty).collect())
    }

    pub fn shard_count(&self) -> u16 {
        self.0.len() as u16
    }

    pub fn post(&self, shard: u16, item: T) {
        let mailbox = &self.0[usize::from(shard)];
        let reader = mailbox.push(&mut mailbox.lock(), item);
        if let Some(reader) = reader {
            reader.wake_by_ref();
        }
    }

    /// Posts to every shard at one instant: what a shard sends after taking its item is behind the others'.
    pub fn broadcast(&self, mut item_for: impl FnMut(u16) -> T) {
        let mut locked: Vec<_> = self.0.iter().map(Mailbox::lock).collect();
        let readers: Vec<_> = (0..)
            .zip(self.0.iter().zip(&mut locked))
            .filter_map(|(shard, (mailbox, contents))| mailbox.push(contents, item_for(shard)))
            .collect();
        drop(locked);
        readers.iter().for_each(|reader| reader.wake_by_ref());
    }

    /// From now on `reader` is woken whenever the shard's mailbox stops being empty.
    pub fn attach(&self, shard: u16, reader: Waker) {
        self.0[usize::from(shard)].lock().reader = Some(Arc::new(reader));
    }

    /// Gives up the room that a burst has needed.
    pub fn shrink(&self, shard: u16) {
        self.0[usize::from(shard)].lock().items.shrink_to_fit();
    }

    /// Moves the shard's mail into `items`, which must be empty.
    #[inline]
    pub fn take(&self, shard: u16, items: &mut Vec<T>) {
        debug_assert!(items.is_empty());
        let mailbox = &self.0[usize::from(shard)];
        if mailbox.filled.load(Ordering::SeqCst) {
            let mut contents = mailbox.lock();
            mem::swap(&mut contents.items, items);
            mailbox.filled.store(false, Ordering::SeqCst);
        }
    }
}

impl<T> Clone for Mailboxes<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::task::Wake;
    use std::thread;

    use super::*;

    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn a_reader_is_woken_once_per_batch() {
        let (mailboxes, count) = (Mailboxes::new(2), Arc::new(Count(AtomicUsize::new(0))));
        mailboxes.attach(1, count.clone().into());
        mailboxes.post(1, 7);
        mailboxes.broadcast(|shard| shard);
        let mut items = Vec::new();
        mailboxes.take(1, &mut items);
        assert_eq!((items, count.0.load(Ordering::Relaxed)), (vec![7, 1], 1));
        mailboxes.post(1, 8);
        assert_eq!(count.0.load(Ordering::Relaxed), 2);
    }

    #[test]
    fn an_answer_to_a_broadcast_never_overtakes_it() {
        const ROUNDS: i32 = 20_000;
        let mailboxes = Mailboxes::new(2);
        thread::scope(|scope| {
            scope.spawn(|| (1..=ROUNDS).for_each(|round| mailboxes.broadcast(|_| round)));
            let (mut items, mut last) = (Vec::new(), 0);
            while last < ROUNDS {
                mailboxes.take(0, &mut items);
                for round in items.drain(..) {
                    mailboxes.post(1, -round);
                    last = round;
                }
                thread::yield_now();
            }
        });
        let (mut items, mut newest) = (Vec::new(), 0);
        mailboxes.take(1, &mut items);
        assert_eq!(items.len(), 2 * ROUNDS as usize);
        for item in items {
            newest = newest.max(item);
            assert!(-item <= newest);
        }
    }
}
