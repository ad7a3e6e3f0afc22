//! The broker's settings. Flags beat variables, which beat the file.

mod file;
mod flags;
mod foreign;
mod keys;
mod show;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use tracing::level_filters::LevelFilter;

pub use self::file::Environment;
use self::flags::Addresses;
pub use self::flags::Flags;
use self::keys::{Draft, Endpoint, TlsDraft};
pub use self::values::ALL_INTERFACES;
use super::{Outcome, read_text};
use crate::control::{self, Limits, MemoryLimit};
use crate::shard::{self, TcpOptions, TlsSettings};
use crate::{admin, client, topology};

const AMQP_PORT: u16 = 5672;
const HTTP_PORT: u16 = 15672;

#[derive(Debug, Default)]
pub struct Config {
    pub listeners: Vec<Listen>,
    pub tcp: TcpOptions,
    pub connection_max: Option<usize>,
    pub shards: Option<u16>,
    pub client: client::Settings,
    pub first: FirstStart,
    pub topology: topology::Defaults,
    pub metrics: admin::MetricsOptions,
    pub definitions: Option<PathBuf>,
    pub skip_unsupported: bool,
    pub skip_if_unchanged: bool,
    /// Stands for the machine's memory.
    pub total_memory: Option<u64>,
    pub memory: Option<MemoryLimit>,
    pub disk_free: Option<MemoryLimit>,
    pub log_level: Option<LevelFilter>,
    pub log_format: LogFormat,
    /// The file's keys that have no meaning here.
    pub unused: Vec<String>,
}

#[derive(Debug)]
pub struct Listen {
    pub service: Service,
    pub address: SocketAddr,
    pub tls: Option<TlsSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Amqp,
    Http,
    Prometheus,
}

/// What an empty data folder starts with.
#[derive(Debug, Default)]
pub struct FirstStart {
    pub vhost: Option<String>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub tags: Option<Vec<String>>,
    pub configure: Option<String>,
    pub write: Option<String>,
    pub read: Option<String>,
}

pub struct Secret(pub String);

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("(hidden)")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Config {
    pub fn load(flags: &Flags, environment: Environment) -> Outcome<Self> {
        let mut lines: Vec<(&Path, file::Line)> = Vec::new();
        for path in &flags.config {
            let parsed = file::parse(&read_text(path)?, environment);
            for line in parsed.map_err(|(number, cause)| format!("{}:{number}: {cause}", path.display()))? {
                // A key that is set twice has its last value.
                lines.retain(|(_, earlier)| earlier.key != line.key);
                lines.push((path, line));
            }
        }
        let mut draft = Draft::default();
        for (path, file::Line { number, key, value }) in lines {
            draft
                .set(&key, &value)
                .map_err(|cause| format!("{}:{number}: {key}: {cause}", path.display()))?;
        }

        let listeners = listeners(&draft, flags)?;
        let mut config = Config { listeners, unused: draft.unused, ..draft.config };
        if let Some(mechanisms) = draft.mechanisms {
            if mechanisms.is_empty() {
                return Err("auth_mechanisms must list PLAIN, AMQPLAIN or EXTERNAL".into());
            }
            config.client.mechanisms = mechanisms;
        }
        let variable = |name| environment(name).filter(|value| !value.is_empty());
        let first = &mut config.first;
        first.vhost = variable("RABBITMQ_DEFAULT_VHOST").or(first.vhost.take());
        first.user = variable("RABBITMQ_DEFAULT_USER").or(first.user.take());
        first.password = variable("RABBITMQ_DEFAULT_PASS").map(Secret).or(first.password.take());
        if first.user.as_ref().is_some_and(|user| user != "guest") && first.password.is_none() {
            return Err("the default user needs a password: set default_pass or RABBITMQ_DEFAULT_PASS".into());
        }
        config.shards = flags.shards;
        config.definitions = flags.definitions.clone().or(config.definitions);
        config.skip_unsupported = flags.skip_unsupported;
        config.log_level = flags.log_level.or(config.log_level);
        config.log_format = flags.log_format.unwrap_or(config.log_format);
        Ok(config)
    }

    pub(super) fn first_start(&self) -> topology::FirstStart {
        let (given, usual) = (&self.first, topology::FirstStart::default());
        let password = given.password.as_ref().map(|password| password.0.clone());
        let wants_user = self.definitions.is_none() || password.is_some() || given.user.is_some();
        let user = usual.user.filter(|_| wants_user);
        let [configure, write, read] = usual.permissions;
        topology::FirstStart {
            vhost: given.vhost.clone().unwrap_or(usual.vhost),
            user: user.map(|guest| (given.user.clone().unwrap_or(guest.0), password.unwrap_or(guest.1))),
            tags: given.tags.clone().unwrap_or(usual.tags),
            permissions: [(&given.configure, configure), (&given.write, write), (&given.read, read)]
                .map(|(given, usual)| given.clone().unwrap_or(usual)),
        }
    }

    pub(super) fn shard_count(&self) -> u16 {
        self.shards.unwrap_or_else(shard::default_shard_count)
    }

    pub(super) fn log_level(&self) -> LevelFilter {
        self.log_level.unwrap_or(LevelFilter::INFO)
    }

    pub(super) fn usable_memory(&self) -> u64 {
        control::usable_memory().min(self.total_memory.unwrap_or(u64::MAX))
    }

    pub(super) fn limits(&self) -> Limits {
        let in_bytes = |limit| match limit {
            MemoryLimit::Relative(share) => MemoryLimit::Bytes((share * self.usable_memory() as f64) as u64),
            bytes => bytes,
        };
        let memory = in_bytes(self.memory.unwrap_or(Limits::default().memory));
        Limits { memory, disk_free: self.disk_free.map(in_bytes) }
    }
}

fn listeners(draft: &Draft, flags: &Flags) -> Outcome<Vec<Listen>> {
    let loopback = |port| vec![SocketAddr::from((Ipv4Addr::LOCALHOST, port))];
    let Draft { management, prometheus, .. } = draft;
    let http = match (&management.plain, management.secure.port) {
        (Endpoint { ip: None, port: None }, None) => loopback(HTTP_PORT),
        (Endpoint { ip: Some(ip), port: None }, None) => vec![SocketAddr::new(*ip, HTTP_PORT)],
        (plain, _) => plain.addresses(),
    };
    let amqp = draft.amqp.clone().unwrap_or(loopback(AMQP_PORT));
    let scraped = draft.prometheus_listener.clone().unwrap_or_else(|| prometheus.plain.addresses());
    let no_flag = &Vec::new();
    let kinds = [
        (Service::Amqp, &flags.amqp_listen, amqp, None),
        (Service::Amqp, &flags.amqps_listen, draft.amqps.clone(), Some(("ssl_options", &draft.amqp_tls))),
        (Service::Http, &flags.http_listen, http, None),
        (
            Service::Http,
            &flags.https_listen,
            management.secure.addresses(),
            Some(("management.ssl", &management.tls)),
        ),
        (Service::Prometheus, &flags.prometheus_listen, scraped, None),
        (
            Service::Prometheus,
            no_flag,
            prometheus.secure.addresses(),
            Some(("prometheus.ssl", &prometheus.tls)),
        ),
    ];
    let mut listeners = Vec::new();
    for (service, flag, from_file, tls) in kinds {
        let from_flag = flag.iter().flat_map(|Addresses(addresses)| addresses.clone());
        for address in if flag.is_empty() { from_file } else { from_flag.collect() } {
            let tls = tls.map(|(prefix, tls)| tls.finish().map_err(|cause| format!("{prefix}.{cause}")));
            listeners.push(Listen { service, address, tls: tls.transpose()? });
        }
    }
    Ok(listeners)
}

impl Endpoint {
    fn addresses(&self) -> Vec<SocketAddr> {
        self.port.iter().map(|&port| SocketAddr::new(self.ip.unwrap_or(ALL_INTERFACES), port)).collect()
    }
}

impl TlsDraft {
    /// An error begins with the last part of a key.
    fn finish(&self) -> Result<TlsSettings, &'static str> {
        let mut settings = self.settings.clone();
        let verifies = settings.verify_clients;
        settings.require_client_certificate = self.require_certificate.unwrap_or(verifies);
        if settings.key.as_os_str().is_empty() {
            settings.key = settings.certificate.clone();
        }
        let faults = [
            (settings.certificate.as_os_str().is_empty(), "certfile must be set for a TLS listener"),
            (verifies && settings.authorities.is_none(), "cacertfile must be set for verify_peer"),
            (
                !verifies && settings.require_client_certificate,
                "fail_if_no_peer_cert needs verify = verify_peer",
            ),
            (
                verifies && self.limits_depth,
                "depth cannot be honoured: Leveret allows 6 intermediate certificates",
            ),
            (self.lists_versions && settings.versions.is_empty(), "versions must list tlsv1.2 or tlsv1.3"),
            (
                self.lists_ciphers && settings.ciphers.is_empty(),
                "ciphers must list one with AES-GCM or ChaCha20",
            ),
        ];
        faults.into_iter().find(|&(found, _)| found).map_or(Ok(settings), |(_, cause)| Err(cause))
    }
}
