//! `leveret queue`.

use clap::Subcommand;
use serde_json::json;

use super::output::{Column, cell};
use super::tools::QueueTool;
use super::{Field, Outcome, Session, field, object};

const COLUMNS: &[Column] = &[
    ("vhost", "/vhost"),
    ("name", "/name"),
    ("type", "/type"),
    ("ready", "/messages_ready"),
    ("unacked", "/messages_unacknowledged"),
    ("consumers", "/consumers"),
    ("policy", "/policy"),
];

#[derive(Subcommand)]
pub enum Command {
    /// List queues with their counts
    List,
    /// Show all that is known of a queue
    Show { queue: String },
    /// Make a durable queue, unless it exists with these settings
    Declare {
        queue: String,
        /// Arguments, such as x-max-length=1000
        #[arg(value_name = "NAME=VALUE", value_parser = field)]
        arguments: Vec<Field>,
        #[arg(long = "type", value_name = "TYPE", value_parser = ["classic", "quorum", "stream"])]
        kind: Option<String>,
        /// Let it vanish at a restart
        #[arg(long)]
        transient: bool,
        /// Delete it when its last consumer leaves
        #[arg(long)]
        auto_delete: bool,
    },
    /// Discard a queue's ready messages
    Purge { queue: String },
    /// Delete a queue and its messages
    Delete {
        queue: String,
        /// Only if it has no messages
        #[arg(long)]
        if_empty: bool,
        /// Only if it has no consumers
        #[arg(long)]
        if_unused: bool,
    },
    #[command(flatten)]
    Tool(QueueTool),
}

impl Command {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let count =
            |queue, field| Outcome::Ok(cell(session.api.get(&session.item("queues", queue))?.get(field)));
        match self {
            Self::List if session.options.json => session.list(&session.all("queues"), COLUMNS),
            Self::List => {
                // Reading every field of many queues would take most of the time.
                let fields: Vec<_> = COLUMNS.iter().map(|(_, pointer)| &pointer[1..]).collect();
                session.list(&format!("{}?columns={}", session.all("queues"), fields.join(",")), COLUMNS)
            }
            Self::Tool(tool) => tool.run(session),
            Self::Show { queue } => session.show(&session.item("queues", &queue)),
            Self::Declare { queue, mut arguments, kind, transient, auto_delete } => {
                arguments.extend(kind.map(|kind| ("x-queue-type".into(), kind.into())));
                let body = json!({ "durable": !transient, "auto_delete": auto_delete, "arguments": object(arguments) });
                session.api.put(&session.item("queues", &queue), &body)?;
                session.done(format!("Declared queue '{queue}'"))
            }
            Self::Purge { queue } => {
                session.confirm(|| {
                    Ok(format!(
                        "Discard the {} ready messages of '{queue}'",
                        count(&queue, "messages_ready")?
                    ))
                })?;
                session.api.delete(&format!("{}/contents", session.item("queues", &queue)))?;
                session.done(format!("Purged queue '{queue}'"))
            }
            Self::Delete { queue, if_empty, if_unused } => {
                session.confirm(|| {
                    Ok(format!("Delete '{queue}' and its {} messages", count(&queue, "messages")?))
                })?;
                let conditions = format!("?if-empty={if_empty}&if-unused={if_unused}");
                session.api.delete(&(session.item("queues", &queue) + &conditions))?;
                session.done(format!("Deleted queue '{queue}'"))
            }
        }
    }
}
