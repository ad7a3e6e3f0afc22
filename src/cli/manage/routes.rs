//! `leveret exchange` and `leveret binding`.

use std::io::{self, Read};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{Args, Subcommand};
use serde_json::json;

use super::output::Column;
use super::tools::Explain;
use super::{Field, Outcome, Session, field, object, path};
use crate::topology::spell_exchange;

const EXCHANGES: &[Column] = &[
    ("vhost", "/vhost"),
    ("name", "/name"),
    ("type", "/type"),
    ("durable", "/durable"),
    ("internal", "/internal"),
    ("arguments", "/arguments"),
];
const BINDINGS: &[Column] = &[
    ("vhost", "/vhost"),
    ("source", "/source"),
    ("to", "/destination_type"),
    ("destination", "/destination"),
    ("key", "/routing_key"),
    ("arguments", "/arguments"),
];

#[derive(Subcommand)]
pub enum ExchangeCommand {
    /// List exchanges
    List,
    /// Show all that is known of an exchange
    Show { exchange: String },
    /// Make a durable exchange, unless it exists with these settings
    Declare {
        exchange: String,
        /// Arguments, such as alternate-exchange=unrouted
        #[arg(value_name = "NAME=VALUE", value_parser = field)]
        arguments: Vec<Field>,
        /// direct, fanout, topic, headers, x-consistent-hash or x-delayed-message
        #[arg(long = "type", value_name = "TYPE", default_value = "direct")]
        kind: String,
        /// Let it vanish at a restart
        #[arg(long)]
        transient: bool,
        /// Delete it when its last binding goes
        #[arg(long)]
        auto_delete: bool,
        /// Let only other exchanges route to it
        #[arg(long)]
        internal: bool,
    },
    /// Delete an exchange and its bindings
    Delete {
        exchange: String,
        /// Only if it has no bindings
        #[arg(long)]
        if_unused: bool,
    },
    /// Publish one persistent message, and fail if it reaches no queue
    Publish {
        /// '' is the default exchange, whose keys are the queues' names
        exchange: String,
        key: String,
        /// [default: standard input]
        body: Option<String>,
        #[arg(long = "header", value_name = "NAME=VALUE", value_parser = field)]
        headers: Vec<Field>,
    },
    /// Show where a message would go, through which bindings, or why nowhere
    Explain(Explain),
}

#[derive(Subcommand)]
pub enum BindingCommand {
    /// List bindings
    List,
    /// Bind a queue or exchange to an exchange
    Add(Binding),
    /// Delete the binding that has this key and these arguments
    Delete(Binding),
}

#[derive(Args)]
pub struct Binding {
    /// An exchange
    source: String,
    /// A queue
    destination: String,
    /// Arguments, such as x-match=all
    #[arg(value_name = "NAME=VALUE", value_parser = field)]
    arguments: Vec<Field>,
    /// The routing key or pattern
    #[arg(long, default_value = "")]
    key: String,
    /// The destination is an exchange
    #[arg(long)]
    to_exchange: bool,
}

impl ExchangeCommand {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let item = |exchange: &str| session.item("exchanges", spell_exchange(exchange));
        match self {
            Self::List => session.list(&session.all("exchanges"), EXCHANGES),
            Self::Explain(explain) => explain.run(session),
            Self::Show { exchange } => session.show(&item(&exchange)),
            Self::Declare { exchange, arguments, kind, transient, auto_delete, internal } => {
                let body = json!({
                    "type": kind, "durable": !transient, "auto_delete": auto_delete, "internal": internal,
                    "arguments": object(arguments),
                });
                session.api.put(&item(&exchange), &body)?;
                session.done(format!("Declared exchange '{exchange}'"))
            }
            Self::Delete { exchange, if_unused } => {
                session.confirm(|| {
                    Ok(format!("Delete '{exchange}' with its bindings and any delayed messages"))
                })?;
                session.api.delete(&format!("{}?if-unused={if_unused}", item(&exchange)))?;
                session.done(format!("Deleted exchange '{exchange}'"))
            }
            Self::Publish { exchange, key, body, headers } => {
                let mut payload = Vec::new();
                match body {
                    Some(body) => payload = body.into_bytes(),
                    None => drop(io::stdin().read_to_end(&mut payload)?),
                }
                let message = json!({
                    "routing_key": key, "payload": BASE64_STANDARD.encode(payload), "payload_encoding": "base64",
                    "properties": { "delivery_mode": 2, "headers": object(headers) },
                });
                if session.api.post(&format!("{}/publish", item(&exchange)), message)?["routed"] != true {
                    return Err(
                        format!("the key '{key}' leads to no queue, so the message was dropped").into()
                    );
                }
                session.done("Published".into())
            }
        }
    }
}

impl BindingCommand {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let (binding, adding) = match self {
            Self::List => return session.list(&session.all("bindings"), BINDINGS),
            Self::Add(binding) => (binding, true),
            Self::Delete(binding) => (binding, false),
        };
        let Binding { source, destination, arguments, key, to_exchange } = binding;
        let kind = if to_exchange { "e" } else { "q" };
        let between = path(&["bindings", session.vhost(), "e", spell_exchange(&source), kind, &destination]);
        let arguments = object(arguments);
        if adding {
            session.api.post(&between, json!({ "routing_key": key, "arguments": arguments }))?;
            return session.done(format!("Bound '{destination}' to '{source}'"));
        }
        let existing = session.api.get(&between)?;
        let mut existing = existing.as_array().into_iter().flatten();
        let found =
            existing.find(|binding| binding["routing_key"] == key && binding["arguments"] == arguments);
        let id = found.and_then(|binding| binding["properties_key"].as_str());
        let id =
            id.ok_or("there is no binding with that key and those arguments; see `leveret binding list`")?;
        session.api.delete(&(between + &path(&[id])))?;
        session.done(format!("Unbound '{destination}' from '{source}'"))
    }
}
