//! Where a dead letter came from, and what it was before it died.

use crate::amqp::{Properties, SHORT_STRING_MAX, Table, TableWriter, Value};
use crate::message::{Flags, View};

/// What RabbitMQ, and Spring's `RepublishMessageRecoverer`, note on a message that failed.
fn tells_of_failure(header: &[u8]) -> bool {
    matches!(
        header,
        b"x-death"
            | b"x-delivery-count"
            | b"x-first-death-exchange"
            | b"x-first-death-queue"
            | b"x-first-death-reason"
            | b"x-last-death-exchange"
            | b"x-last-death-queue"
            | b"x-last-death-reason"
            | b"x-original-exchange"
            | b"x-original-routingKey"
            | b"x-exception-message"
            | b"x-exception-stacktrace"
    )
}

/// Where a replay sends a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home<'a> {
    /// The queue in which it first died. Without one, it is published to the exchange again.
    pub queue: Option<&'a str>,
    pub exchange: &'a str,
    pub key: &'a str,
}

/// Clients can write these headers too, so nothing about them is taken on trust.
fn name(value: Value<'_>) -> Option<&str> {
    value.as_str().filter(|name| name.len() <= SHORT_STRING_MAX)
}

impl<'a> Home<'a> {
    pub fn of(headers: Table<'a>) -> Option<Self> {
        let (mut exchange, mut key, mut first_queue, mut deaths) = (None, None, None, None);
        for (header, value) in headers.iter() {
            match header {
                b"x-original-exchange" => exchange = name(value),
                b"x-original-routingKey" => key = name(value),
                b"x-first-death-queue" => first_queue = name(value),
                b"x-death" => deaths = value.as_array(),
                _ => {}
            }
        }
        // Spring's word comes first: a death may be no more than the delay that came before the failure.
        if let Some((exchange, key)) = exchange.zip(key) {
            return Some(Self { queue: None, exchange, key });
        }
        // The latest death comes first.
        let deaths = deaths.unwrap_or_default().iter().filter_map(|death| Self::before(death.as_table()?));
        let first = deaths.filter(|home| first_queue.is_none() || home.queue == first_queue).last();
        first.or(first_queue.map(Self::named))
    }

    fn named(queue: &'a str) -> Self {
        Self { queue: Some(queue), exchange: "", key: queue }
    }

    /// Where it was before one entry of `x-death`.
    fn before(death: Table<'a>) -> Option<Self> {
        let (mut queue, mut exchange, mut key) = (None, None, None);
        for (field, value) in death.iter() {
            match field {
                b"queue" => queue = name(value),
                b"exchange" => exchange = name(value),
                b"routing-keys" => key = value.as_array().and_then(|keys| name(keys.iter().next()?)),
                _ => {}
            }
        }
        let home = Self::named(queue?);
        Some(exchange.zip(key).map_or(home, |(exchange, key)| Self { exchange, key, ..home }))
    }

    /// The message under its first exchange and key, without a trace of its failures.
    pub(super) fn revive(
        self,
        view: View<'a>,
        properties: Properties<'a>,
        scratch: &'a mut [Vec<u8>; 2],
    ) -> View<'a> {
        let [headers, encoded] = scratch;
        headers.clear();
        encoded.clear();
        let mut writer = TableWriter::new(headers);
        for (name, value) in properties.headers.unwrap_or_default().iter() {
            if !tells_of_failure(name) {
                writer.insert(name, value);
            }
        }
        let headers = Some(writer.finish()).filter(|headers| !headers.is_empty());
        Properties { headers, ..properties }.encode(encoded);
        // `CC` and `BCC` had their copies the first time.
        let flags = view.flags.with(Flags::DIED, false).with(Flags::KEY_REPLACED, self.queue.is_none());
        let (exchange, key) = (self.exchange.as_bytes(), self.key.as_bytes());
        View { exchange, key, properties: encoded, flags, ..view }
    }
}
