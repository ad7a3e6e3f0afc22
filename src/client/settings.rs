//! What the operator decides for all connections, and what the socket says about one.

use std::net::SocketAddr;
use std::sync::Arc;

use super::LoginGuard;
use super::channel_count::ChannelCounts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    AmqPlain,
    /// The name in the client's certificate.
    External,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::AmqPlain => "AMQPLAIN",
            Self::External => "EXTERNAL",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub heartbeat_seconds: u16,
    pub channel_max: u16,
    pub frame_max: u32,
    pub handshake_timeout_ms: u64,
    pub max_message_size: u64,
    pub consumer_timeout_ms: Option<u64>,
    pub mechanisms: Vec<Mechanism>,
    pub logins: Arc<LoginGuard>,
    pub channel_counts: Arc<ChannelCounts>,
}

/// RabbitMQ's defaults.
impl Default for Settings {
    fn default() -> Self {
        Self {
            heartbeat_seconds: 60,
            channel_max: 2047,
            frame_max: 128 * 1024,
            handshake_timeout_ms: 10_000,
            max_message_size: 16 << 20,
            consumer_timeout_ms: Some(30 * 60 * 1000),
            mechanisms: vec![Mechanism::Plain, Mechanism::AmqPlain],
            logins: Arc::default(),
            channel_counts: Arc::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub tls: bool,
    pub certificate_name: Option<String>,
}
