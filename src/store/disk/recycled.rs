//! Aligned memory for a run of reads. The allocator would scatter them over several times as many pages.

use std::cell::RefCell;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use memmap2::MmapMut;

const MOST_SPARES: usize = 2;
/// Room for a chunk. Only the pages that are used become resident.
const LARGEST_SPARE_BYTES: usize = 2 << 20;

type Spares = Mutex<Vec<MmapMut>>;

thread_local! {
    static SPARES: RefCell<Option<Arc<Spares>>> = const { RefCell::new(None) };
}

/// Gives up this thread's spares, and those that are still to come back.
pub fn drop_spare_buffers() {
    SPARES.take();
}

/// It returns to the thread that took it, from wherever it is dropped.
pub struct Recycled {
    /// `None` only while it is dropped.
    memory: Option<MmapMut>,
    home: Weak<Spares>,
}

impl Recycled {
    /// At least so many bytes and less than twice as many, with any contents.
    pub fn take(bytes: usize) -> io::Result<Self> {
        let (length, home) =
            (bytes.next_power_of_two(), SPARES.with_borrow_mut(|home| home.get_or_insert_default().clone()));
        let spare =
            home.lock().expect("no holder panics").extract_if(.., |spare| spare.len() == length).next();
        let memory = spare.map_or_else(|| MmapMut::map_anon(length), Ok)?;
        Ok(Self { memory: Some(memory), home: Arc::downgrade(&home) })
    }

    pub fn memory(&mut self) -> &mut [u8] {
        self.memory.as_deref_mut().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Recycled {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_deref().unwrap_or_default()
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let mut spares = home.lock().expect("no holder panics");
        spares.extend(self.memory.take_if(|memory| memory.len() <= LARGEST_SPARE_BYTES));
        if spares.len() > MOST_SPARES {
            // Unmapped once the lock is free.
            self.memory = Some(spares.remove(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_comes_back_from_another_thread_until_the_spares_are_dropped() {
        let mut buffer = Recycled::take(5000).unwrap();
        buffer.memory()[0] = 7;
        std::thread::spawn(move || drop(buffer)).join().unwrap();
        let again = Recycled::take(8000).unwrap();
        assert_eq!(again.as_ref()[0], 7);
        drop_spare_buffers();
        drop(again);
        assert_eq!(Recycled::take(8000).unwrap().as_ref()[0], 0);
    }
}
