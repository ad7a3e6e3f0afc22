//! The arguments of `basic.consume`.

use crate::amqp::{Refusal, Table, Value};
use crate::message::Now;
use crate::queue::{Reading, Start};
use crate::topology::parse_max_age;

fn read_start(value: Value, now: Now) -> Option<Start> {
    let ago = |age_ms: u64| Start::Since { clock_ms: now.clock_ms.saturating_sub(age_ms) };
    match (value, value.as_str()) {
        (Value::Timestamp(seconds), _) => {
            let clock_ms =
                seconds.saturating_mul(1000).saturating_add(now.clock_ms).saturating_sub(now.wall_ms);
            Some(Start::Since { clock_ms })
        }
        (_, Some("first")) => Some(Start::Offset(0)),
        (_, Some("last")) => Some(Start::Last),
        (_, Some("next")) => Some(Start::Next),
        (_, Some(interval)) => parse_max_age(interval).map(ago),
        _ => Some(Start::Offset(value.as_integer()?.try_into().ok()?)),
    }
}

fn read_filter(value: Value) -> Option<Vec<Vec<u8>>> {
    match value.as_array() {
        Some(values) => values.iter().map(|value| Some(value.as_bytes()?.to_vec())).collect(),
        None => Some(vec![value.as_bytes()?.to_vec()]),
    }
}

/// A consumer's arguments, each refused by name if it cannot be read.
pub(super) struct Arguments<'a> {
    pub table: Table<'a>,
    /// As an error text names it.
    pub queue: &'a str,
}

impl<'a> Arguments<'a> {
    pub fn read<T>(
        &self,
        name: &str,
        parse: impl FnOnce(Value<'a>) -> Option<T>,
    ) -> Result<Option<T>, Refusal> {
        let invalid = |value: Value| {
            let (queue, kind) = (self.queue, value.type_name());
            Refusal::precondition(format!("invalid arg '{name}' for {queue}: unacceptable {kind}"))
        };
        self.table.get(name).map(|value| parse(value).ok_or_else(|| invalid(value))).transpose()
    }

    pub fn reading(&self, now: Now) -> Result<Reading, Refusal> {
        Ok(Reading {
            start: self.read("x-stream-offset", |value| read_start(value, now))?.unwrap_or(Start::Next),
            filter: self.read("x-stream-filter", read_filter)?.unwrap_or_default(),
            match_unfiltered: self
                .read("x-stream-match-unfiltered", |value| value.as_bool())?
                .unwrap_or(false),
        })
    }
}
