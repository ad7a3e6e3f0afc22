//! Prints messages. All of a message is somebody else's text, so none of it reaches the terminal raw.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Args;
use serde_json::Value;

use super::{duration, in_steps, items, number};
use crate::cli::manage::output::{cell, pairs};
use crate::cli::manage::{Outcome, Session, printable};
use crate::cli::print;

const PAGE: u64 = 1000;
const TRUNCATE_FOR_PEOPLE: u32 = 4096;
/// RFC 3339 ends with the year 9999.
const LAST_TIME_MS: u64 = 253_402_300_799_999;

#[derive(Args)]
pub struct Showing {
    /// Show at most this many messages
    #[arg(long, visible_alias = "count", short = 'n', value_name = "N", default_value_t = 10)]
    limit: u64,
    /// Show at most this much of each body [default: 4096, and all of it with --json]
    #[arg(long, value_name = "BYTES")]
    truncate: Option<u32>,
}

impl Showing {
    /// `deadline` is the word for a message's deadline.
    pub(super) fn run(&self, session: &Session, route: &str, mut request: Value, deadline: &str) -> Outcome {
        let json = session.options.json;
        request["truncate"] =
            self.truncate.unwrap_or(if json { u32::MAX } else { TRUNCATE_FOR_PEOPLE }).into();
        let (mut shown, mut total) = (0, 0);
        let prepare = |request: &mut Value, left: u64| request["count"] = left.min(PAGE).into();
        in_steps(session, route, request, self.limit, prepare, |reply, progress| {
            let (messages, mut text) = (items(&reply["messages"]), String::new());
            for message in messages {
                let opening = if shown == 0 { "[" } else { "," };
                text += &if json { format!("{opening}\n{message}") } else { describe(message, deadline) };
                shown += 1;
            }
            total = number(&reply["total"]);
            progress.suspend(|| print(text))?;
            Ok(messages.len() as u64)
        })?;
        print(match shown {
            0 if json => "[]\n".into(),
            _ if json => "\n]\n".into(),
            _ => format!("{shown} shown, of {total} waiting.\n"),
        })
    }
}

fn time(ms: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(ms.min(LAST_TIME_MS));
    let distance = match time.duration_since(SystemTime::now()) {
        Ok(ahead) => format!("in {}", duration(ahead.as_millis() as u64)),
        Err(behind) => format!("{} ago", duration(behind.duration().as_millis() as u64)),
    };
    format!("{} ({distance})", humantime::format_rfc3339_millis(time))
}

fn describe(message: &Value, deadline: &str) -> String {
    let mut lines = Vec::new();
    let mut add = |name: &str, text: String| lines.push((format!("  {}", printable(name)), text));
    message["due_at"].as_u64().into_iter().for_each(|due_at| add(deadline, time(due_at)));
    add("enqueued", time(number(&message["enqueued_at"])));
    for name in ["exchange", "routing_key", "origin", "redelivered", "delivery_count"] {
        if !message[name].is_null() && message[name] != false && message[name] != 0 {
            add(name, cell(message.get(name)));
        }
    }
    let fields = |value: &'_ Value| value.as_object().cloned().unwrap_or_default();
    for (name, value) in fields(&message["properties"]).iter().filter(|(name, _)| *name != "headers") {
        add(name, cell(Some(value)));
    }
    for (name, value) in &fields(&message["properties"]["headers"]) {
        let is_nested = value.is_array() || value.is_object();
        add(
            &format!("header {name}"),
            if is_nested { printable(&value.to_string()) } else { cell(Some(value)) },
        );
    }
    let cut = if message["truncated"] == true { ", cut short" } else { "" };
    let binary = if message["payload_encoding"] == "base64" { ", in base64" } else { "" };
    add("body", format!("{} bytes{cut}{binary}", message["payload_bytes"]));
    // The bar keeps a body from passing for the next message.
    let body = message["payload"].as_str().unwrap_or("").lines();
    let body: String = body.map(|line| format!("  | {}\n", printable(&line.replace('\t', "    ")))).collect();
    format!("#{}\n{}{body}\n", message["index"], pairs(lines))
}
