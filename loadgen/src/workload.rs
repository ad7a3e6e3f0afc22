//! The options that describe a load.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{ArgAction, Parser, ValueEnum, value_parser};
use humantime::parse_duration;
use serde::{Serialize, Serializer};

const BODY_BYTES_MAX: u64 = 512 << 20;
const IN_FLIGHT_DEFAULT: u64 = 20_000;
const BACKLOG_CONFIRMS_DEFAULT: u64 = 10_000;

#[derive(Clone, Parser, Serialize)]
#[command(args_override_self = true, no_binary_name = true, about = None, long_about = None)]
pub struct Workload {
    /// How long to measure
    #[arg(long, default_value = "3s", value_parser = parse_duration, help_heading = "Length")]
    #[serde(rename = "duration_seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// How long to run before measuring
    #[arg(long, default_value = "500ms", value_parser = parse_duration, help_heading = "Length")]
    #[serde(rename = "warmup_seconds", serialize_with = "seconds")]
    pub warmup: Duration,
    /// Send this many messages and measure them all, in place of --duration and --warmup
    #[arg(long, value_parser = value_parser!(u64).range(1..1 << 40), help_heading = "Length")]
    pub messages: Option<u64>,
    /// Fill the queues with all --messages first, then drain them
    #[arg(long, help_heading = "Length")]
    pub backlog: bool,
    /// How long the broker may make no progress before the run ends
    #[arg(long, default_value = "10s", value_parser = parse_duration, help_heading = "Length")]
    #[serde(rename = "patience_seconds", serialize_with = "seconds")]
    pub patience: Duration,
    /// Give up if setting up and running take longer than this
    #[arg(long, value_parser = parse_duration, help_heading = "Length")]
    #[serde(skip)]
    pub time_limit: Option<Duration>,

    /// Bytes in each body, such as 256 or 64KiB
    #[arg(long, default_value = "16", value_parser = body_size, help_heading = "Messages")]
    pub size: usize,
    /// Publish with delivery mode 2
    #[arg(long, help_heading = "Messages")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub persistent: bool,
    /// Mix this many priorities, and declare classic queues with as many levels
    #[arg(long, default_value = "1", value_parser = value_parser!(u32).range(1..=256), help_heading = "Messages")]
    pub priorities: u32,
    /// Set the properties that applications do: content type and encoding, correlation id, timestamp, type, app id
    #[arg(long, help_heading = "Messages")]
    pub properties: bool,
    /// Add this many headers, of mixed types
    #[arg(long, default_value = "0", value_parser = value_parser!(u32).range(..=1000), help_heading = "Messages")]
    pub headers: u32,
    /// Give each message a time to live: 5s, or a mix such as 100ms..2s
    #[arg(long, value_name = "TIMES", conflicts_with = "delay", help_heading = "Messages")]
    pub expiration: Option<Times>,
    /// Have the broker hold each message back, and report lateness: 5s, or a mix such as 100ms..2s
    #[arg(long, value_name = "TIMES", help_heading = "Messages")]
    pub delay: Option<Times>,
    /// How --delay is done
    #[arg(long, default_value = "exchange", requires = "delay", help_heading = "Messages")]
    pub delay_by: DelayBy,
    /// Publish each message twice under one id, to queues that must drop the second
    #[arg(long, conflicts_with_all = ["confirms", "backlog", "delay"], help_heading = "Messages")]
    pub deduplicate: bool,

    #[arg(long, default_value = "1", value_parser = count(1), help_heading = "Clients")]
    /// Publishing channels
    pub publishers: u32,
    /// Consuming channels, dealt out over the queues; 0 only publishes [default: one for each queue]
    #[arg(long, value_parser = count(0), help_heading = "Clients")]
    pub consumers: Option<u32>,
    /// Channels on each connection
    #[arg(long, default_value = "1", value_parser = value_parser!(u16).range(1..), help_heading = "Clients")]
    pub channels: u16,
    /// Messages per second from all publishers together [default: as many as the broker takes]
    #[arg(long, value_parser = value_parser!(u64).range(1..=1_000_000_000), help_heading = "Clients")]
    pub rate: Option<u64>,
    /// The most messages published but not yet received [default: 20000; no limit with --delay]
    #[arg(long, value_parser = value_parser!(u64).range(1..1 << 40), help_heading = "Clients")]
    pub in_flight: Option<u64>,
    /// Use confirms, with at most this many awaited by each publisher [default: none; 10000 with --backlog]
    #[arg(long, value_parser = value_parser!(u64).range(1..1 << 40), help_heading = "Clients")]
    pub confirms: Option<u64>,
    /// Publish in transactions of this many messages
    #[arg(long, value_parser = value_parser!(u64).range(1..1 << 40), help_heading = "Clients")]
    pub transaction: Option<u64>,
    /// Each consumer's prefetch; 0 is no limit
    #[arg(long, default_value = "0", help_heading = "Clients")]
    pub prefetch: u16,
    /// Send one ack for this many deliveries [default: no-ack; 1 with --prefetch]
    #[arg(long, value_parser = count(1), help_heading = "Clients")]
    pub ack_every: Option<u32>,
    /// Ack each delivery of an --ack-every batch by itself, in random order
    #[arg(long, requires = "ack_every", help_heading = "Clients")]
    pub shuffle_acks: bool,
    /// Consumers poll with basic.get, one request at a time
    #[arg(long, conflicts_with = "prefetch", help_heading = "Clients")]
    pub get: bool,
    /// Consumers reject each message once, and it counts when it has come back
    #[arg(long, value_name = "HOW", conflicts_with = "delay", help_heading = "Clients")]
    pub reject: Option<Rejection>,
    /// Meanwhile this many other publishers each flood a queue of their own with 1 KiB messages
    #[arg(long, value_name = "PUBLISHERS", value_parser = value_parser!(u32).range(1..=1000))]
    #[arg(requires = "rate", conflicts_with = "messages", help_heading = "Clients")]
    pub flood: Option<u32>,
    /// Consumers answer through direct reply-to, and a message counts when its answer is back
    #[arg(long, help_heading = "Clients")]
    pub rpc: bool,

    /// Queues to make, all durable
    #[arg(long, default_value = "1", value_parser = count(1), help_heading = "Topology")]
    pub queues: u32,
    /// Every consumer of a stream reads all of it
    #[arg(long, default_value = "classic", help_heading = "Topology")]
    pub queue_type: QueueType,
    /// An argument for each queue, such as x-message-ttl=60000; may be repeated
    #[arg(long = "queue-argument", value_name = "NAME=VALUE", value_parser = pair, help_heading = "Topology")]
    pub queue_arguments: Vec<(String, String)>,
    /// The type of exchange to publish to
    #[arg(long, default_value = "default", help_heading = "Topology")]
    pub exchange: ExchangeType,
    /// Bindings of a direct, topic or headers exchange, dealt out over the queues [default: one for each queue]
    #[arg(long, value_parser = count(1), help_heading = "Topology")]
    pub bindings: Option<u32>,
    /// Routing keys to rotate through on a topic, fanout or consistent-hash exchange
    #[arg(long, value_parser = count(1), help_heading = "Topology")]
    pub keys: Option<u32>,
    /// Pass each message through this many topic exchanges ahead of the --exchange
    #[arg(long, default_value = "0", value_parser = value_parser!(u32).range(..=1000))]
    #[arg(conflicts_with = "delay", help_heading = "Topology")]
    pub chain: u32,
    /// Leave the queues and exchanges on the broker
    #[arg(long, help_heading = "Topology")]
    pub keep: bool,

    /// In place of messages, count how often these are made and removed, while the clients above stand idle
    #[arg(long, value_name = "WHAT", conflicts_with_all = MESSAGE_OPTIONS, help_heading = "Churn")]
    pub churn: Option<Churn>,
    /// How many connections do so at once
    #[arg(long, default_value = "16", value_parser = count(1), requires = "churn", help_heading = "Churn")]
    pub churners: u32,
}

/// The options that mean nothing unless messages are sent.
const MESSAGE_OPTIONS: [&str; 18] = [
    "messages",
    "backlog",
    "size",
    "persistent",
    "properties",
    "headers",
    "expiration",
    "delay",
    "deduplicate",
    "rate",
    "in_flight",
    "confirms",
    "transaction",
    "ack_every",
    "get",
    "reject",
    "rpc",
    "keys",
];

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Churn {
    /// Connect, log in, open a channel and close
    Connections,
    /// Open and close a channel
    Channels,
    /// Declare and delete an exclusive queue that the broker names
    Queues,
    /// Bind such a queue to the --exchange with a new key, and unbind it
    Bindings,
    /// All --churners connect at the same moment, open a channel and stay until the last has one
    Arrivals,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rejection {
    /// It must come back marked as redelivered
    Requeue,
    /// The queue dead-letters to itself, and it must come back with x-death
    DeadLetter,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ExchangeType {
    Default,
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueType {
    Classic,
    Quorum,
    Stream,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DelayBy {
    /// An x-delayed-message exchange
    Exchange,
    /// The expiration property, in a queue that dead-letters to the consumed ones
    Ttl,
}

/// One time, or a range to mix times from.
#[derive(Clone, Copy, Serialize)]
pub struct Times {
    pub least_ms: u64,
    pub most_ms: u64,
}

impl FromStr for Times {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let milliseconds = |text| -> Result<u64> {
            let time = parse_duration(text)?;
            ensure!(time.subsec_nanos() % 1_000_000 == 0, "AMQP counts whole milliseconds");
            ensure!(time.as_secs() <= 100 * 365 * 86_400, "the limit is 100 years");
            Ok(time.as_millis() as u64)
        };
        let (least, most) = text.split_once("..").unwrap_or((text, text));
        let times = Self { least_ms: milliseconds(least)?, most_ms: milliseconds(most)? };
        ensure!(times.least_ms <= times.most_ms, "the shorter time comes first");
        Ok(times)
    }
}

fn count(least: i64) -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(least..=10_000_000)
}

fn body_size(text: &str) -> Result<usize> {
    let size = text.parse::<ByteSize>().map_err(anyhow::Error::msg)?.as_u64();
    ensure!(size <= BODY_BYTES_MAX, "the limit is {}", ByteSize(BODY_BYTES_MAX));
    Ok(size as usize)
}

pub fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected a name, '=' and a value")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

impl Workload {
    /// From options as they are typed. A later one replaces an earlier one.
    pub fn from_options(options: &str) -> Result<Self> {
        Ok(Self::try_parse_from(options.split_whitespace())?)
    }

    pub fn consumers(&self) -> u32 {
        self.consumers.unwrap_or(self.queues)
    }

    pub fn bindings(&self) -> u32 {
        self.bindings.unwrap_or(self.queues)
    }

    pub fn keys(&self) -> u32 {
        self.keys.unwrap_or(match self.exchange {
            ExchangeType::Fanout => 1,
            ExchangeType::ConsistentHash => self.queues.saturating_mul(100).min(1_000_000),
            _ => self.bindings(),
        })
    }

    pub fn ack_every(&self) -> Option<u32> {
        self.ack_every.or((self.prefetch > 0).then_some(1))
    }

    pub fn confirms(&self) -> Option<u64> {
        self.confirms.or((self.backlog && self.transaction.is_none()).then_some(BACKLOG_CONFIRMS_DEFAULT))
    }

    /// Each publisher's share of the messages in flight.
    pub fn window(&self) -> Option<u64> {
        let limited = self.consumers() > 0 && !self.backlog && self.delay.is_none();
        let in_flight = self.in_flight.or(limited.then_some(IN_FLIGHT_DEFAULT))?;
        Some(in_flight / u64::from(self.publishers))
    }

    /// How many queues each message reaches.
    pub fn fanout(&self) -> u32 {
        if self.exchange == ExchangeType::Fanout { self.queues } else { 1 }
    }

    /// How many times each message is to be delivered.
    pub fn copies(&self) -> u32 {
        match self.queue_type {
            QueueType::Stream => self.fanout() * (self.consumers() / self.queues).max(1),
            _ => self.fanout(),
        }
    }

    /// How far into the run the broker may begin to drop messages because it was asked to.
    pub fn drops_after(&self) -> Option<Duration> {
        let by_argument = self.queue_arguments.iter().filter_map(|(name, value)| match name.as_str() {
            "x-message-ttl" => value.parse().ok(),
            "x-max-length" | "x-max-length-bytes" | "x-max-age" => Some(0),
            _ => None,
        });
        by_argument.chain(self.expiration.map(|times| times.least_ms)).min().map(Duration::from_millis)
    }

    /// Refuses options that contradict each other, or that would have no effect.
    pub fn check(&self) -> Result<()> {
        use ExchangeType::{ConsistentHash, Direct, Fanout, Headers, Topic};
        let consumers = self.consumers();
        let stream = self.queue_type == QueueType::Stream;
        ensure!(
            !self.duration.is_zero() && !self.patience.is_zero(),
            "--duration and --patience cannot be 0"
        );
        ensure!(!self.backlog || self.messages.is_some(), "--backlog needs --messages");
        ensure!(consumers == 0 || consumers >= self.queues, "--consumers must be 0, or at least --queues");
        ensure!(
            self.in_flight.is_none() || (consumers > 0 && !self.backlog),
            "--in-flight needs consumers that run while messages are published"
        );
        ensure!(self.window() != Some(0), "--in-flight must be at least --publishers");
        ensure!(
            self.confirms.is_none() || self.transaction.is_none(),
            "a channel cannot have both --confirms and --transaction"
        );
        ensure!(
            self.transaction.zip(self.window()).is_none_or(|(size, window)| size <= window),
            "--in-flight must allow each publisher a whole --transaction"
        );
        ensure!(
            self.prefetch == 0 || self.ack_every() <= Some(self.prefetch.into()),
            "--ack-every cannot be more than --prefetch"
        );
        ensure!(!stream || self.prefetch > 0, "a stream's consumers need --prefetch");
        ensure!(
            !stream || consumers.is_multiple_of(self.queues),
            "with streams, --consumers must be a multiple of --queues"
        );
        ensure!(
            !self.rpc || (self.copies() == 1 && consumers > 0 && !self.backlog),
            "--rpc needs each request to reach one running consumer"
        );
        ensure!(
            self.reject.is_none() || (self.copies() == 1 && !stream && self.ack_every().is_some()),
            "--reject needs each message to reach one queue, not a stream, and --prefetch or --ack-every"
        );
        ensure!(
            consumers > 0 || !(self.get || self.shuffle_acks || self.reject.is_some()),
            "--get, --shuffle-acks and --reject need consumers"
        );
        ensure!(self.chain == 0 || self.exchange != ExchangeType::Default, "--chain needs an --exchange");
        ensure!(
            self.churn != Some(Churn::Bindings) || matches!(self.exchange, Direct | Topic),
            "--churn bindings needs --exchange direct or topic"
        );
        ensure!(
            self.bindings.is_none() || matches!(self.exchange, Direct | Topic | Headers),
            "--bindings needs --exchange direct, topic or headers"
        );
        ensure!(self.bindings() >= self.queues, "--bindings must be at least --queues");
        ensure!(
            self.keys.is_none() || matches!(self.exchange, Topic | Fanout | ConsistentHash),
            "--keys needs --exchange topic, fanout or consistent-hash; others have a key for each binding"
        );
        ensure!(
            u64::from(self.publishers) * u64::from(self.copies()) <= 10_000_000,
            "--publishers times the copies of each message is limited to 10 million"
        );
        Ok(())
    }
}
