//! Every method, from one table of their layouts.

use super::frame::FRAME_END;
use super::wire::{Reader, SHORT_STRING_MAX, put_long_string, put_short_string, put_sized};
use super::{FrameKind, Malformed, Table};

/// The default, class 0 and method 0, is what a close names when no method is to blame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MethodId {
    pub class: u16,
    pub method: u16,
}

impl MethodId {
    pub const BASIC_PUBLISH: Self = Self { class: 60, method: 40 };
    pub const BASIC_RETURN: Self = Self { class: 60, method: 50 };
    pub const BASIC_DELIVER: Self = Self { class: 60, method: 60 };
    pub const BASIC_GET_OK: Self = Self { class: 60, method: 71 };
    pub const BASIC_ACK: Self = Self { class: 60, method: 80 };

    /// The id that a method frame's payload starts with, whether or not the rest is sound.
    #[inline]
    pub fn of(payload: &[u8]) -> Option<Self> {
        let mut reader = Reader(payload);
        Some(Self { class: reader.u16()?, method: reader.u16()? })
    }

    #[inline]
    pub(super) fn to_bytes(self) -> [u8; 4] {
        (u32::from(self.class) << 16 | u32::from(self.method)).to_be_bytes()
    }
}

#[inline]
pub(super) fn write_method(out: &mut Vec<u8>, channel: u16, id: MethodId, fill: impl FnOnce(&mut Vec<u8>)) {
    let [high, low] = channel.to_be_bytes();
    out.extend_from_slice(&[FrameKind::Method as u8, high, low]);
    put_sized(out, |out| {
        out.extend_from_slice(&id.to_bytes());
        fill(out);
    });
    out.push(FRAME_END);
}

/// The octet that a method's flags share. No method has more than one run of flags, or more than eight.
#[derive(Default)]
struct Flags {
    octet: u8,
    count: u8,
}

trait Argument<'a>: Sized {
    fn read(reader: &mut Reader<'a>, flags: &mut Flags) -> Result<Self, Malformed>;
    fn write(self, out: &mut Vec<u8>, flags: &mut Flags);
}

macro_rules! number_arguments {
    ($($number:ty),*) => {$(
        impl Argument<'_> for $number {
            #[inline]
            fn read(reader: &mut Reader, _: &mut Flags) -> Result<Self, Malformed> {
                reader.array().map(Self::from_be_bytes).ok_or(Malformed::Arguments)
            }

            #[inline]
            fn write(self, out: &mut Vec<u8>, _: &mut Flags) {
                out.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}

number_arguments!(u8, u16, u32, u64);

impl Argument<'_> for bool {
    #[inline]
    fn read(reader: &mut Reader, flags: &mut Flags) -> Result<Self, Malformed> {
        if flags.count == 0 {
            flags.octet = reader.u8().ok_or(Malformed::Arguments)?;
        }
        flags.count += 1;
        Ok(flags.octet >> (flags.count - 1) & 1 != 0)
    }

    #[inline]
    fn write(self, out: &mut Vec<u8>, flags: &mut Flags) {
        if flags.count > 0 {
            out.pop();
        }
        flags.octet |= u8::from(self) << flags.count;
        flags.count += 1;
        out.push(flags.octet);
    }
}

impl<'a> Argument<'a> for &'a str {
    #[inline]
    fn read(reader: &mut Reader<'a>, _: &mut Flags) -> Result<Self, Malformed> {
        match reader.short_string().ok_or(Malformed::Arguments)? {
            [] => Ok(""),
            text => str::from_utf8(text).map_err(|_| Malformed::Utf8),
        }
    }

    #[inline]
    fn write(self, out: &mut Vec<u8>, _: &mut Flags) {
        put_short_string(out, &self.as_bytes()[..self.floor_char_boundary(SHORT_STRING_MAX)]);
    }
}

impl<'a> Argument<'a> for &'a [u8] {
    fn read(reader: &mut Reader<'a>, _: &mut Flags) -> Result<Self, Malformed> {
        reader.long_string().ok_or(Malformed::Arguments)
    }

    fn write(self, out: &mut Vec<u8>, _: &mut Flags) {
        put_long_string(out, self);
    }
}

impl<'a> Argument<'a> for Table<'a> {
    fn read(reader: &mut Reader<'a>, _: &mut Flags) -> Result<Self, Malformed> {
        Table::parse(reader.long_string().ok_or(Malformed::Arguments)?)
    }

    fn write(self, out: &mut Vec<u8>, _: &mut Flags) {
        put_long_string(out, self.as_bytes());
    }
}

/// A row is: class, method, name, variant, `[a reserved field]`, `{ fields }`, `then [reserved fields]`.
macro_rules! methods {
    ($(
        $class:literal $method:literal $name:literal $variant:ident
        $([$before:ty])? $({ $($field:ident: $kind:ty),* })? $(then [$($after:ty),*])?;
    )*) => {
        /// A method without its reserved fields.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Method<'a> {
            $($variant $({ $($field: $kind),* })?,)*
        }

        impl<'a> Method<'a> {
            /// Decodes a method frame's payload.
            #[inline]
            pub fn decode(payload: &'a [u8]) -> Result<Self, Malformed> {
                let id = MethodId::of(payload).ok_or(Malformed::PayloadSize)?;
                let (reader, flags) = (&mut Reader(&payload[4..]), &mut Flags::default());
                let method = match (id.class, id.method) {
                    $(($class, $method) => {
                        $(<$before>::read(reader, flags)?;)?
                        let method = Self::$variant $({ $($field: Argument::read(reader, flags)?),* })?;
                        $($(<$after>::read(reader, flags)?;)*)?
                        method
                    })*
                    _ => return Err(Malformed::UnknownMethod(id)),
                };
                if reader.is_empty() { Ok(method) } else { Err(Malformed::Arguments) }
            }

            /// Appends a whole frame.
            pub fn encode(&self, channel: u16, out: &mut Vec<u8>) {
                let flags = &mut Flags::default();
                write_method(out, channel, self.id(), |out| match *self {
                    $(Self::$variant $({ $($field),* })? => {
                        $(<$before>::default().write(out, flags);)?
                        $($($field.write(out, flags);)*)?
                        $($(<$after>::default().write(out, flags);)*)?
                    })*
                });
            }

            #[inline]
            pub fn id(&self) -> MethodId {
                match self {
                    $(Self::$variant { .. } => MethodId { class: $class, method: $method },)*
                }
            }

            /// As in the specification: `queue.declare-ok`.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)*
                }
            }
        }
    };
}

methods! {
    10 10 "connection.start" ConnectionStart {
        version_major: u8, version_minor: u8, server_properties: Table<'a>, mechanisms: &'a [u8],
        locales: &'a [u8]
    };
    10 11 "connection.start-ok" ConnectionStartOk {
        client_properties: Table<'a>, mechanism: &'a str, response: &'a [u8], locale: &'a str
    };
    10 20 "connection.secure" ConnectionSecure { challenge: &'a [u8] };
    10 21 "connection.secure-ok" ConnectionSecureOk { response: &'a [u8] };
    10 30 "connection.tune" ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 };
    10 31 "connection.tune-ok" ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 };
    10 40 "connection.open" ConnectionOpen { virtual_host: &'a str } then [&str, bool];
    10 41 "connection.open-ok" ConnectionOpenOk [&str];
    10 50 "connection.close" ConnectionClose {
        reply_code: u16, reply_text: &'a str, class_id: u16, method_id: u16
    };
    10 51 "connection.close-ok" ConnectionCloseOk;
    10 60 "connection.blocked" ConnectionBlocked { reason: &'a str };
    10 61 "connection.unblocked" ConnectionUnblocked;
    10 70 "connection.update-secret" ConnectionUpdateSecret { new_secret: &'a [u8], reason: &'a str };
    10 71 "connection.update-secret-ok" ConnectionUpdateSecretOk;

    20 10 "channel.open" ChannelOpen [&str];
    20 11 "channel.open-ok" ChannelOpenOk [&[u8]];
    20 20 "channel.flow" ChannelFlow { active: bool };
    20 21 "channel.flow-ok" ChannelFlowOk { active: bool };
    20 40 "channel.close" ChannelClose { reply_code: u16, reply_text: &'a str, class_id: u16, method_id: u16 };
    20 41 "channel.close-ok" ChannelCloseOk;

    30 10 "access.request" AccessRequest {
        realm: &'a str, exclusive: bool, passive: bool, active: bool, write: bool, read: bool
    };
    30 11 "access.request-ok" AccessRequestOk { ticket: u16 };

    40 10 "exchange.declare" ExchangeDeclare [u16] {
        exchange: &'a str, kind: &'a str, passive: bool, durable: bool, auto_delete: bool, internal: bool,
        no_wait: bool, arguments: Table<'a>
    };
    40 11 "exchange.declare-ok" ExchangeDeclareOk;
    40 20 "exchange.delete" ExchangeDelete [u16] { exchange: &'a str, if_unused: bool, no_wait: bool };
    40 21 "exchange.delete-ok" ExchangeDeleteOk;
    40 30 "exchange.bind" ExchangeBind [u16] {
        destination: &'a str, source: &'a str, routing_key: &'a str, no_wait: bool, arguments: Table<'a>
    };
    40 31 "exchange.bind-ok" ExchangeBindOk;
    40 40 "exchange.unbind" ExchangeUnbind [u16] {
        destination: &'a str, source: &'a str, routing_key: &'a str, no_wait: bool, arguments: Table<'a>
    };
    40 51 "exchange.unbind-ok" ExchangeUnbindOk;

    50 10 "queue.declare" QueueDeclare [u16] {
        queue: &'a str, passive: bool, durable: bool, exclusive: bool, auto_delete: bool, no_wait: bool,
        arguments: Table<'a>
    };
    50 11 "queue.declare-ok" QueueDeclareOk { queue: &'a str, message_count: u32, consumer_count: u32 };
    50 20 "queue.bind" QueueBind [u16] {
        queue: &'a str, exchange: &'a str, routing_key: &'a str, no_wait: bool, arguments: Table<'a>
    };
    50 21 "queue.bind-ok" QueueBindOk;
    50 30 "queue.purge" QueuePurge [u16] { queue: &'a str, no_wait: bool };
    50 31 "queue.purge-ok" QueuePurgeOk { message_count: u32 };
    50 40 "queue.delete" QueueDelete [u16] { queue: &'a str, if_unused: bool, if_empty: bool, no_wait: bool };
    50 41 "queue.delete-ok" QueueDeleteOk { message_count: u32 };
    50 50 "queue.unbind" QueueUnbind [u16] {
        queue: &'a str, exchange: &'a str, routing_key: &'a str, arguments: Table<'a>
    };
    50 51 "queue.unbind-ok" QueueUnbindOk;

    60 10 "basic.qos" BasicQos { prefetch_size: u32, prefetch_count: u16, global: bool };
    60 11 "basic.qos-ok" BasicQosOk;
    60 20 "basic.consume" BasicConsume [u16] {
        queue: &'a str, consumer_tag: &'a str, no_local: bool, no_ack: bool, exclusive: bool, no_wait: bool,
        arguments: Table<'a>
    };
    60 21 "basic.consume-ok" BasicConsumeOk { consumer_tag: &'a str };
    60 30 "basic.cancel" BasicCancel { consumer_tag: &'a str, no_wait: bool };
    60 31 "basic.cancel-ok" BasicCancelOk { consumer_tag: &'a str };
    60 40 "basic.publish" BasicPublish [u16] {
        exchange: &'a str, routing_key: &'a str, mandatory: bool, immediate: bool
    };
    60 50 "basic.return" BasicReturn {
        reply_code: u16, reply_text: &'a str, exchange: &'a str, routing_key: &'a str
    };
    60 60 "basic.deliver" BasicDeliver {
        consumer_tag: &'a str, delivery_tag: u64, redelivered: bool, exchange: &'a str, routing_key: &'a str
    };
    60 70 "basic.get" BasicGet [u16] { queue: &'a str, no_ack: bool };
    60 71 "basic.get-ok" BasicGetOk {
        delivery_tag: u64, redelivered: bool, exchange: &'a str, routing_key: &'a str, message_count: u32
    };
    60 72 "basic.get-empty" BasicGetEmpty [&str];
    60 80 "basic.ack" BasicAck { delivery_tag: u64, multiple: bool };
    60 90 "basic.reject" BasicReject { delivery_tag: u64, requeue: bool };
    60 100 "basic.recover-async" BasicRecoverAsync { requeue: bool };
    60 110 "basic.recover" BasicRecover { requeue: bool };
    60 111 "basic.recover-ok" BasicRecoverOk;
    60 120 "basic.nack" BasicNack { delivery_tag: u64, multiple: bool, requeue: bool };

    85 10 "confirm.select" ConfirmSelect { no_wait: bool };
    85 11 "confirm.select-ok" ConfirmSelectOk;

    90 10 "tx.select" TxSelect;
    90 11 "tx.select-ok" TxSelectOk;
    90 20 "tx.commit" TxCommit;
    90 21 "tx.commit-ok" TxCommitOk;
    90 30 "tx.rollback" TxRollback;
    90 31 "tx.rollback-ok" TxRollbackOk;
}
