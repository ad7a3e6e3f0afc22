//! The AMQP 0-9-1 wire format, with RabbitMQ's extensions and errata.
//!
//! Decoding borrows from its input and never allocates. Encoding appends to the caller's buffer.

mod content;
mod field_table;
mod frame;
mod method;
mod properties;
mod refusal;
mod table;
mod table_writer;
#[cfg(test)]
mod tests;
mod value;
mod wire;

pub use content::{
    Ack, ContentHeader, Deliver, GetOk, Publish, write_ack, write_content, write_content_with, write_deliver,
    write_get_ok, write_return,
};
pub use field_table::FieldTable;
pub use frame::{
    BodyStart, FRAME_MIN_SIZE, FRAME_OVERHEAD, Frame, FrameKind, PROTOCOL_HEADER, write_heartbeat,
};
pub use method::{Method, MethodId};
pub use properties::Properties;
pub use refusal::{Malformed, Refusal, ReplyCode};
pub use table::{Array, NESTING_MAX, Table};
pub use table_writer::{ArrayWriter, TableWriter};
pub use value::Value;
pub use wire::SHORT_STRING_MAX;
