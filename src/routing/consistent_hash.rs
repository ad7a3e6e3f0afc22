//! The consistent-hash exchange, by weighted rendezvous hashing.
//!
//! Each destination draws a number from the hash of its name and the message's key, and the best draw
//! wins. So the result does not depend on the order of binding, shares follow the weights exactly, and
//! a binding that comes or goes moves only its own keys. Changing a hash here moves users' keys.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;

use super::Destination;
use super::destinations::Destinations;
use super::headers::with_comparable;
use crate::amqp::{FieldTable, Properties, Refusal};

/// What is hashed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    Key,
    Header(String),
    CorrelationId,
    MessageId,
    Timestamp,
}

impl Subject {
    pub fn parse(arguments: &FieldTable) -> Result<Self, Refusal> {
        let text = |name| {
            let not_text = || Refusal::precondition(format!("{name} must be a string"));
            arguments.get(name).map(|value| value.as_str().ok_or_else(not_text)).transpose()
        };
        match (text("hash-header")?, text("hash-property")?) {
            (None, None) => Ok(Self::Key),
            (Some(header), None) => Ok(Self::Header(header.to_owned())),
            (None, Some("correlation_id")) => Ok(Self::CorrelationId),
            (None, Some("message_id")) => Ok(Self::MessageId),
            (None, Some("timestamp")) => Ok(Self::Timestamp),
            (None, Some(other)) => Err(Refusal::precondition(format!("Unsupported property: {other}"))),
            (Some(_), Some(_)) => {
                Err(Refusal::precondition("hash-header and hash-property are mutually exclusive"))
            }
        }
    }

    /// All messages that lack the subject hash alike.
    fn hash(&self, key: &[u8], properties: &Properties) -> u64 {
        match self {
            Self::Key => xxh3_64(key),
            Self::Header(name) => properties
                .headers
                .and_then(|headers| headers.get(name))
                .map_or(0, |value| with_comparable(value, |_, bytes| xxh3_64(bytes))),
            Self::CorrelationId => properties.correlation_id.map_or(0, xxh3_64),
            Self::MessageId => properties.message_id.map_or(0, xxh3_64),
            Self::Timestamp => properties.timestamp.map_or(0, |seconds| xxh3_64(&seconds.to_le_bytes())),
        }
    }
}

pub(super) fn parse_weight(key: &str) -> Result<u64, Refusal> {
    match key.parse::<i64>() {
        Ok(weight @ 1..) => Ok(weight.unsigned_abs()),
        Ok(_) => Err(Refusal::precondition("The binding key must be greater than 0")),
        Err(_) => Err(Refusal::precondition(format!("The binding key must be an integer: {key:?}"))),
    }
}

#[derive(Clone, Debug)]
pub(super) struct ConsistentHash<D> {
    subject: Subject,
    /// Destinations with the hashes of their names. One that is bound twice has its greater weight.
    by_weight: BTreeMap<u64, Destinations<(u64, D)>>,
}

impl<D: Destination> ConsistentHash<D> {
    pub fn new(subject: Subject) -> Self {
        Self { subject, by_weight: BTreeMap::new() }
    }

    pub fn reads_properties(&self) -> bool {
        self.subject != Subject::Key
    }

    pub fn bind(&mut self, key: &str, destination: D, name: &str) {
        if let Ok(weight) = parse_weight(key) {
            self.by_weight.entry(weight).or_default().add((xxh3_64(name.as_bytes()), destination));
        }
    }

    pub fn unbind(&mut self, key: &str, destination: D, name: &str) {
        let Ok(weight) = parse_weight(key) else { return };
        let Some(equals) = self.by_weight.get_mut(&weight) else { return };
        equals.remove((xxh3_64(name.as_bytes()), destination));
        if equals.is_empty() {
            self.by_weight.remove(&weight);
        }
    }

    pub fn route(&self, key: &[u8], properties: &Properties) -> Option<D> {
        let hash = self.subject.hash(key, properties);
        // Among equal weights the highest draw wins, so only one of them needs a logarithm.
        let finalists = self.by_weight.iter().filter_map(|(&weight, equals)| {
            let draws = equals.as_slice().iter().map(|&(name, destination)| (draw(hash, name), destination));
            let (best, destination) = draws.max_by_key(|&(draw, _)| draw)?;
            let uniform = ((best >> 11) + 1) as f64 / (1u64 << 53) as f64;
            Some((uniform.ln() / weight as f64, destination))
        });
        finalists.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, destination)| destination)
    }
}

/// A bijection that spreads every input bit over the high bits.
#[inline]
fn draw(key_hash: u64, name_hash: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (key_hash ^ name_hash).wrapping_mul(ODD);
    (mixed ^ mixed >> 32).wrapping_mul(ODD)
}
