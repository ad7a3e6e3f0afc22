//! Where a dead letter came from, and what it was before it died.

use crate::amqp::{Properties, SHORT_STRING_MAX, Table, TableWriter, Value};
use crate::message::{Flags, Message, View, write_message};

/// What RabbitMQ, and Spring's `RepublishMessageRecoverer`, note on a message that failed.
const FAILURE_HEADERS: [&[u8]; 12] = [
    b"x-death",
    b"x-delivery-count",
    b"x-first-death-exchange",
    b"x-first-death-queue",
    b"x-first-death-reason",
    b"x-last-death-exchange",
    b"x-last-death-queue",
    b"x-last-death-reason",
    b"x-original-exchange",
    b"x-original-routingKey",
    b"x-exception-message",
    b"x-exception-stacktrace",
];

/// Where a replay sends a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home<'a> {
    /// The queue in which it first died. Without one, it is published to the exchange again.
    pub queue: Option<&'a str>,
    pub exchange: &'a str,
    pub key: &'a str,
}

/// Clients can write these headers too, so nothing about them is taken on trust.
fn name(value: Option<Value<'_>>) -> Option<&str> {
    value?.as_str().filter(|name| name.len() <= SHORT_STRING_MAX)
}

impl<'a> Home<'a> {
    pub fn of(headers: Table<'a>) -> Option<Self> {
        let (mut exchange, mut key, mut first_queue, mut deaths) = (None, None, None, None);
        for (header, value) in headers.iter() {
            match header {
                b"x-original-exchange" => exchange = name(Some(value)),
                b"x-original-routingKey" => key = name(Some(value)),
                b"x-first-death-queue" => first_queue = name(Some(value)),
                b"x-death" => deaths = value.as_array(),
                _ => {}
            }
        }
        // Spring's word comes first: a death may be no more than the delay that came before the failure.
        if let Some((exchange, key)) = exchange.zip(key) {
            return Some(Self { queue: None, exchange, key });
        }
        let deaths = deaths.unwrap_or_default().iter().filter_map(|death| death.as_table());
        let is_first = |death: &Table| first_queue.is_none() || name(death.get("queue")) == first_queue;
        let death = deaths.filter(is_first).last().unwrap_or_default();
        let queue = first_queue.or_else(|| name(death.get("queue")))?;
        let key = name(death.get("routing-keys").and_then(|keys| keys.as_array()?.iter().next()));
        let (exchange, key) = name(death.get("exchange")).zip(key).unwrap_or(("", queue));
        Some(Self { queue: Some(queue), exchange, key })
    }

    /// The message under its first exchange and key, without a trace of its failures.
    pub(super) fn revive(&self, view: &View, properties: &Properties, scratch: &mut [Vec<u8>; 2]) -> Message {
        let [headers, encoded] = scratch;
        headers.clear();
        encoded.clear();
        let mut writer = TableWriter::new(headers);
        for (name, value) in properties.headers.unwrap_or_default().iter() {
            if !FAILURE_HEADERS.contains(&name) {
                writer.insert(name, value);
            }
        }
        let headers = Some(writer.finish()).filter(|headers| !headers.is_empty());
        Properties { headers, ..*properties }.encode(encoded);
        // `CC` and `BCC` had their copies the first time.
        let flags = view.flags.with(Flags::DIED, false).with(Flags::KEY_REPLACED, self.queue.is_none());
        let (exchange, key) = (self.exchange.as_bytes(), self.key.as_bytes());
        let mut flat = Vec::new();
        write_message(&mut flat, &View { exchange, key, properties: encoded, flags, ..*view });
        Message::from_flat(flat)
    }
}
