//! The commands for the messages inside the broker.

mod change;
mod explain;
mod settings;
mod show;

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Map, Value, json};

use self::change::{Extent, Verb};
pub use self::explain::Explain;
use self::show::Showing;
use super::{Field, Outcome, Session, field};

#[derive(Subcommand)]
pub enum QueueTool {
    /// Show waiting messages without taking or changing them
    Peek {
        queue: String,
        /// Pass over this many messages first
        #[arg(long, value_name = "N", default_value_t = 0)]
        offset: u64,
        #[command(flatten)]
        showing: Showing,
        #[command(flatten)]
        filter: Filter,
    },
    /// Send dead letters back to the queue in which each first died
    Replay {
        queue: String,
        #[command(flatten)]
        extent: Extent,
        #[command(flatten)]
        filter: Filter,
    },
    /// Move waiting messages to another queue
    Move {
        from: String,
        to: String,
        #[command(flatten)]
        extent: Extent,
        #[command(flatten)]
        filter: Filter,
    },
    /// Show the settings in force, where each comes from, and the oldest message's age
    Settings { queue: String },
    /// Change a live queue's limits, TTL, dead-letter and retry arguments
    Set {
        queue: String,
        /// Such as x-max-length=1000; the value null removes one
        #[arg(value_name = "NAME=VALUE", value_parser = field, required = true)]
        arguments: Vec<Field>,
        /// Only show the settings that would result
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Subcommand)]
pub enum DelayedCommand {
    /// Show pending messages, soonest first
    List {
        exchange: String,
        #[command(flatten)]
        showing: Showing,
        #[command(flatten)]
        filter: Filter,
    },
    /// Discard pending messages: all of them, unless some are chosen
    Cancel(Delays),
    /// Send pending messages on now: all of them, unless some are chosen
    Release(Delays),
}

#[derive(Args)]
pub struct Delays {
    exchange: String,
    #[command(flatten)]
    extent: Extent,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Args)]
pub struct Filter {
    /// Only those with this message id
    #[arg(long, value_name = "ID", help_heading = "Filters")]
    message_id: Option<String>,
    /// Only those with this routing key
    #[arg(long, value_name = "KEY", help_heading = "Filters")]
    routing_key: Option<String>,
    /// Only those that have this header, with this value if one is given
    #[arg(long = "header", value_name = "NAME[=VALUE]", help_heading = "Filters")]
    headers: Vec<String>,
    /// Only those whose body contains this text
    #[arg(long, value_name = "TEXT", help_heading = "Filters")]
    body: Option<String>,
}

impl Filter {
    /// The start of a request.
    fn request(&self) -> Outcome<Value> {
        let mut headers = Map::new();
        for header in &self.headers {
            let (name, value) =
                header.split_once('=').map_or((&**header, None), |(name, value)| (name, Some(value)));
            if headers.insert(name.into(), json!(value)).is_some() {
                return Err(format!("--header names '{name}' twice").into());
            }
        }
        let Self { message_id, routing_key, body, .. } = self;
        Ok(
            json!({ "filter": { "headers": headers, "routing_key": routing_key, "message_id": message_id, "body": body } }),
        )
    }
}

impl QueueTool {
    pub(in crate::cli::manage) fn run(self, session: &Session) -> Outcome {
        let route = |queue: &str, tool: &str| format!("{}/{tool}", session.item("queues", queue));
        match self {
            Self::Peek { queue, offset, showing, filter } => {
                let mut request = filter.request()?;
                request["offset"] = offset.into();
                showing.run(session, &route(&queue, "peek"), request, "expires")
            }
            Self::Replay { queue, extent, filter } => {
                extent.run(session, &route(&queue, "replay"), filter.request()?, Verb("replay", "Replayed"))
            }
            Self::Move { from, to, extent, filter } => {
                let mut request = filter.request()?;
                request["to"] = to.into();
                extent.run(session, &route(&from, "move"), request, Verb("move", "Moved"))
            }
            Self::Settings { queue } => settings::show(session, &route(&queue, "settings")),
            Self::Set { queue, arguments, dry_run } => {
                settings::set(session, &route(&queue, "settings"), arguments, dry_run)
            }
        }
    }
}

impl DelayedCommand {
    pub(in crate::cli::manage) fn run(self, session: &Session) -> Outcome {
        let route =
            |exchange: &str, tool: &str| format!("{}/delayed/{tool}", session.item("exchanges", exchange));
        let (Delays { exchange, extent, filter }, verb) = match self {
            Self::List { exchange, showing, filter } => {
                return showing.run(session, &route(&exchange, "list"), filter.request()?, "due");
            }
            Self::Cancel(delays) => (delays, Verb("cancel", "Cancelled")),
            Self::Release(delays) => (delays, Verb("release", "Released")),
        };
        let (route, mut request) = (route(&exchange, verb.0), filter.request()?);
        request["message_id"] = json!(filter.message_id);
        request["all"] = filter.message_id.is_none().into();
        if !extent.dry_run && (verb.0 == "cancel" || filter.message_id.is_none()) {
            session.confirm(|| {
                let count = extent.rehearse(session, &route, request.clone())?;
                Ok(format!("Really {} {} delayed by '{exchange}'", verb.0, messages(count)))
            })?;
        }
        extent.run(session, &route, request, verb)
    }
}

/// Repeats a request with each reply's cursor, until `limit` messages are dealt with or there are no more.
/// `prepare` sets a step's size from what is left, and `take` says how many its reply dealt with.
fn in_steps(
    session: &Session,
    route: &str,
    mut request: Value,
    mut limit: u64,
    mut prepare: impl FnMut(&mut Value, u64),
    mut take: impl FnMut(&Value, &ProgressBar) -> Outcome<u64>,
) -> Outcome {
    let style = ProgressStyle::with_template("{bar:30} {human_pos} of {human_len} examined{msg}")?;
    // It is drawn only on a terminal, and only from the second step on.
    let progress = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let mut examined = request["offset"].as_u64().unwrap_or(0);
    loop {
        prepare(&mut request, limit);
        let mut reply = session.api.post(route, &request)?;
        limit = limit.saturating_sub(take(&reply, &progress)?);
        request["cursor"] = reply["cursor"].take();
        if limit == 0 || request["cursor"].is_null() {
            return Ok(());
        }
        examined += number(&reply["examined"]);
        progress.set_length(number(&reply["total"]));
        progress.set_position(examined);
    }
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// To the millisecond if it is short, and else to the second.
fn duration(ms: u64) -> String {
    let rounded = if ms < 10_000 { ms } else { ms - ms % 1000 };
    humantime::format_duration(std::time::Duration::from_millis(rounded)).to_string()
}
