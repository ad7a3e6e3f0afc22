//! Connection and channel state machines: bytes and events in, commands and bytes out.

mod assembly;
mod channel;
mod channel_count;
mod closing;
mod confirms;
mod connection;
mod consume;
mod consumer_arguments;
mod context;
mod declare;
mod deliver;
mod events;
mod flow;
mod handshake;
mod held;
mod input;
mod keepalive;
mod lifecycle;
mod logins;
mod output;
mod prefetch;
mod publish;
mod reply_to;
mod route;
mod session;
mod settings;
mod settle;
mod status;
mod transaction;

pub use connection::Connection;
pub use context::{Alarm, Context};
pub use logins::LoginGuard;
pub use output::drop_spare_outputs;
pub use session::Identity;
pub use settings::{Mechanism, Peer, Settings};
pub use status::{ChannelCounters, ChannelStatus, ClientCounters, ConnectionStatus, ConsumerStatus};
