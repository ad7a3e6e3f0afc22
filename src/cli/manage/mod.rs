//! The commands that manage a running broker, all through its HTTP API.

mod access;
mod api;
mod clients;
mod definitions;
mod output;
mod policies;
mod queues;
mod routes;
mod status;
mod tools;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use self::api::{Api, path};
use self::output::Column;
pub use self::output::{cell, pairs, printable};
use super::{Outcome, print};
use crate::admin::typed_value;

#[derive(Subcommand)]
pub enum Command {
    /// Show a running broker's listeners, totals and alarms
    Status(Options),
    /// List, declare, change and delete queues, and peek at, replay and move their messages
    Queue(Group<queues::Command>),
    /// List, declare and delete exchanges, publish to them, and explain their routes
    Exchange(Group<routes::ExchangeCommand>),
    /// List, cancel and release the messages that a delayed exchange holds
    Delayed(Group<tools::DelayedCommand>),
    /// List, add and delete bindings
    Binding(Group<routes::BindingCommand>),
    /// List and close clients' connections, and see their channels and consumers
    Connection(Group<clients::Command>),
    /// List, add, limit and delete virtual hosts
    Vhost(Group<access::VhostCommand>),
    /// List, add and delete users, and change their passwords and tags
    User(Group<access::UserCommand>),
    /// Say what a user may do in a virtual host
    Permission(Group<access::PermissionCommand>),
    /// List, set and delete policies
    Policy(Group<policies::Command>),
    /// Export and import RabbitMQ's definitions file
    Definitions(Group<definitions::Command>),
}

#[derive(Args)]
pub struct Group<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Options {
    /// The virtual host [default: all of them for lists and definitions, else /]
    #[arg(long, short = 'p', global = true, env = "LEVERET_VHOST")]
    vhost: Option<String>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    /// Discard data without asking
    #[arg(long, short, global = true)]
    yes: bool,
}

/// What a command works with.
struct Session {
    api: Api,
    options: Options,
}

/// `names_folder` says that the folder was given by its flag.
pub fn run(command: Command, data_folder: impl FnOnce() -> Outcome<PathBuf>, names_folder: bool) -> Outcome {
    let api = Api::find(data_folder, names_folder)?;
    let session = |options| Session { api, options };
    match command {
        Command::Status(options) => status::show(&session(options)),
        Command::Queue(Group { command, options }) => command.run(&session(options)),
        Command::Exchange(Group { command, options }) => command.run(&session(options)),
        Command::Delayed(Group { command, options }) => command.run(&session(options)),
        Command::Binding(Group { command, options }) => command.run(&session(options)),
        Command::Connection(Group { command, options }) => command.run(&session(options)),
        Command::Vhost(Group { command, options }) => command.run(&session(options)),
        Command::User(Group { command, options }) => command.run(&session(options)),
        Command::Permission(Group { command, options }) => command.run(&session(options)),
        Command::Policy(Group { command, options }) => command.run(&session(options)),
        Command::Definitions(Group { command, options }) => command.run(&session(options)),
    }
}

impl Session {
    fn vhost(&self) -> &str {
        self.options.vhost.as_deref().unwrap_or("/")
    }

    /// The path of one thing in the virtual host.
    fn item(&self, kind: &str, name: &str) -> String {
        path(&[kind, self.vhost(), name])
    }

    /// The path of all such things: `/KIND/VHOST`, or `/KIND` for every virtual host.
    fn all(&self, kind: &str) -> String {
        format!("/{kind}{}", path(self.options.vhost.as_deref().as_slice()))
    }

    /// The same for what the API keeps under `/vhosts/VHOST/KIND`.
    fn all_under_vhost(&self, kind: &str) -> String {
        let vhost = self.options.vhost.as_ref().map(|vhost| path(&["vhosts", vhost]));
        format!("{}/{kind}", vhost.unwrap_or_default())
    }

    fn list(&self, path: &str, columns: &[Column]) -> Outcome {
        self.list_where(path, columns, |_| true)
    }

    fn list_where(&self, path: &str, columns: &[Column], keep: impl Fn(&Value) -> bool) -> Outcome {
        let mut items: Vec<Value> = serde_json::from_value(self.api.get(path)?)?;
        items.retain(keep);
        let items = Value::Array(items);
        self.report(&items, || output::table(items.as_array().map_or(&[], Vec::as_slice), columns))
    }

    fn show(&self, path: &str) -> Outcome {
        let item = self.api.get(path)?;
        let fields = item.as_object().into_iter().flatten();
        self.report(&item, || {
            output::pairs(fields.map(|(name, value)| (printable(name), output::cell(Some(value)))))
        })
    }

    fn done(&self, what: String) -> Outcome {
        self.report(&json!({ "done": what }), || format!("{}.\n", printable(&what)))
    }

    fn report(&self, value: &Value, for_people: impl FnOnce() -> String) -> Outcome {
        print(if self.options.json { format!("{value:#}\n") } else { for_people() })
    }

    /// Asks before data is discarded, if there is a person to ask.
    fn confirm(&self, question: impl FnOnce() -> Outcome<String>) -> Outcome {
        if self.options.yes || !io::stdin().is_terminal() {
            return Ok(());
        }
        eprint!("{}? [y/N] ", printable(&question()?));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        let agreed = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
        if agreed { Ok(()) } else { Err("nothing was changed".into()) }
    }
}

/// Whether this queue argument or policy key can remove waiting messages at once.
fn discards((name, value): &Field) -> bool {
    let keys = ["max-length", "max-length-bytes", "overflow", "message-ttl", "max-age", "expires"];
    keys.contains(&name.trim_start_matches("x-")) && !value.is_null()
}

type Field = (String, Value);

/// `NAME=VALUE`, where a value that reads as JSON is a number, boolean, list or quoted string.
fn field(text: &str) -> Result<Field, String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.into(), typed_value(value)))
}

fn object(fields: Vec<Field>) -> Value {
    Map::from_iter(fields).into()
}
