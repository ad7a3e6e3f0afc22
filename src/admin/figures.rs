//! What is counted of a queue, a vhost or the broker, and RabbitMQ's names for it.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::client::ClientCounters;
use crate::queue::{Counters, Depth, Loss};
use crate::topology::QueueKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    // Levels.
    Messages,
    Ready,
    ReadyBytes,
    Unacknowledged,
    UnacknowledgedBytes,
    Paused,
    Departing,
    Consumers,
    /// Held by a delayed exchange, and not among `Messages`.
    Delayed,
    // Counts that only grow.
    Published,
    Delivered,
    DeliveredNoAck,
    Redelivered,
    Got,
    GotEmpty,
    Acknowledged,
    Refused,
    Released,
    // Counted by connections, so known only for the whole broker.
    Received,
    Confirmed,
    Returned,
    Unroutable,
}

pub const LEVELS: usize = Figure::Published as usize;
const DEAD_LETTERED: usize = Figure::Unroutable as usize + 1;
const DROPPED: usize = DEAD_LETTERED + 4;
pub const FIGURES: usize = DROPPED + Loss::ALL.len();

pub type Counts = [u64; FIGURES];
pub type Rates = [f32; FIGURES];

/// The fields of `message_stats`.
const MESSAGE_STATS: [(&str, Figure); 7] = [
    ("publish", Figure::Published),
    ("deliver_get", Figure::Delivered),
    ("deliver_no_ack", Figure::DeliveredNoAck),
    ("redeliver", Figure::Redelivered),
    ("get", Figure::Got),
    ("get_empty", Figure::GotEmpty),
    ("ack", Figure::Acknowledged),
];
const DEPTHS: [(&str, Figure); 3] = [
    ("messages", Figure::Messages),
    ("messages_ready", Figure::Ready),
    ("messages_unacknowledged", Figure::Unacknowledged),
];

pub fn counts_of(kind: QueueKind, depth: &Depth, counters: &Counters) -> Counts {
    let mut counts = [0; FIGURES];
    let Depth { ready, unacknowledged, paused, departing, consumers } = *depth;
    let held = ready.count + unacknowledged.count + paused + departing;
    let figures: &[_] = match kind {
        QueueKind::Delay => &[(Figure::Delayed, held)],
        _ => &[
            (Figure::Messages, if kind == QueueKind::Stream { ready.count } else { held }),
            (Figure::Ready, ready.count),
            (Figure::ReadyBytes, ready.body_bytes),
            (Figure::Unacknowledged, unacknowledged.count),
            (Figure::UnacknowledgedBytes, unacknowledged.body_bytes),
            (Figure::Paused, paused),
            (Figure::Departing, departing),
            (Figure::Consumers, consumers.into()),
        ],
    };
    let flows = [
        (Figure::Published, counters.published),
        (Figure::Delivered, counters.delivered),
        (Figure::DeliveredNoAck, counters.delivered_no_ack),
        (Figure::Redelivered, counters.redelivered),
        (Figure::Got, counters.got),
        (Figure::GotEmpty, counters.got_empty),
        (Figure::Acknowledged, counters.acknowledged),
        (Figure::Refused, counters.refused),
        (Figure::Released, counters.released),
    ];
    figures.iter().chain(&flows).for_each(|(figure, count)| counts[*figure as usize] = *count);
    counts[DEAD_LETTERED..DROPPED].copy_from_slice(&counters.dead_lettered);
    counts[DROPPED..].copy_from_slice(&counters.dropped);
    counts
}

/// What a shard counts apart from its live queues.
pub fn counts_of_rest(retired: &Counters, clients: &ClientCounters) -> Counts {
    let mut counts = counts_of(QueueKind::Classic, &Depth::default(), retired);
    let from_clients = [clients.published, clients.confirmed, clients.returned, clients.dropped_unroutable];
    counts[Figure::Received as usize..DEAD_LETTERED].copy_from_slice(&from_clients);
    counts
}

/// The figures of one subject at one moment. Cheap to clone.
#[derive(Clone, Default)]
pub struct Reading {
    pub(super) counts: Option<Arc<Counts>>,
    pub(super) rates: Option<Arc<Rates>>,
}

impl Reading {
    fn at(&self, index: usize) -> u64 {
        self.counts.as_ref().map_or(0, |counts| counts[index])
    }

    pub fn count(&self, figure: Figure) -> u64 {
        self.at(figure as usize)
    }

    /// For the first four kinds of [`Loss`].
    pub fn dead_lettered(&self, reason: Loss) -> u64 {
        self.at(DEAD_LETTERED + reason as usize)
    }

    pub fn dropped(&self, reason: Loss) -> u64 {
        self.at(DROPPED + reason as usize)
    }

    /// Per second, to one decimal.
    pub fn rate(&self, figure: Figure) -> f64 {
        self.rates.as_ref().map_or(0.0, |rates| (f64::from(rates[figure as usize]) * 10.0).round() / 10.0)
    }

    pub fn sum(readings: impl Iterator<Item = Self>) -> Self {
        let (mut counts, mut rates) = ([0; FIGURES], [0.0; FIGURES]);
        for reading in readings {
            for index in 0..FIGURES {
                counts[index] += reading.at(index);
                rates[index] += reading.rates.as_ref().map_or(0.0, |rates| rates[index]);
            }
        }
        Self { counts: Some(Arc::new(counts)), rates: Some(Arc::new(rates)) }
    }

    /// Each as `name`, and `name_details` with its rate.
    pub fn fields(&self, figures: &[(&str, Figure)]) -> Value {
        let mut fields = Map::new();
        for (name, figure) in figures {
            fields.insert((*name).into(), self.count(*figure).into());
            fields.insert(format!("{name}_details"), json!({ "rate": self.rate(*figure) }));
        }
        Value::Object(fields)
    }

    pub fn depths(&self) -> Value {
        self.fields(&DEPTHS)
    }

    pub fn message_stats(&self) -> Value {
        let mut stats = self.fields(&MESSAGE_STATS);
        stats["deliver"] =
            self.count(Figure::Delivered).saturating_sub(self.count(Figure::DeliveredNoAck)).into();
        let rate = (self.rate(Figure::Delivered) - self.rate(Figure::DeliveredNoAck)).max(0.0);
        stats["deliver_details"] = json!({ "rate": (rate * 10.0).round() / 10.0 });
        stats
    }

    pub fn to_json(&self) -> Value {
        let mut fields = self.depths();
        fields["message_stats"] = self.message_stats();
        fields
    }

    /// The number at a path of [`Self::to_json`], such as `message_stats.publish_details.rate`.
    pub fn number(&self, path: &str) -> Option<f64> {
        let (table, path): (&[_], _) =
            path.strip_prefix("message_stats.").map_or((&DEPTHS, path), |path| (&MESSAGE_STATS, path));
        let rate = path.strip_suffix("_details.rate");
        let figure = table.iter().find(|entry| entry.0 == rate.unwrap_or(path))?.1;
        Some(if rate.is_some() { self.rate(figure) } else { self.count(figure) as f64 })
    }
}
