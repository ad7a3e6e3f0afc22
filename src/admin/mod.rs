//! RabbitMQ's management API, Prometheus metrics and the console. `routes` lists every path and who may call it.
//!
//! A request goes from `router`, or from `console`, through `dispatch` to its handler.

mod api;
mod body;
mod call;
mod console;
mod definitions;
mod dispatch;
mod error;
mod fields;
mod figures;
mod json;
mod listing;
mod login;
mod metrics;
mod router;
mod routes;
mod session;
mod shards;
mod statistics;
mod tools;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

pub use definitions::{ImportOptions, export_definitions, import_definitions};
pub use json::typed_value;
pub use router::Listener;
pub use routes::paths;

use self::shards::Shards;
use self::statistics::Ledger;
use crate::client::LoginGuard;
use crate::control::Handle;
use crate::engine::Envelope;
use crate::shard::{Mailboxes, Tls};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The RabbitMQ that we are compatible with. Tools choose their requests by it.
const RABBITMQ_VERSION: &str = "4.2.5";
const NODE: &str = "leveret@localhost";

/// What only the code that started the broker knows.
pub struct About {
    /// With RabbitMQ's protocol names: `amqp`, `amqp/ssl`, `http`, `https` and `http/prometheus`.
    pub listeners: Vec<(&'static str, SocketAddr)>,
    /// By port.
    pub tls: Vec<(u16, Arc<Tls>)>,
    pub metrics: MetricsOptions,
}

#[derive(Clone, Debug)]
pub struct MetricsOptions {
    /// Stands for `/metrics` on the Prometheus port.
    pub path: String,
    /// Whether `/metrics` gives each object's figures instead of their sums.
    pub per_object: bool,
}

impl Default for MetricsOptions {
    fn default() -> Self {
        Self { path: routes::METRICS.into(), per_object: false }
    }
}

#[derive(Clone)]
pub struct Admin(Arc<State>);

struct State {
    control: Handle,
    shards: Shards,
    ledger: Ledger,
    logins: LoginGuard,
    sessions: console::Sessions,
    histories: console::Histories,
    about: About,
    started: Instant,
}

impl Admin {
    pub fn new(control: Handle, mailboxes: Mailboxes<Envelope>, about: About) -> Self {
        let (shards, started) = (Shards::new(mailboxes), Instant::now());
        Self(Arc::new(State {
            control,
            shards,
            ledger: Ledger::default(),
            logins: LoginGuard::default(),
            sessions: Default::default(),
            histories: Default::default(),
            about,
            started,
        }))
    }

    /// A TCP listener must give each request a `ConnectInfo<SocketAddr>`, or it counts as remote.
    pub fn router(&self, listener: Listener) -> axum::Router {
        router::build(self.0.clone(), listener)
    }

    /// Keeps the API's rates up to date, and sleeps while nothing moves. Never returns.
    pub async fn sample_rates(self) {
        let State { control, shards, ledger, histories, .. } = &*self.0;
        loop {
            control.traffic().await;
            ledger.follow_activity(shards, control, |figures| drop(histories.record_broker(figures))).await;
        }
    }
}
