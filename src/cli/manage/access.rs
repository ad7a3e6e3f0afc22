//! `leveret vhost`, `leveret user` and `leveret permission`.

use std::collections::HashSet;
use std::io::{self, IsTerminal};

use clap::Subcommand;
use console::Term;
use serde_json::{Value, json};

use super::output::Column;
use super::{Outcome, Session, path};

const VHOSTS: &[Column] = &[
    ("name", "/name"),
    ("default type", "/default_queue_type"),
    ("tags", "/tags"),
    ("description", "/description"),
];
const LIMITS: &[Column] = &[
    ("vhost", "/vhost"),
    ("max connections", "/value/max-connections"),
    ("max queues", "/value/max-queues"),
];
const USERS: &[Column] = &[("name", "/name"), ("tags", "/tags")];
const PERMISSIONS: &[Column] = &[
    ("vhost", "/vhost"),
    ("user", "/user"),
    ("configure", "/configure"),
    ("write", "/write"),
    ("read", "/read"),
];
const TOPIC_PERMISSIONS: &[Column] = &[
    ("vhost", "/vhost"),
    ("user", "/user"),
    ("exchange", "/exchange"),
    ("write", "/write"),
    ("read", "/read"),
];

#[derive(Subcommand)]
pub enum VhostCommand {
    /// List virtual hosts
    List,
    /// Make a virtual host, or change one
    Add {
        name: String,
        #[arg(long)]
        description: Option<String>,
        #[arg(long, value_name = "TYPE", value_parser = ["classic", "quorum", "stream"])]
        default_queue_type: Option<String>,
    },
    /// List the limits of virtual hosts
    Limits,
    /// Set a limit or, without a number, lift it
    Limit {
        name: String,
        #[arg(value_parser = ["max-connections", "max-queues"])]
        limit: String,
        number: Option<u32>,
    },
    /// Delete a virtual host with all that is in it
    Delete { name: String },
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// List users
    List,
    /// Add a user. The password is asked for, or read from standard input
    Add {
        user: String,
        /// Such as administrator, monitoring, policymaker or management
        #[arg(long, value_delimiter = ',')]
        tags: Vec<String>,
        /// For a user who logs in by certificate only
        #[arg(long)]
        no_password: bool,
    },
    /// Change a user's password. It is asked for, or read from standard input
    Password { user: String },
    /// Replace a user's tags
    Tags {
        user: String,
        #[arg(value_delimiter = ',')]
        tags: Vec<String>,
    },
    /// Delete a user, and close their connections
    Delete { user: String },
}

#[derive(Subcommand)]
pub enum PermissionCommand {
    /// List permissions
    List {
        /// List topic permissions instead
        #[arg(long)]
        topic: bool,
    },
    /// Say by regular expressions which names a user may use; '' allows none
    Set { user: String, configure: String, write: String, read: String },
    /// Say by regular expressions which routing keys a user may use on a topic exchange
    SetTopic { user: String, exchange: String, write: String, read: String },
    /// Shut a user out of the virtual host
    Delete {
        user: String,
        /// Delete the user's topic permissions instead, which allows every key
        #[arg(long)]
        topic: bool,
    },
}

impl VhostCommand {
    pub(super) fn run(self, session: &Session) -> Outcome {
        match self {
            Self::List => session.list_where("/vhosts", VHOSTS, |vhost| {
                session.options.vhost.as_ref().is_none_or(|name| vhost["name"] == *name)
            }),
            Self::Add { name, description, default_queue_type } => {
                let item = path(&["vhosts", &name]);
                // A PUT replaces the whole, so what is not being changed goes back as it was.
                let mut body = session.api.find_one(&item)?.unwrap_or(json!({}));
                for (field, value) in
                    [("description", description), ("default_queue_type", default_queue_type)]
                {
                    value.into_iter().for_each(|value| body[field] = value.into());
                }
                session.api.put(&item, &body)?;
                session.done(format!("Saved vhost '{name}'"))
            }
            Self::Limits => session.list(&session.all("vhost-limits"), LIMITS),
            Self::Limit { name, limit, number } => {
                let item = path(&["vhost-limits", &name, &limit]);
                match number {
                    Some(number) => session.api.put(&item, &json!({ "value": number }))?,
                    None => session.api.delete(&item)?,
                };
                session
                    .done(format!("{} {limit} of '{name}'", if number.is_some() { "Set" } else { "Lifted" }))
            }
            Self::Delete { name } => {
                session.confirm(|| Ok(format!("Delete '{name}' with all its queues and their messages")))?;
                session.api.delete(&path(&["vhosts", &name]))?;
                session.done(format!("Deleted vhost '{name}'"))
            }
        }
    }
}

impl UserCommand {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let item = |user: &str| path(&["users", user]);
        match self {
            Self::List if session.options.vhost.is_some() => {
                let grants: Vec<Value> =
                    serde_json::from_value(session.api.get(&session.all_under_vhost("permissions"))?)?;
                let members: HashSet<_> = grants.iter().map(|grant| &grant["user"]).collect();
                session.list_where("/users", USERS, |user| members.contains(&user["name"]))
            }
            Self::List => session.list("/users", USERS),
            Self::Add { user, tags, no_password } => {
                if session.api.find_one(&item(&user))?.is_some() {
                    return Err(format!(
                        "'{user}' exists; use `leveret user password` or `leveret user tags`"
                    )
                    .into());
                }
                let body = match no_password {
                    true => json!({ "password_hash": "", "tags": tags }),
                    false => json!({ "password": read_password()?, "tags": tags }),
                };
                session.api.put(&item(&user), &body)?;
                session.done(format!("Added user '{user}', who has no permissions yet"))
            }
            Self::Password { user } => {
                let known = session.api.get(&item(&user))?;
                session
                    .api
                    .put(&item(&user), &json!({ "password": read_password()?, "tags": known["tags"] }))?;
                session.done(format!("Changed the password of '{user}'"))
            }
            Self::Tags { user, tags } => {
                let mut known = session.api.get(&item(&user))?;
                known["tags"] = tags.into();
                session.api.put(&item(&user), &known)?;
                session.done(format!("Set the tags of '{user}'"))
            }
            Self::Delete { user } => {
                session.confirm(|| Ok(format!("Delete '{user}' with their permissions")))?;
                session.api.delete(&item(&user))?;
                session.done(format!("Deleted user '{user}'"))
            }
        }
    }
}

impl PermissionCommand {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let vhost = session.vhost();
        match self {
            Self::List { topic: false } => session.list(&session.all_under_vhost("permissions"), PERMISSIONS),
            Self::List { topic: true } => {
                session.list(&session.all_under_vhost("topic-permissions"), TOPIC_PERMISSIONS)
            }
            Self::Set { user, configure, write, read } => {
                let body = json!({ "configure": configure, "write": write, "read": read });
                session.api.put(&session.item("permissions", &user), &body)?;
                session.done(format!("Set the permissions of '{user}' in '{vhost}'"))
            }
            Self::SetTopic { user, exchange, write, read } => {
                let body = json!({ "exchange": exchange, "write": write, "read": read });
                session.api.put(&session.item("topic-permissions", &user), &body)?;
                session.done(format!("Set the topic permissions of '{user}' on '{exchange}'"))
            }
            Self::Delete { user, topic } => {
                let kind = if topic { "topic-permissions" } else { "permissions" };
                session.api.delete(&session.item(kind, &user))?;
                session.done(format!("Deleted the {} of '{user}' in '{vhost}'", kind.replace('-', " ")))
            }
        }
    }
}

/// Never an argument, which any user of the machine could see in the process list.
fn read_password() -> Outcome<String> {
    let password = if io::stdin().is_terminal() {
        let ask = |prompt| Term::stderr().write_str(prompt).and_then(|()| Term::stderr().read_secure_line());
        let password = ask("Password: ")?;
        if password != ask("Once more: ")? {
            return Err("the two passwords differ".into());
        }
        password
    } else {
        io::stdin().lines().next().transpose()?.unwrap_or_default()
    };
    if password.is_empty() {
        Err("the password is empty; type it, or pipe it in".into())
    } else {
        Ok(password)
    }
}
