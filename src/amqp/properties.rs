//! The properties of a message: a word of flags, then those that are present.

use super::wire::{Reader, put_long_string, put_short_string};
use super::{Malformed, Table};

trait Property<'a>: Sized {
    fn read(reader: &mut Reader<'a>) -> Option<Self>;
    fn write(self, out: &mut Vec<u8>);
}

impl Property<'_> for u8 {
    #[inline]
    fn read(reader: &mut Reader) -> Option<Self> {
        reader.u8()
    }

    fn write(self, out: &mut Vec<u8>) {
        out.push(self);
    }
}

impl Property<'_> for u64 {
    #[inline]
    fn read(reader: &mut Reader) -> Option<Self> {
        reader.u64()
    }

    fn write(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_be_bytes());
    }
}

impl<'a> Property<'a> for &'a [u8] {
    #[inline]
    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        reader.short_string()
    }

    fn write(self, out: &mut Vec<u8>) {
        put_short_string(out, self);
    }
}

impl<'a> Property<'a> for Table<'a> {
    #[inline]
    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        reader.long_string().map(Table)
    }

    fn write(self, out: &mut Vec<u8>) {
        put_long_string(out, self.as_bytes());
    }
}

macro_rules! properties {
    ($($(#[$doc:meta])* $bit:literal $name:ident: $kind:ty,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $($(#[$doc])* pub $name: Option<$kind>,)*
        }

        impl<'a> Properties<'a> {
            /// Like RabbitMQ, this ignores the two flags that name no property.
            #[inline(always)]
            fn read(bytes: &'a [u8]) -> Option<Self> {
                let mut reader = Reader(bytes);
                let flags = reader.u16()?;
                let properties = Self {
                    $($name: if flags & 1 << $bit == 0 { None } else { Some(Property::read(&mut reader)?) },)*
                };
                reader.is_empty().then_some(properties)
            }

            /// Appends the flags and the list.
            pub fn encode(&self, out: &mut Vec<u8>) {
                let flags = 0 $(| u16::from(self.$name.is_some()) << $bit)*;
                out.extend_from_slice(&flags.to_be_bytes());
                $(if let Some(property) = self.$name {
                    property.write(out);
                })*
            }
        }
    };
}

properties! {
    15 content_type: &'a [u8],
    14 content_encoding: &'a [u8],
    13 headers: Table<'a>,
    /// 2 means persistent.
    12 delivery_mode: u8,
    11 priority: u8,
    10 correlation_id: &'a [u8],
    9 reply_to: &'a [u8],
    8 expiration: &'a [u8],
    7 message_id: &'a [u8],
    6 timestamp: u64,
    /// The specification's `type`.
    5 kind: &'a [u8],
    4 user_id: &'a [u8],
    3 app_id: &'a [u8],
    2 cluster_id: &'a [u8],
}

impl<'a> Properties<'a> {
    /// Decodes the flags and the list, and checks the headers.
    #[inline(always)]
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let properties = Self::read(bytes).ok_or(Malformed::Properties)?;
        match properties.headers.map(|headers| Table::parse(headers.as_bytes())) {
            Some(Err(Malformed::Nesting)) => Err(Malformed::Nesting),
            Some(Err(_)) => Err(Malformed::Properties),
            _ => Ok(properties),
        }
    }

    /// For bytes that `decode` has accepted. Others give properties that are missing, never a panic.
    #[inline(always)]
    pub fn decode_trusted(bytes: &'a [u8]) -> Self {
        Self::read(bytes).unwrap_or_default()
    }

    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.delivery_mode == Some(2)
    }

    #[inline]
    pub fn header(&self, name: &str) -> Option<super::Value<'a>> {
        self.headers?.get(name)
    }
}
