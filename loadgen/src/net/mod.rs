//! The client's side of an AMQP connection.

mod endpoint;
mod link;
mod transport;

pub use endpoint::Endpoint;
pub use link::{Broker, Link, refuse_closing};
