//! `leveret policy`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::output::Column;
use super::{Field, Outcome, Session, discards, field, object};

const COLUMNS: &[Column] = &[
    ("vhost", "/vhost"),
    ("name", "/name"),
    ("pattern", "/pattern"),
    ("applies to", "/apply-to"),
    ("priority", "/priority"),
    ("definition", "/definition"),
];

#[derive(Subcommand)]
pub enum Command {
    /// List policies
    List(Kind),
    /// Make or replace a policy. It applies to live queues at once
    Set {
        name: String,
        /// A regular expression for the names that it covers
        pattern: String,
        /// Such as max-length=1000, or one JSON object
        #[arg(value_name = "NAME=VALUE", required = true, value_parser = fields)]
        definition: Vec<Fields>,
        /// all, queues, classic_queues, quorum_queues, streams or exchanges [default: all that it can]
        #[arg(long, value_name = "KIND")]
        apply_to: Option<String>,
        /// Of the policies that match, the highest applies
        #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
        priority: i64,
        #[command(flatten)]
        kind: Kind,
    },
    /// Delete a policy
    Delete {
        name: String,
        #[command(flatten)]
        kind: Kind,
    },
}

#[derive(Args)]
pub struct Kind {
    /// Operator policies, which cap what users' policies and arguments ask for
    #[arg(long)]
    operator: bool,
}

#[derive(Clone)]
pub struct Fields(Vec<Field>);

/// `rabbitmqctl` takes a JSON object here, and people have those in their scripts.
fn fields(text: &str) -> Result<Fields, String> {
    if !text.trim_start().starts_with('{') {
        return field(text).map(|field| Fields(vec![field]));
    }
    let object: serde_json::Map<_, _> = serde_json::from_str(text).map_err(|error| error.to_string())?;
    Ok(Fields(object.into_iter().collect()))
}

impl Kind {
    fn name(&self) -> &'static str {
        if self.operator { "operator-policies" } else { "policies" }
    }
}

impl Command {
    pub(super) fn run(self, session: &Session) -> Outcome {
        match self {
            Self::List(kind) => session.list(&session.all(kind.name()), COLUMNS),
            Self::Set { name, pattern, definition, apply_to, priority, kind } => {
                let definition: Vec<_> = definition.into_iter().flat_map(|Fields(fields)| fields).collect();
                if definition.iter().any(discards) {
                    session.confirm(|| Ok(format!("What is over the new limit will be dropped or dead-lettered. Apply it to the queues that match '{pattern}'")))?;
                }
                let definition = object(definition);
                let apply_to = apply_to.as_deref().unwrap_or(if kind.operator { "queues" } else { "all" });
                let body = json!({ "pattern": pattern, "definition": definition, "apply-to": apply_to, "priority": priority });
                session.api.put(&session.item(kind.name(), &name), &body)?;
                session.done(format!("Set policy '{name}'"))
            }
            Self::Delete { name, kind } => {
                session.api.delete(&session.item(kind.name(), &name))?;
                session.done(format!("Deleted policy '{name}'"))
            }
        }
    }
}
