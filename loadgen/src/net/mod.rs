//! The client's side of an AMQP connection.

mod endpoint;
mod link;
mod transport;

pub use endpoint::{Endpoint, Url};
pub use link::{Broker, GOODBYE, Link, refuse_closing};
