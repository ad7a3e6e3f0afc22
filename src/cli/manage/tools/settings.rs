//! `leveret queue settings` and `leveret queue set`.

use hyper::Method;
use serde_json::{Value, json};

use super::{duration, items, messages, number};
use crate::cli::manage::output::{Column, table};
use crate::cli::manage::{Field, Outcome, Session, discards, object};

const COLUMNS: &[Column] =
    &[("setting", "/name"), ("value", "/value"), ("source", "/source"), ("policy", "/policy")];

pub fn show(session: &Session, route: &str) -> Outcome {
    report(session, &session.api.get(route)?, "")
}

pub fn set(session: &Session, route: &str, arguments: Vec<Field>, dry_run: bool) -> Outcome {
    let may_discard = arguments.iter().any(discards);
    let arguments = object(arguments);
    let patch = |dry_run: bool| {
        session.api.call(
            Method::PATCH,
            route,
            json!({ "arguments": arguments, "dry_run": dry_run }).to_string(),
            None,
        )
    };
    if may_discard
        && !dry_run
        && let ready @ 1.. = number(&patch(true)?["messages_ready"])
    {
        let question = format!(
            "What is over the new limit will be dropped or dead-lettered. Apply it to {}",
            messages(ready)
        );
        session.confirm(|| Ok(question))?;
    }
    report(
        session,
        &patch(dry_run)?,
        if dry_run { "Nothing was changed. The settings would be:\n" } else { "" },
    )
}

fn report(session: &Session, reply: &Value, heading: &str) -> Outcome {
    session.report(reply, || {
        let settings = match items(&reply["settings"]) {
            [] => "No argument or policy sets anything.\n".into(),
            settings => table(settings, COLUMNS),
        };
        let oldest =
            reply["oldest_message_age_ms"].as_u64().map(|age| format!(", the oldest for {}", duration(age)));
        format!(
            "{heading}{settings}{} waiting{}.\n",
            messages(number(&reply["messages_ready"])),
            oldest.unwrap_or_default()
        )
    })
}
