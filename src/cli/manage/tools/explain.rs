//! `leveret exchange explain`.

use clap::Args;
use serde_json::{Value, json};

use super::{duration, items, number};
use crate::cli::manage::output::cell;
use crate::cli::manage::{Field, Outcome, Session, field, object};
use crate::topology::spell_exchange;

#[derive(Args)]
pub struct Explain {
    /// '' is the default exchange, whose keys are the queues' names
    exchange: String,
    #[arg(default_value = "")]
    key: String,
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = field)]
    headers: Vec<Field>,
    /// Such as message_id, for a consistent hash of a property
    #[arg(long = "property", value_name = "NAME=VALUE", value_parser = text_field)]
    properties: Vec<Field>,
}

/// The API reads numbers from text, but not text from numbers.
fn text_field(text: &str) -> Result<Field, String> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE".into())
}

impl Explain {
    pub(in crate::cli::manage) fn run(self, session: &Session) -> Outcome {
        let route = format!("{}/explain", session.item("exchanges", spell_exchange(&self.exchange)));
        let request = json!({ "routing_key": self.key, "headers": object(self.headers), "properties": object(self.properties) });
        let reply = session.api.post(&route, request)?;
        session.report(&reply, || {
            let steps: String = items(&reply["steps"]).iter().map(describe).collect();
            match Vec::from_iter(items(&reply["queues"]).iter().map(quoted)).join(", ") {
                queues if queues.is_empty() => {
                    let is_told = items(&reply["steps"]).iter().any(|step| step["note"] == reply["reason"]);
                    let reason =
                        if is_told { String::new() } else { format!(" {}", cell(reply.get("reason"))) };
                    format!("{steps}It reaches no queue.{reason}\n")
                }
                queues => format!("{steps}It reaches {queues}.\n"),
            }
        })
    }
}

fn quoted(name: &Value) -> String {
    if name == "" { "''".into() } else { format!("'{}'", cell(Some(name))) }
}

fn describe(step: &Value) -> String {
    let mut lines = vec![format!("Exchange {} ({})", quoted(&step["exchange"]), cell(step.get("type")))];
    lines.extend(step["delay_ms"].as_u64().map(|delay| format!("  holds it for {}", duration(delay))));
    let bindings = items(&step["bindings"]);
    for binding in bindings {
        let verdict = if binding["matched"] == true { "yes" } else { "no " };
        let arguments = binding.get("arguments").filter(|arguments| **arguments != json!({}));
        lines.push(format!(
            "  {verdict}  {}{} -> {} {}",
            quoted(&binding["routing_key"]),
            arguments.map(|_| format!(" {}", cell(arguments))).unwrap_or_default(),
            cell(binding.get("destination_type")),
            quoted(&binding["destination"]),
        ));
    }
    let untold = number(&step["binding_count"]).saturating_sub(bindings.len() as u64);
    lines.extend((untold > 0).then(|| format!("  and {untold} more bindings")));
    lines.extend(step["note"].as_str().map(|_| format!("  {}", cell(step.get("note")))));
    lines.extend(
        step["alternate"]
            .as_str()
            .map(|_| format!("  It goes to the alternate exchange {}.", quoted(&step["alternate"]))),
    );
    lines.join("\n") + "\n"
}
