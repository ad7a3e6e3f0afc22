//! Field tables and arrays, read in place.

use std::{fmt, iter};

use super::wire::Reader;
use super::{Malformed, Value};

/// How deep tables and arrays may nest, counting the outermost. It bounds the recursion of all who walk them.
pub const NESTING_MAX: usize = 64;

/// A checked field table, in the order of the wire. A name may occur twice: the first counts.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Table<'a>(pub(super) &'a [u8]);

impl<'a> Table<'a> {
    /// Checks `entries`, a table without its length, and all that is nested in it.
    pub fn parse(entries: &'a [u8]) -> Result<Self, Malformed> {
        check(entries, true, 1).map(|()| Self(entries))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> + Clone + use<'a> {
        let mut reader = Reader(self.0);
        iter::from_fn(move || Some((reader.short_string()?, Value::read(&mut reader)?)))
    }

    #[inline]
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        self.iter().find_map(|(key, value)| (key == name.as_bytes()).then_some(value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The entries, without the length.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.0
    }
}

/// A checked field array.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Array<'a>(pub(super) &'a [u8]);

impl<'a> Array<'a> {
    /// Checks `items`, an array without its length, and all that is nested in it.
    pub fn parse(items: &'a [u8]) -> Result<Self, Malformed> {
        check(items, false, 1).map(|()| Self(items))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Value<'a>> + Clone + use<'a> {
        let mut reader = Reader(self.0);
        iter::from_fn(move || Value::read(&mut reader))
    }

    /// The items, without the length.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.0
    }
}

fn check(bytes: &[u8], named: bool, depth: usize) -> Result<(), Malformed> {
    if depth > NESTING_MAX {
        return Err(Malformed::Nesting);
    }
    let mut reader = Reader(bytes);
    while !reader.is_empty() {
        if named {
            reader.short_string().ok_or(Malformed::Table)?;
        }
        match Value::read(&mut reader).ok_or(Malformed::Table)? {
            Value::Table(table) => check(table.0, true, depth + 1)?,
            Value::Array(array) => check(array.0, false, depth + 1)?,
            _ => {}
        }
    }
    Ok(())
}

impl fmt::Debug for Table<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let entries = self.iter().map(|(name, value)| (String::from_utf8_lossy(name), value));
        formatter.debug_map().entries(entries).finish()
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.iter()).finish()
    }
}
