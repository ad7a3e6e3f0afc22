//! The headers exchange.
//!
//! Each distinct condition (a name with a value, or only a name) has a number. A binding that needs all its
//! conditions is a path in a trie, in the order of those numbers; one that needs any is several paths of
//! one step. A message looks up the conditions that it meets, and follows only those.

use std::cell::RefCell;

use foldhash::HashMap;
use slab::Slab;

use super::Destination;
use super::destinations::Destinations;
use crate::amqp::{FieldTable, Refusal, Table, Value};

/// It bounds the depth of the trie.
const CONDITIONS_MAX: usize = 256;
const ROOT: usize = 0;

thread_local! {
    /// The spelling of one condition, and the numbers of those that a message meets.
    static SCRATCH: RefCell<(Vec<u8>, Vec<usize>)> = const { RefCell::new((Vec::new(), Vec::new())) };
}

#[derive(Clone, Copy, Default)]
struct Mode {
    any: bool,
    with_x: bool,
}

impl Mode {
    fn parse(arguments: &FieldTable) -> Result<Self, Refusal> {
        let Some(value) = arguments.get("x-match") else { return Ok(Self::default()) };
        match value.as_str() {
            Some("all") => Ok(Self { any: false, with_x: false }),
            Some("any") => Ok(Self { any: true, with_x: false }),
            Some("all-with-x") => Ok(Self { any: false, with_x: true }),
            Some("any-with-x") => Ok(Self { any: true, with_x: true }),
            Some(other) => Err(Refusal::precondition(format!(
                "Invalid x-match field value {other:?}; expected all, any, all-with-x, or any-with-x"
            ))),
            None => Err(Refusal::precondition("Invalid x-match field type; expected longstr")),
        }
    }

    /// The spellings of a binding's conditions.
    fn conditions(self, arguments: &FieldTable) -> impl Iterator<Item = Vec<u8>> {
        let counts =
            move |name: &[u8]| if self.with_x { name != b"x-match" } else { !name.starts_with(b"x-") };
        arguments.as_table().iter().filter(move |(name, _)| counts(name)).map(|(name, value)| {
            let mut spelling = Vec::new();
            spell(name, value, &mut spelling);
            spelling
        })
    }

    fn paths(self, conditions: &mut [usize]) -> Vec<&[usize]> {
        conditions.sort_unstable();
        if self.any { conditions.chunks(1).collect() } else { vec![conditions] }
    }
}

pub(super) fn check_binding(arguments: &FieldTable) -> Result<(), Refusal> {
    let mode = Mode::parse(arguments)?;
    if !mode.any && mode.conditions(arguments).count() > CONDITIONS_MAX {
        return Err(Refusal::precondition(format!("a binding may require at most {CONDITIONS_MAX} headers")));
    }
    Ok(())
}

/// Gives a class and bytes that are equal for values that match: the width of a number does not count.
pub fn with_comparable<R>(value: Value, use_it: impl FnOnce(u8, &[u8]) -> R) -> R {
    match value {
        Value::Void => use_it(b'V', &[]),
        Value::String(bytes) | Value::Bytes(bytes) => use_it(b'S', bytes),
        Value::Bool(flag) => use_it(b't', &[flag.into()]),
        Value::F32(number) => use_it(b'd', &f64::from(number).to_le_bytes()),
        Value::F64(number) => use_it(b'd', &number.to_le_bytes()),
        Value::Decimal { scale, value } => {
            use_it(b'D', &(u64::from(value) << 8 | u64::from(scale)).to_le_bytes())
        }
        Value::Timestamp(seconds) => use_it(b'T', &seconds.to_le_bytes()),
        Value::Array(array) => use_it(b'A', array.as_bytes()),
        Value::Table(table) => use_it(b'F', table.as_bytes()),
        integer => use_it(b'l', &integer.as_integer().expect("all other types are above").to_le_bytes()),
    }
}

/// A void value asks only that the name be there.
fn spell(name: &[u8], value: Value, spelling: &mut Vec<u8>) {
    spelling.clear();
    with_comparable(value, |class, bytes| {
        spelling.extend_from_slice(&[class, name.len() as u8]);
        spelling.extend_from_slice(name);
        spelling.extend_from_slice(bytes);
    });
}

#[derive(Clone, Debug)]
struct Node<D> {
    children: HashMap<usize, usize>,
    destinations: Destinations<D>,
}

impl<D> Node<D> {
    fn new() -> Self {
        Self { children: HashMap::default(), destinations: Destinations::default() }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Headers<D> {
    numbers: HashMap<Box<[u8]>, usize>,
    /// For each condition, how many bindings use it.
    uses: Slab<usize>,
    nodes: Slab<Node<D>>,
}

impl<D: Destination> Headers<D> {
    pub fn new() -> Self {
        Self { numbers: HashMap::default(), uses: Slab::new(), nodes: Slab::from_iter([(ROOT, Node::new())]) }
    }

    pub fn bind(&mut self, arguments: &FieldTable, destination: D) {
        let mode = Mode::parse(arguments).unwrap_or_default();
        let mut conditions: Vec<_> = mode.conditions(arguments).map(|spelling| self.hold(spelling)).collect();
        for path in mode.paths(&mut conditions) {
            let mut node = ROOT;
            for &condition in path {
                let vacant = self.nodes.vacant_key();
                node = *self.nodes[node].children.entry(condition).or_insert(vacant);
                if node == vacant {
                    self.nodes.insert(Node::new());
                }
            }
            self.nodes[node].destinations.add(destination);
        }
    }

    pub fn unbind(&mut self, arguments: &FieldTable, destination: D) {
        let mode = Mode::parse(arguments).unwrap_or_default();
        let mut conditions: Vec<_> =
            mode.conditions(arguments).map(|spelling| self.release(&spelling)).collect();
        for path in mode.paths(&mut conditions) {
            self.remove_below(ROOT, path, destination);
        }
    }

    fn hold(&mut self, spelling: Vec<u8>) -> usize {
        let number = *self.numbers.entry(spelling.into()).or_insert_with(|| self.uses.insert(0));
        self.uses[number] += 1;
        number
    }

    fn release(&mut self, spelling: &[u8]) -> usize {
        let number = self.numbers[spelling];
        self.uses[number] -= 1;
        if self.uses[number] == 0 {
            self.uses.remove(number);
            self.numbers.remove(spelling);
        }
        number
    }

    fn remove_below(&mut self, node: usize, path: &[usize], destination: D) {
        let Some((condition, rest)) = path.split_first() else {
            return self.nodes[node].destinations.remove(destination);
        };
        let child = self.nodes[node].children[condition];
        self.remove_below(child, rest, destination);
        if self.nodes[child].children.is_empty() && self.nodes[child].destinations.is_empty() {
            self.nodes.remove(child);
            self.nodes[node].children.remove(condition);
        }
    }

    pub fn route(&self, headers: Table, found: &mut Vec<D>) {
        SCRATCH.with_borrow_mut(|(spelling, met)| {
            met.clear();
            for (name, value) in headers.iter() {
                for wanted in [value, Value::Void] {
                    spell(name, wanted, spelling);
                    met.extend(self.numbers.get(&spelling[..]));
                }
            }
            met.sort_unstable();
            met.dedup();
            self.walk(&self.nodes[ROOT], met, found);
        });
    }

    fn walk(&self, node: &Node<D>, met: &[usize], found: &mut Vec<D>) {
        node.destinations.append_to(found);
        let mut unseen = node.children.len();
        for (index, condition) in met.iter().enumerate() {
            if unseen == 0 {
                return;
            }
            if let Some(&child) = node.children.get(condition) {
                unseen -= 1;
                self.walk(&self.nodes[child], &met[index + 1..], found);
            }
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.nodes.len() == 1 && self.numbers.is_empty() && self.uses.is_empty()
    }
}
