//! What each message is. All of it follows from the stamp that it carries, so a receiver can check it.

use anyhow::{Result, ensure};
use leveret::amqp::{FRAME_OVERHEAD, Properties, Publish, TableWriter, Value, write_content};

use super::topology::{ROUTE_HEADER, Topology};
use crate::workload::{DelayBy, ExchangeType, Workload};

pub const REPLY_TO: &str = "amq.rabbitmq.reply-to";
const STAMP_BYTES: usize = 16;
/// A body after its stamp is a slice of random bytes, starting at one of this many places.
const BODY_STARTS: usize = 256;
/// How many different times a range of them is mixed from.
const TIME_STEPS: u64 = 4096;
const VARIANTS_MAX: u64 = 2_000_000;
/// Keeps the place of a message id that is the stamp in hexadecimal.
const BLANK_ID: [u8; 2 * STAMP_BYTES] = [b'#'; _];
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub publisher: u32,
    pub sequence: u64,
    /// When the message was due. Only its low 48 bits travel.
    pub time_ns: u64,
}

impl Stamp {
    /// 24 bits of publisher, 40 of sequence, 48 of time and 16 of checksum.
    #[inline]
    fn to_bits(self) -> u128 {
        let (identity, time) = (u64::from(self.publisher) << 40 | self.sequence, self.time_ns << 16);
        let checksum = (identity.wrapping_mul(GOLDEN_RATIO) ^ !time).wrapping_mul(GOLDEN_RATIO) >> 48;
        u128::from(identity) << 64 | u128::from(time | checksum)
    }

    #[inline]
    fn from_bits(bits: u128) -> Option<Self> {
        let stamp = Self {
            publisher: (bits >> 104) as u32,
            sequence: (bits >> 64) as u64 & ((1 << 40) - 1),
            time_ns: bits as u64 >> 16,
        };
        (stamp.to_bits() == bits).then_some(stamp)
    }

    /// Negative if `now_ns` is earlier. It is right for up to 39 hours either way.
    #[inline]
    pub fn age_ns(self, now_ns: u64) -> i64 {
        (now_ns.wrapping_sub(self.time_ns) << 16) as i64 >> 16
    }
}

struct Route {
    key: Box<[u8]>,
    destination: Option<u32>,
}

/// One of the sets of properties that messages are published with.
struct Variant {
    properties: Box<[u8]>,
    /// Where in them the message id is, if there is one.
    id_start: Option<usize>,
    priority: u8,
    delay_ns: u64,
}

impl Variant {
    /// Whether these are its properties byte for byte, but for the id.
    #[inline]
    fn is_exactly(&self, properties: &[u8]) -> bool {
        let Some(start) = self.id_start else { return *properties == *self.properties };
        properties.starts_with(&self.properties[..start])
            && properties.get(start + BLANK_ID.len()..) == Some(&self.properties[start + BLANK_ID.len()..])
    }
}

/// A message that arrived whole.
pub struct Arrival {
    pub stamp: Stamp,
    pub destination: Option<u32>,
    pub priority: u8,
    pub delay_ns: u64,
}

pub struct Script {
    exchange: String,
    routes: Vec<Route>,
    variants: Vec<Variant>,
    /// How many variants each route has to itself (for a headers exchange), or 0 if the routes share them.
    variants_by_route: usize,
    mix: u64,
    noise: Vec<u8>,
    size: usize,
    twice: bool,
    publishers: u64,
}

impl Script {
    pub fn new(workload: &Workload, topology: &Topology) -> Result<Self> {
        let times = workload.delay.or(workload.expiration);
        let spread_ms = times.map_or(0, |times| times.most_ms - times.least_ms);
        let steps = (spread_ms + 1).min(TIME_STEPS);
        let mix = steps * u64::from(workload.priorities);
        let by_header = workload.exchange == ExchangeType::Headers;
        let sets = if by_header { workload.keys() } else { 1 };
        ensure!(
            mix * u64::from(sets) <= VARIANTS_MAX,
            "priorities, times and header bindings make more than {VARIANTS_MAX} combinations"
        );
        let mut variants = Vec::new();
        for route in 0..sets {
            for index in 0..mix {
                let time_ms =
                    times.map(|times| times.least_ms + index % steps * spread_ms / (steps - 1).max(1));
                variants.push(variant(workload, by_header.then_some(route), (index / steps) as u8, time_ms));
            }
        }
        let mut noise = vec![0; workload.size + BODY_STARTS];
        fastrand::fill(&mut noise);
        let route = |key| Route {
            key: topology.key(key).into_bytes().into(),
            destination: topology.destination(key),
        };
        Ok(Self {
            exchange: topology.entrance(),
            routes: (0..workload.keys()).map(route).collect(),
            variants,
            variants_by_route: if by_header { mix as usize } else { 0 },
            mix,
            noise,
            size: workload.size,
            twice: workload.deduplicate,
            publishers: workload.publishers.into(),
        })
    }

    /// Publishers take turns through the keys, so with as many publishers as queues each keeps to one.
    #[inline]
    fn plan(&self, stamp: Stamp) -> (&Route, &Variant, &[u8]) {
        let number = stamp.sequence.wrapping_mul(self.publishers) + u64::from(stamp.publisher);
        let route = if self.routes.len() == 1 { 0 } else { (number % self.routes.len() as u64) as usize };
        let scattered = number.wrapping_mul(GOLDEN_RATIO) >> 32;
        let variant = route * self.variants_by_route + ((scattered * self.mix) >> 32) as usize;
        let body = &self.noise[scattered as usize % BODY_STARTS..][..self.size];
        (&self.routes[route], &self.variants[variant], body)
    }

    #[inline]
    pub fn write(&self, stamp: Stamp, channel: u16, frame_max: u32, out: &mut Vec<u8>) {
        let (route, variant, body) = self.plan(stamp);
        let start = out.len();
        Publish { exchange: self.exchange.as_bytes(), routing_key: &route.key, ..Publish::default() }
            .encode(channel, out);
        // Past the seven bytes that start the content header's frame, and its own twelve.
        let properties_start = out.len() + 7 + 12;
        write_content(out, channel, &variant.properties, body, frame_max);
        let bits = stamp.to_bits();
        if let Some(id_start) = variant.id_start {
            let digits = out[properties_start + id_start..][..BLANK_ID.len()].iter_mut().rev();
            for (place, digit) in digits.enumerate() {
                *digit = b"0123456789abcdef"[(bits >> (4 * place)) as usize & 15];
            }
        }
        if self.size >= STAMP_BYTES {
            let body_start = properties_start + variant.properties.len() + FRAME_OVERHEAD;
            out[body_start..][..STAMP_BYTES].copy_from_slice(&bits.to_be_bytes());
        }
        if self.twice {
            out.extend_from_within(start..);
        }
    }

    /// `None` if the message is not as it was published.
    #[inline]
    pub fn check(&self, properties: &[u8], body: &[u8]) -> Option<Arrival> {
        let (bits, unchecked) = match body.split_first_chunk::<STAMP_BYTES>() {
            Some((bits, _)) => (u128::from_be_bytes(*bits), STAMP_BYTES),
            None => (stamp_in_id(properties)?, 0),
        };
        let stamp = Stamp::from_bits(bits).filter(|stamp| u64::from(stamp.publisher) < self.publishers)?;
        let (route, variant, expected) = self.plan(stamp);
        let intact = body.len() == self.size
            && (unchecked == self.size || body[unchecked..] == expected[unchecked..])
            && (variant.is_exactly(properties) || keeps_properties(&variant.properties, properties));
        let Variant { priority, delay_ns, .. } = *variant;
        intact.then_some(Arrival { stamp, destination: route.destination, priority, delay_ns })
    }
}

fn stamp_in_id(properties: &[u8]) -> Option<u128> {
    u128::from_str_radix(str::from_utf8(Properties::decode(properties).ok()?.message_id?).ok()?, 16).ok()
}

/// Brokers add headers, and change `x-delay`, `expiration` and `reply_to`. The rest must arrive as sent.
fn keeps_properties(sent: &[u8], received: &[u8]) -> bool {
    fn fixed(properties: Properties) -> Properties {
        Properties {
            headers: None,
            expiration: None,
            reply_to: None,
            message_id: None,
            // Streams give every message a delivery mode.
            delivery_mode: properties.delivery_mode.filter(|mode| *mode == 2),
            ..properties
        }
    }
    let (sent, Ok(received)) = (Properties::decode_trusted(sent), Properties::decode(received)) else {
        return false;
    };
    let received_headers = received.headers.unwrap_or_default();
    fixed(sent) == fixed(received)
        && sent
            .headers
            .unwrap_or_default()
            .iter()
            .all(|header| header.0 == b"x-delay" || received_headers.iter().any(|other| other == header))
}

fn variant(workload: &Workload, route: Option<u32>, priority: u8, time_ms: Option<u64>) -> Variant {
    let delay_ms = workload.delay.and(time_ms);
    let by_exchange = delay_ms.is_some() && workload.delay_by == DelayBy::Exchange;
    let mut entries = Vec::new();
    let mut headers = TableWriter::new(&mut entries);
    for index in 0..workload.headers {
        let value = match index % 4 {
            0 => "00-4bf92f3577b34da6a3ce929d0e0e4736-01".into(),
            1 => Value::I64(index.into()),
            2 => "eu-west".into(),
            _ => Value::Bool(true),
        };
        headers.insert(format!("header-{index}"), value);
    }
    if let Some(route) = route {
        headers.insert(ROUTE_HEADER, Value::I64(route.into()));
    }
    if let Some(delay_ms) = delay_ms.filter(|_| by_exchange) {
        headers.insert("x-delay", Value::I64(delay_ms as i64));
    }
    let expiration = time_ms.filter(|_| !by_exchange).map(|time_ms| time_ms.to_string());
    let usual = |text: &'static str| workload.properties.then_some(text.as_bytes());
    let mut properties = Vec::new();
    Properties {
        content_type: usual("application/octet-stream"),
        content_encoding: usual("identity"),
        headers: Some(headers.finish()).filter(|headers| !headers.is_empty()),
        delivery_mode: workload.persistent.then_some(2),
        priority: (workload.priorities > 1).then_some(priority),
        correlation_id: usual("7b1e6c0a-52d4-4f0e-9a39-c3f1d8a2e645"),
        // A body that is too short for the stamp leaves it to the id.
        message_id: (workload.size < STAMP_BYTES || workload.deduplicate).then_some(&BLANK_ID),
        reply_to: workload.rpc.then_some(REPLY_TO.as_bytes()),
        expiration: expiration.as_deref().map(str::as_bytes),
        timestamp: workload.properties.then_some(1_700_000_000),
        kind: usual("order.created"),
        app_id: usual(env!("CARGO_PKG_NAME")),
        ..Properties::default()
    }
    .encode(&mut properties);
    let id_start = properties.windows(BLANK_ID.len()).position(|window| window == BLANK_ID);
    Variant { properties: properties.into(), id_start, priority, delay_ns: delay_ms.unwrap_or(0) * 1_000_000 }
}
