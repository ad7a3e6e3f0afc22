//! The destinations behind one key or pattern.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Destination;

/// Up to this many are searched one by one.
const UNINDEXED_MAX: usize = 16;

/// A multiset that is read as a slice and changed in constant time.
#[derive(Clone, Debug)]
pub(super) struct Destinations<D> {
    list: SmallVec<D, 1>,
    /// With an index, the list holds each destination once.
    #[expect(clippy::box_collection, reason = "there is a set per trie node, and few have an index")]
    index: Option<Box<std::collections::HashMap<D, Place, foldhash::fast::RandomState>>>,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    position: usize,
    bindings: usize,
}

impl<D> Default for Destinations<D> {
    fn default() -> Self {
        Self { list: SmallVec::new(), index: None }
    }
}

impl<D: Destination> Destinations<D> {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn as_slice(&self) -> &[D] {
        &self.list
    }

    #[inline]
    pub fn append_to(&self, found: &mut Vec<D>) {
        match *self.list {
            [] => {}
            [only] => found.push(only),
            _ => found.extend_from_slice(&self.list),
        }
    }

    pub fn add(&mut self, destination: D) {
        if self.index.is_none() && self.list.len() == UNINDEXED_MAX {
            self.index = Some(Box::new(HashMap::default()));
            std::mem::take(&mut self.list).into_iter().for_each(|earlier| self.add(earlier));
        }
        if let Some(index) = &mut self.index {
            let place = index.entry(destination).or_insert(Place { position: self.list.len(), bindings: 0 });
            place.bindings += 1;
            if place.bindings > 1 {
                return;
            }
        }
        self.list.push(destination);
    }

    pub fn remove(&mut self, destination: D) {
        let Some(index) = &mut self.index else {
            if let Some(position) = self.list.iter().position(|&other| other == destination) {
                self.list.swap_remove(position);
            }
            return;
        };
        let Some(place) = index.get_mut(&destination) else { return };
        place.bindings -= 1;
        if place.bindings == 0 {
            let position = place.position;
            index.remove(&destination);
            self.list.swap_remove(position);
            if let Some(moved) = self.list.get(position).and_then(|moved| index.get_mut(moved)) {
                moved.position = position;
            }
        }
    }
}
