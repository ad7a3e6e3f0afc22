//! The direct exchange: the routing key must equal the binding key.

use foldhash::HashMap;

use super::Destination;
use super::destinations::Destinations;

#[derive(Clone, Debug)]
pub(super) struct Direct<D> {
    by_key: HashMap<Box<[u8]>, Destinations<D>>,
}

impl<D: Destination> Direct<D> {
    pub fn new() -> Self {
        Self { by_key: HashMap::default() }
    }

    pub fn bind(&mut self, key: &str, destination: D) {
        self.by_key.entry(key.as_bytes().into()).or_default().add(destination);
    }

    pub fn unbind(&mut self, key: &str, destination: D) {
        let Some(destinations) = self.by_key.get_mut(key.as_bytes()) else { return };
        destinations.remove(destination);
        if destinations.is_empty() {
            self.by_key.remove(key.as_bytes());
        }
    }

    #[inline]
    pub fn route(&self, key: &[u8], found: &mut Vec<D>) {
        if let Some(destinations) = self.by_key.get(key) {
            destinations.append_to(found);
        }
    }
}
