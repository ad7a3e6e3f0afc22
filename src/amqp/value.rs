//! The values of tables and arrays, with the type tags of RabbitMQ's errata.

use super::wire::{Reader, put_long_string};
use super::{Array, FieldTable, Table};

/// A field in its exact wire type. Equality compares the type too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    /// The specification's tag `L`, which few clients send. RabbitMQ reads it as it does `l`.
    SpecI64(i64),
    F32(f32),
    F64(f64),
    Decimal {
        scale: u8,
        value: u32,
    },
    /// A long string, which need not be UTF-8.
    String(&'a [u8]),
    Bytes(&'a [u8]),
    /// Seconds since 1970.
    Timestamp(u64),
    Array(Array<'a>),
    Table(Table<'a>),
    Void,
}

impl<'a> Value<'a> {
    /// Reads one value, without looking inside a table or an array.
    #[inline]
    pub(super) fn read(reader: &mut Reader<'a>) -> Option<Self> {
        Some(match reader.u8()? {
            b't' => Self::Bool(reader.u8()? != 0),
            b'b' => Self::I8(i8::from_be_bytes(reader.array()?)),
            b'B' => Self::U8(reader.u8()?),
            b's' => Self::I16(i16::from_be_bytes(reader.array()?)),
            b'u' => Self::U16(reader.u16()?),
            b'I' => Self::I32(i32::from_be_bytes(reader.array()?)),
            b'i' => Self::U32(reader.u32()?),
            b'l' => Self::I64(i64::from_be_bytes(reader.array()?)),
            b'L' => Self::SpecI64(i64::from_be_bytes(reader.array()?)),
            b'f' => Self::F32(f32::from_be_bytes(reader.array()?)),
            b'd' => Self::F64(f64::from_be_bytes(reader.array()?)),
            b'D' => Self::Decimal { scale: reader.u8()?, value: reader.u32()? },
            b'S' => Self::String(reader.long_string()?),
            b'x' => Self::Bytes(reader.long_string()?),
            b'T' => Self::Timestamp(reader.u64()?),
            b'A' => Self::Array(Array(reader.long_string()?)),
            b'F' => Self::Table(Table(reader.long_string()?)),
            b'V' => Self::Void,
            _ => return None,
        })
    }

    /// Appends the type tag and the value.
    pub fn encode(&self, out: &mut Vec<u8>) {
        fn fixed<const N: usize>(out: &mut Vec<u8>, tag: u8, bytes: [u8; N]) {
            out.push(tag);
            out.extend_from_slice(&bytes);
        }
        fn sized(out: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
            out.push(tag);
            put_long_string(out, bytes);
        }
        match *self {
            Self::Bool(value) => fixed(out, b't', [u8::from(value)]),
            Self::I8(value) => fixed(out, b'b', value.to_be_bytes()),
            Self::U8(value) => fixed(out, b'B', [value]),
            Self::I16(value) => fixed(out, b's', value.to_be_bytes()),
            Self::U16(value) => fixed(out, b'u', value.to_be_bytes()),
            Self::I32(value) => fixed(out, b'I', value.to_be_bytes()),
            Self::U32(value) => fixed(out, b'i', value.to_be_bytes()),
            Self::I64(value) => fixed(out, b'l', value.to_be_bytes()),
            Self::SpecI64(value) => fixed(out, b'L', value.to_be_bytes()),
            Self::F32(value) => fixed(out, b'f', value.to_be_bytes()),
            Self::F64(value) => fixed(out, b'd', value.to_be_bytes()),
            Self::Decimal { scale, value } => {
                fixed(out, b'D', [scale]);
                out.extend_from_slice(&value.to_be_bytes());
            }
            Self::String(text) => sized(out, b'S', text),
            Self::Bytes(bytes) => sized(out, b'x', bytes),
            Self::Timestamp(seconds) => fixed(out, b'T', seconds.to_be_bytes()),
            Self::Array(array) => sized(out, b'A', array.as_bytes()),
            Self::Table(table) => sized(out, b'F', table.as_bytes()),
            Self::Void => out.push(b'V'),
        }
    }

    /// An integer of any width.
    #[inline]
    pub fn as_integer(&self) -> Option<i64> {
        match *self {
            Self::I8(value) => Some(value.into()),
            Self::U8(value) => Some(value.into()),
            Self::I16(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::I32(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::I64(value) | Self::SpecI64(value) => Some(value),
            _ => None,
        }
    }

    /// A float, a double or an integer.
    pub fn as_float(&self) -> Option<f64> {
        match *self {
            Self::F32(value) => Some(value.into()),
            Self::F64(value) => Some(value),
            _ => self.as_integer().map(|value| value as f64),
        }
    }

    /// A long string that is UTF-8.
    pub fn as_str(&self) -> Option<&'a str> {
        if let Self::String(text) = *self { str::from_utf8(text).ok() } else { None }
    }

    /// A long string or a byte array.
    #[inline]
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        if let Self::String(bytes) | Self::Bytes(bytes) = *self { Some(bytes) } else { None }
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { None }
    }

    pub fn as_array(&self) -> Option<Array<'a>> {
        if let Self::Array(array) = *self { Some(array) } else { None }
    }

    pub fn as_table(&self) -> Option<Table<'a>> {
        if let Self::Table(table) = *self { Some(table) } else { None }
    }

    /// The type's name in RabbitMQ's error texts.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Bool(_) => "bool",
            Self::I8(_) => "byte",
            Self::U8(_) => "unsignedbyte",
            Self::I16(_) => "short",
            Self::U16(_) => "unsignedshort",
            Self::I32(_) => "signedint",
            Self::U32(_) => "unsignedint",
            Self::I64(_) | Self::SpecI64(_) => "long",
            Self::F32(_) => "float",
            Self::F64(_) => "double",
            Self::Decimal { .. } => "decimal",
            Self::String(_) => "longstr",
            Self::Bytes(_) => "binary",
            Self::Timestamp(_) => "timestamp",
            Self::Array(_) => "array",
            Self::Table(_) => "table",
            Self::Void => "void",
        }
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::String(text.as_bytes())
    }
}

impl<'a> From<&'a FieldTable> for Value<'a> {
    fn from(table: &'a FieldTable) -> Self {
        Self::Table(table.as_table())
    }
}

impl From<bool> for Value<'_> {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Value<'_> {
    fn from(value: i64) -> Self {
        Self::I64(value)
    }
}
