//! The fanout exchange: every destination gets every message.

use super::Destination;
use super::destinations::Destinations;

#[derive(Clone, Debug)]
pub(super) struct Fanout<D>(Destinations<D>);

impl<D: Destination> Fanout<D> {
    pub fn new() -> Self {
        Self(Destinations::default())
    }

    pub fn bind(&mut self, destination: D) {
        self.0.add(destination);
    }

    pub fn unbind(&mut self, destination: D) {
        self.0.remove(destination);
    }

    #[inline]
    pub fn route(&self, found: &mut Vec<D>) {
        self.0.append_to(found);
    }
}
