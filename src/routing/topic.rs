//! The topic exchange: a trie of words, in which `*` stands for one word and `#` for any number.
//!
//! A `#` that is reached at some word covers every later word too, so only the first arrival at it
//! counts. That bounds a match at one visit per node and word, however many `#` a pattern has.

use std::cell::RefCell;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::Destination;
use super::destinations::Destinations;

type NodeId = u32;

/// No link leads to the root, so its id also stands for a missing link.
const ROOT: NodeId = 0;

thread_local! {
    static ARRIVALS: RefCell<Arrivals> = const { RefCell::new(Arrivals { round: 0, by_node: Vec::new() }) };
}

/// For each node, the last match that arrived at it.
struct Arrivals {
    round: u64,
    by_node: Vec<u64>,
}

#[derive(Clone, Debug)]
struct Node<D> {
    words: HashMap<Box<[u8]>, NodeId>,
    star: NodeId,
    hash: NodeId,
    destinations: Destinations<D>,
}

impl<D> Node<D> {
    fn new() -> Self {
        Self { words: HashMap::default(), star: ROOT, hash: ROOT, destinations: Destinations::default() }
    }

    fn is_leaf(&self) -> bool {
        self.words.is_empty() && self.star == ROOT && self.hash == ROOT
    }

    fn link(&self, word: &str) -> NodeId {
        match word {
            "*" => self.star,
            "#" => self.hash,
            _ => self.words.get(word.as_bytes()).copied().unwrap_or(ROOT),
        }
    }

    fn set_link(&mut self, word: &str, child: NodeId) {
        match word {
            "*" => self.star = child,
            "#" => self.hash = child,
            _ if child == ROOT => _ = self.words.remove(word.as_bytes()),
            _ => _ = self.words.insert(word.as_bytes().into(), child),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Topic<D> {
    nodes: Slab<Node<D>>,
}

/// The empty pattern has no words, while "." has two empty ones.
fn words(pattern: &str) -> impl Iterator<Item = &str> {
    pattern.split('.').filter(move |_| !pattern.is_empty())
}

/// The words of a routing key that are still to be matched; `None` after the last.
type Rest<'a> = Option<&'a [u8]>;

#[inline]
fn first_word(text: &[u8]) -> (&[u8], Rest<'_>) {
    match text.iter().position(|&byte| byte == b'.') {
        Some(dot) => (&text[..dot], Some(&text[dot + 1..])),
        None => (text, None),
    }
}

impl<D: Destination> Topic<D> {
    pub fn new() -> Self {
        let mut nodes = Slab::with_capacity(1);
        nodes.insert(Node::new());
        Self { nodes }
    }

    pub fn bind(&mut self, pattern: &str, destination: D) {
        let mut node = ROOT;
        for word in words(pattern) {
            let mut child = self.nodes[node as usize].link(word);
            if child == ROOT {
                child = NodeId::try_from(self.nodes.insert(Node::new())).expect("fewer than 2^32 nodes");
                self.nodes[node as usize].set_link(word, child);
            }
            node = child;
        }
        self.nodes[node as usize].destinations.add(destination);
    }

    pub fn unbind(&mut self, pattern: &str, destination: D) {
        let mut path = Vec::new();
        let mut node = ROOT;
        for word in words(pattern) {
            path.push((node, word));
            node = self.nodes[node as usize].link(word);
            if node == ROOT {
                return;
            }
        }
        self.nodes[node as usize].destinations.remove(destination);
        while let Some((parent, word)) = path.pop()
            && self.nodes[node as usize].is_leaf()
            && self.nodes[node as usize].destinations.is_empty()
        {
            self.nodes.remove(node as usize);
            self.nodes[parent as usize].set_link(word, ROOT);
            node = parent;
        }
    }

    #[inline]
    pub fn route(&self, key: &[u8], found: &mut Vec<D>) {
        self.find(key, |destinations| destinations.append_to(found));
    }

    /// A pattern that several of the keys match counts once.
    pub fn route_many<'k>(&self, keys: impl Iterator<Item = &'k [u8]>, found: &mut Vec<D>) {
        let mut seen = HashSet::default();
        for key in keys {
            self.find(key, |destinations| {
                if seen.insert(std::ptr::from_ref(destinations)) {
                    destinations.append_to(found);
                }
            });
        }
    }

    #[inline]
    fn find(&self, key: &[u8], found: impl FnMut(&Destinations<D>)) {
        let rest = (!key.is_empty()).then_some(key);
        Match { nodes: &self.nodes, found, round: None }.walk(&self.nodes[ROOT as usize], rest, false);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.nodes.len() == 1
    }
}

struct Match<'a, D, F> {
    nodes: &'a Slab<Node<D>>,
    found: F,
    /// Begun only when one `#` lies below another.
    round: Option<u64>,
}

impl<'a, D: Destination, F: FnMut(&Destinations<D>)> Match<'a, D, F> {
    /// It recurses no deeper than a binding key has words.
    fn walk(&mut self, mut node: &'a Node<D>, mut rest: Rest, below_hash: bool) {
        loop {
            if node.hash != ROOT && (!below_hash || self.is_first_arrival(node.hash)) {
                self.skip_words(&self.nodes[node.hash as usize], rest);
            }
            let Some(text) = rest else { return (self.found)(&node.destinations) };
            if node.star == ROOT && node.words.is_empty() {
                return;
            }
            let word;
            (word, rest) = first_word(text);
            let next = match (node.words.get(word), node.star) {
                (None, ROOT) => return,
                (None, only) | (Some(&only), ROOT) => only,
                (Some(&literal), star) => {
                    self.walk(&self.nodes[star as usize], rest, below_hash);
                    literal
                }
            };
            node = &self.nodes[next as usize];
        }
    }

    fn skip_words(&mut self, hash: &'a Node<D>, mut rest: Rest) {
        if hash.is_leaf() {
            return (self.found)(&hash.destinations);
        }
        while let Some(text) = rest {
            self.walk(hash, rest, true);
            rest = first_word(text).1;
        }
        self.walk(hash, None, true);
    }

    fn is_first_arrival(&mut self, node: NodeId) -> bool {
        ARRIVALS.with_borrow_mut(|arrivals| {
            let round = *self.round.get_or_insert_with(|| {
                arrivals.round += 1;
                arrivals.round
            });
            if arrivals.by_node.len() <= node as usize {
                arrivals.by_node.resize(node as usize + 1, 0);
            }
            std::mem::replace(&mut arrivals.by_node[node as usize], round) != round
        })
    }
}
