//! An owned table whose equality does not depend on the order of its entries.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Table, TableWriter, Value};

/// The encoded entries, sorted by name, each name once. Nested tables keep their order.
///
/// `insert` and `remove` rewrite all of it, so build a big one with `collect`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct FieldTable(Box<[u8]>);

impl FieldTable {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn as_table(&self) -> Table<'_> {
        Table(&self.0)
    }

    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        self.as_table().get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Value<'_>)> + Clone {
        self.as_table().iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds an entry, or replaces the one of that name.
    pub fn insert(&mut self, name: &str, value: Value) {
        *self = [(name.as_bytes(), value)].into_iter().chain(self.iter()).collect();
    }

    /// Tells whether there was such an entry.
    pub fn remove(&mut self, name: &str) -> bool {
        let size = self.0.len();
        *self = self.iter().filter(|(key, _)| *key != name.as_bytes()).collect();
        self.0.len() < size
    }
}

/// Of two entries with one name the first stays, as it is the one that `Table::get` finds.
impl<'a, Name: AsRef<[u8]>> FromIterator<(Name, Value<'a>)> for FieldTable {
    fn from_iter<I: IntoIterator<Item = (Name, Value<'a>)>>(entries: I) -> Self {
        let mut entries: Vec<_> = entries.into_iter().collect();
        entries.sort_by(|a, b| a.0.as_ref().cmp(b.0.as_ref()));
        entries.dedup_by(|a, b| a.0.as_ref() == b.0.as_ref());
        let mut bytes = Vec::new();
        let mut writer = TableWriter::new(&mut bytes);
        for (name, value) in entries {
            writer.insert(name, value);
        }
        Self(bytes.into())
    }
}

impl From<Table<'_>> for FieldTable {
    fn from(table: Table) -> Self {
        table.iter().collect()
    }
}

impl<'de> Deserialize<'de> for FieldTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Table::parse(&Vec::deserialize(deserializer)?).map(Self::from).map_err(de::Error::custom)
    }
}

impl fmt::Debug for FieldTable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.as_table().fmt(formatter)
    }
}
