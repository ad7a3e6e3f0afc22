//! Builds tables and arrays straight into a buffer.

use super::wire::{put_short_string, put_sized};
use super::{Array, Table, Value};

/// Appends a table's entries, without their length.
pub struct TableWriter<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> TableWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        Self { start: out.len(), out }
    }

    pub fn insert(&mut self, name: impl AsRef<[u8]>, value: Value) -> &mut Self {
        self.named(name.as_ref()).push(value);
        self
    }

    /// Adds a nested table with the entries that `fill` writes.
    pub fn table(&mut self, name: impl AsRef<[u8]>, fill: impl FnOnce(&mut TableWriter)) -> &mut Self {
        self.named(name.as_ref()).table(fill);
        self
    }

    /// Adds an array with the items that `fill` writes.
    pub fn array(&mut self, name: impl AsRef<[u8]>, fill: impl FnOnce(&mut ArrayWriter)) -> &mut Self {
        self.named(name.as_ref()).array(fill);
        self
    }

    pub fn finish(self) -> Table<'a> {
        Table(&self.out[self.start..])
    }

    /// An entry is a name and then what an array's item is, so exactly one must follow.
    pub fn named(&mut self, name: &[u8]) -> ArrayWriter<'_> {
        put_short_string(self.out, name);
        ArrayWriter::new(self.out)
    }
}

/// Appends an array's items, without their length.
pub struct ArrayWriter<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> ArrayWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        Self { start: out.len(), out }
    }

    pub fn push(&mut self, value: Value) -> &mut Self {
        value.encode(self.out);
        self
    }

    pub fn table(&mut self, fill: impl FnOnce(&mut TableWriter)) -> &mut Self {
        self.out.push(b'F');
        put_sized(self.out, |out| fill(&mut TableWriter::new(out)));
        self
    }

    pub fn array(&mut self, fill: impl FnOnce(&mut ArrayWriter)) -> &mut Self {
        self.out.push(b'A');
        put_sized(self.out, |out| fill(&mut ArrayWriter::new(out)));
        self
    }

    pub fn finish(self) -> Array<'a> {
        Array(&self.out[self.start..])
    }
}
