//! One file per exchange type: a key and headers in, destinations out.

mod consistent_hash;
mod destinations;
mod direct;
mod fanout;
mod headers;
mod topic;

use std::hash::Hash;

use foldhash::HashSet;

use self::consistent_hash::{ConsistentHash, Subject};
use self::direct::Direct;
use self::fanout::Fanout;
use self::headers::Headers;
pub use self::headers::with_comparable;
use self::topic::Topic;
use crate::amqp::{FieldTable, Properties, Refusal, SHORT_STRING_MAX};

/// It also bounds the depth of the topic trie.
const KEY_BYTES_MAX: usize = SHORT_STRING_MAX;

/// Up to this many keys are routed one by one, which needs no memory of its own.
const FEW_KEYS: usize = 8;

/// Whatever names a queue or an exchange.
pub trait Destination: Copy + Eq + Hash {}

impl<D: Copy + Eq + Hash> Destination for D {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
}

impl ExchangeKind {
    pub const ALL: [Self; 5] = [Self::Direct, Self::Fanout, Self::Topic, Self::Headers, Self::ConsistentHash];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
        }
    }
}

pub fn check_exchange_arguments(kind: ExchangeKind, arguments: &FieldTable) -> Result<(), Refusal> {
    match kind {
        ExchangeKind::ConsistentHash => Subject::parse(arguments).map(drop),
        _ => Ok(()),
    }
}

/// The bindings of one exchange. Neither binding nor unbinding costs more when there are many.
#[derive(Clone, Debug)]
pub struct Router<D>(Bindings<D>);

#[derive(Clone, Debug)]
enum Bindings<D> {
    Direct(Direct<D>),
    Fanout(Fanout<D>),
    Topic(Topic<D>),
    Headers(Box<Headers<D>>),
    ConsistentHash(Box<ConsistentHash<D>>),
}

impl<D: Destination> Router<D> {
    /// The arguments have passed [`check_exchange_arguments`].
    pub fn new(kind: ExchangeKind, arguments: &FieldTable) -> Self {
        Self(match kind {
            ExchangeKind::Direct => Bindings::Direct(Direct::new()),
            ExchangeKind::Fanout => Bindings::Fanout(Fanout::new()),
            ExchangeKind::Topic => Bindings::Topic(Topic::new()),
            ExchangeKind::Headers => Bindings::Headers(Box::new(Headers::new())),
            ExchangeKind::ConsistentHash => {
                let subject = Subject::parse(arguments).unwrap_or(Subject::Key);
                Bindings::ConsistentHash(Box::new(ConsistentHash::new(subject)))
            }
        })
    }

    pub fn check_binding(&self, key: &str, arguments: &FieldTable) -> Result<(), Refusal> {
        if key.len() > KEY_BYTES_MAX {
            return Err(Refusal::precondition(format!("a binding key has at most {KEY_BYTES_MAX} bytes")));
        }
        match self.0 {
            Bindings::Headers(_) => headers::check_binding(arguments),
            Bindings::ConsistentHash(_) => consistent_hash::parse_weight(key).map(drop),
            _ => Ok(()),
        }
    }

    /// Adds a binding that has passed [`Router::check_binding`]. A consistent hash picks by
    /// `destination_name`, which must tell destinations apart and stay the same across restarts.
    pub fn bind(&mut self, key: &str, arguments: &FieldTable, destination: D, destination_name: &str) {
        match &mut self.0 {
            Bindings::Direct(direct) => direct.bind(key, destination),
            Bindings::Fanout(fanout) => fanout.bind(destination),
            Bindings::Topic(topic) => topic.bind(key, destination),
            Bindings::Headers(headers) => headers.bind(arguments, destination),
            Bindings::ConsistentHash(hash) => hash.bind(key, destination, destination_name),
        }
    }

    /// Undoes one [`Router::bind`] that had the same parameters.
    pub fn unbind(&mut self, key: &str, arguments: &FieldTable, destination: D, destination_name: &str) {
        match &mut self.0 {
            Bindings::Direct(direct) => direct.unbind(key, destination),
            Bindings::Fanout(fanout) => fanout.unbind(destination),
            Bindings::Topic(topic) => topic.unbind(key, destination),
            Bindings::Headers(headers) => headers.unbind(arguments, destination),
            Bindings::ConsistentHash(hash) => hash.unbind(key, destination, destination_name),
        }
    }

    /// Appends the destinations; one that several bindings lead to may come several times.
    #[inline]
    pub fn route(&self, key: &[u8], properties: &Properties, found: &mut Vec<D>) {
        match &self.0 {
            Bindings::Direct(direct) => direct.route(key, found),
            Bindings::Fanout(fanout) => fanout.route(found),
            Bindings::Topic(topic) => topic.route(key, found),
            Bindings::Headers(headers) => headers.route(properties.headers.unwrap_or_default(), found),
            Bindings::ConsistentHash(hash) => found.extend(hash.route(key, properties)),
        }
    }

    /// As [`Router::route`], for the routing key and then those in `CC` and `BCC`, which only direct and topic
    /// exchanges follow. What is appended grows with the bindings, and not with the keys.
    #[inline]
    pub fn route_all(&self, keys: &[&[u8]], properties: &Properties, found: &mut Vec<D>) {
        let follows_copies = matches!(self.0, Bindings::Direct(_) | Bindings::Topic(_));
        if follows_copies && keys.len() > FEW_KEYS {
            return self.route_many(keys, properties, found);
        }
        for key in keys.iter().take(if follows_copies { FEW_KEYS } else { 1 }) {
            self.route(key, properties, found);
        }
    }

    #[cold]
    fn route_many(&self, keys: &[&[u8]], properties: &Properties, found: &mut Vec<D>) {
        let mut seen = HashSet::default();
        let distinct = keys.iter().copied().filter(|&key| seen.insert(key));
        match &self.0 {
            Bindings::Topic(topic) => topic.route_many(distinct, found),
            _ => distinct.for_each(|key| self.route(key, properties, found)),
        }
    }

    pub fn reads_properties(&self) -> bool {
        match &self.0 {
            Bindings::Headers(_) => true,
            Bindings::ConsistentHash(hash) => hash.reads_properties(),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests;
