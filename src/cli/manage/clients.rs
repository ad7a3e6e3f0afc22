//! `leveret connection`.

use clap::Subcommand;
use hyper::Method;

use super::output::Column;
use super::{Outcome, Session, path};

const CONNECTIONS: &[Column] = &[
    ("name", "/name"),
    ("vhost", "/vhost"),
    ("user", "/user"),
    ("state", "/state"),
    ("channels", "/channels"),
    ("tls", "/ssl"),
    ("label", "/client_properties/connection_name"),
];
const CHANNELS: &[Column] = &[
    ("name", "/name"),
    ("vhost", "/vhost"),
    ("user", "/user"),
    ("consumers", "/consumer_count"),
    ("prefetch", "/prefetch_count"),
    ("unacked", "/messages_unacknowledged"),
];
const CONSUMERS: &[Column] = &[
    ("vhost", "/queue/vhost"),
    ("queue", "/queue/name"),
    ("tag", "/consumer_tag"),
    ("channel", "/channel_details/name"),
    ("acks", "/ack_required"),
    ("prefetch", "/prefetch_count"),
    ("active", "/active"),
];

#[derive(Subcommand)]
pub enum Command {
    /// List connections
    List,
    /// Show all that is known of a connection
    Show { connection: String },
    /// List the connections' channels
    Channels,
    /// List the connections' consumers
    Consumers,
    /// Close a connection. Its unacknowledged messages return to their queues
    Close {
        /// Its name, as the list shows it
        connection: String,
        /// What the client is told
        #[arg(long)]
        reason: Option<String>,
    },
}

impl Command {
    pub(super) fn run(self, session: &Session) -> Outcome {
        match self {
            Self::List => session.list(&session.all_under_vhost("connections"), CONNECTIONS),
            Self::Show { connection } => session.show(&path(&["connections", &connection])),
            Self::Channels => session.list(&session.all_under_vhost("channels"), CHANNELS),
            Self::Consumers => session.list(&session.all("consumers"), CONSUMERS),
            Self::Close { connection, reason } => {
                let path = path(&["connections", &connection]);
                session.api.call(Method::DELETE, &path, String::new(), reason.as_deref())?;
                session.done(format!("Closed connection '{connection}'"))
            }
        }
    }
}
