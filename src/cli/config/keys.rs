//! What each key of `rabbitmq.conf` sets.

use std::net::IpAddr;
use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

use super::values::{self, Parsed, choice, number, size, switch};
use super::{Config, LogFormat, foreign};
use crate::client::Mechanism;
use crate::control::MemoryLimit;
use crate::shard::{LoginFrom, TlsSettings};
use crate::topology::QueueKind;
use crate::topology::limits::NAME_BYTES;

/// The most intermediate certificates that rustls follows.
const CHAIN_DEPTH: u8 = 6;

/// A configuration while its keys are being read, in any order.
#[derive(Default)]
pub struct Draft {
    pub config: Config,
    pub amqp: Option<Vec<std::net::SocketAddr>>,
    pub amqps: Vec<std::net::SocketAddr>,
    pub amqp_tls: TlsDraft,
    pub management: Web,
    pub prometheus: Web,
    /// Wins over the plain port and address.
    pub prometheus_listener: Option<Vec<std::net::SocketAddr>>,
    pub mechanisms: Option<Vec<Mechanism>>,
    /// The keys that have no meaning here.
    pub unused: Vec<String>,
}

#[derive(Default)]
pub struct Web {
    pub plain: Endpoint,
    pub secure: Endpoint,
    pub tls: TlsDraft,
}

#[derive(Default)]
pub struct Endpoint {
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

#[derive(Default)]
pub struct TlsDraft {
    pub settings: TlsSettings,
    pub lists_versions: bool,
    pub lists_ciphers: bool,
    pub limits_depth: bool,
    /// Unless it is set, RabbitMQ demands a certificate of clients that it verifies.
    pub require_certificate: Option<bool>,
}

struct Setting<'a> {
    key: &'a str,
    /// What the pattern's `*` stands for.
    name: &'a str,
    value: &'a str,
}

/// False if this value has no meaning here.
type Setter<T> = fn(&mut T, &Setting) -> Parsed<bool>;

fn set<T>(place: &mut T, value: T) -> Parsed<bool> {
    *place = value;
    Ok(true)
}

fn push<T>(list: &mut Vec<T>, value: Option<T>) -> Parsed<bool> {
    Ok(value.map(|value| list.push(value)).is_some())
}

const KEYS: &[(&str, Setter<Draft>)] = &[
    ("listeners.tcp", |d, s| set(&mut d.amqp, choice(s.value, &[("none", ())]).map(|()| Some(Vec::new()))?)),
    ("listeners.tcp.*", |d, s| push(d.amqp.get_or_insert_default(), Some(values::address_or_port(s.value)?))),
    ("listeners.ssl", |d, s| set(&mut d.amqps, choice(s.value, &[("none", ())]).map(|()| Vec::new())?)),
    ("listeners.ssl.*", |d, s| push(&mut d.amqps, Some(values::address_or_port(s.value)?))),
    ("management.listener.port", |d, s| set(&mut d.management.plain.port, Some(port(s)?))),
    ("management.listener.ip", |d, s| set(&mut d.management.plain.ip, Some(values::ip(s.value)?))),
    ("prometheus.tcp.listener", |d, s| {
        let address = (s.value != "none").then(|| values::address(s.value)).transpose()?;
        set(&mut d.prometheus_listener, Some(Vec::from_iter(address)))
    }),
    ("prometheus.path", |d, s| set(&mut d.config.metrics.path, metrics_path(s.value)?)),
    ("prometheus.return_per_object_metrics", |d, s| set(&mut d.config.metrics.per_object, switch(s.value)?)),
    ("tcp_listen_options.backlog", |d, s| set(&mut d.config.tcp.backlog, number(s.value, 1..=i32::MAX)?)),
    ("tcp_listen_options.nodelay", |d, s| set(&mut d.config.tcp.nodelay, switch(s.value)?)),
    ("tcp_listen_options.keepalive", |d, s| set(&mut d.config.tcp.keepalive, switch(s.value)?)),
    ("tcp_listen_options.sndbuf", |d, s| set(&mut d.config.tcp.send_buffer_bytes, Some(buffer(s)?))),
    ("tcp_listen_options.recbuf", |d, s| set(&mut d.config.tcp.receive_buffer_bytes, Some(buffer(s)?))),
    ("connection_max", |d, s| {
        let limit = (s.value != "infinity").then(|| number(s.value, 0..=u32::MAX as usize));
        set(&mut d.config.connection_max, limit.transpose()?)
    }),
    ("heartbeat", |d, s| set(&mut d.config.client.heartbeat_seconds, number(s.value, 0..=u16::MAX)?)),
    ("channel_max", |d, s| set(&mut d.config.client.channel_max, number(s.value, 0..=u16::MAX)?)),
    ("frame_max", |d, s| set(&mut d.config.client.frame_max, frame_max(s.value)?)),
    ("handshake_timeout", |d, s| set(&mut d.config.client.handshake_timeout_ms, milliseconds(s)?)),
    ("consumer_timeout", |d, s| set(&mut d.config.client.consumer_timeout_ms, Some(milliseconds(s)?))),
    ("max_message_size", |d, s| set(&mut d.config.client.max_message_size, number(s.value, 1..=512 << 20)?)),
    ("auth_mechanisms.*", |d, s| push(d.mechanisms.get_or_insert_default(), choice(s.value, MECHANISMS)?)),
    ("ssl_cert_login_from", |d, s| set(&mut d.amqp_tls.settings.login_from, choice(s.value, LOGINS)?)),
    ("loopback_users", |_, s| choice(s.value, &[("none", false)])),
    ("loopback_users.*", |d, s| match (s.name, switch(s.value)?) {
        ("guest", local) => Ok(local),
        (name, true) => push(&mut d.config.topology.loopback_users, Some(name.replace("\\.", "."))),
        (_, false) => Ok(true),
    }),
    ("default_vhost", |d, s| set(&mut d.config.first.vhost, Some(s.value.into()))),
    ("default_user", |d, s| set(&mut d.config.first.user, Some(s.value.into()))),
    ("default_pass", |d, s| match s.value.starts_with("encrypted:") {
        true => Err("Leveret cannot read encrypted values; use RABBITMQ_DEFAULT_PASS".into()),
        false => set(&mut d.config.first.password, Some(s.value.into())),
    }),
    ("default_user_tags.*", |d, s| {
        let tags = d.config.first.tags.get_or_insert_default();
        tags.extend(switch(s.value)?.then(|| s.name.to_owned()));
        Ok(true)
    }),
    ("default_permissions.configure", |d, s| set(&mut d.config.first.configure, Some(s.value.into()))),
    ("default_permissions.write", |d, s| set(&mut d.config.first.write, Some(s.value.into()))),
    ("default_permissions.read", |d, s| set(&mut d.config.first.read, Some(s.value.into()))),
    ("default_queue_type", |d, s| set(&mut d.config.topology.queue_kind, choice(s.value, QUEUE_TYPES)?)),
    ("cluster_name", |d, s| set(&mut d.config.topology.cluster_name, name(s.value)?)),
    ("load_definitions", definitions),
    ("management.load_definitions", definitions),
    ("definitions.local.path", definitions),
    ("definitions.import_backend", |_, s| choice(s.value, &[("local_filesystem", true), ("local", true)])),
    ("definitions.skip_if_unchanged", |d, s| set(&mut d.config.skip_if_unchanged, switch(s.value)?)),
    ("total_memory_available_override_value", |d, s| set(&mut d.config.total_memory, Some(size(s.value)?))),
    ("vm_memory_high_watermark.absolute", |d, s| {
        set(&mut d.config.memory, Some(MemoryLimit::Bytes(size(s.value)?)))
    }),
    ("vm_memory_high_watermark.relative", |d, s| relative(&mut d.config.memory, number(s.value, 0.0..=1.0)?)),
    ("disk_free_limit.absolute", |d, s| {
        set(&mut d.config.disk_free, Some(MemoryLimit::Bytes(size(s.value)?)))
    }),
    ("disk_free_limit.relative", |d, s| relative(&mut d.config.disk_free, number(s.value, 0.0..=1000.0)?)),
    ("log.console.level", |d, s| set(&mut d.config.log_level, Some(log_level(s.value)?))),
    ("log.default.level", |d, s| Ok(d.config.log_level.get_or_insert(log_level(s.value)?)).map(|_| true)),
    ("log.console.formatter", |d, s| {
        set(
            &mut d.config.log_format,
            choice(s.value, &[("plaintext", LogFormat::Text), ("json", LogFormat::Json)])?,
        )
    }),
];

/// After `management.` or `prometheus.`.
const WEB_KEYS: &[(&str, Setter<Web>)] = &[
    ("tcp.port", |web, s| set(&mut web.plain.port, Some(port(s)?))),
    ("tcp.ip", |web, s| set(&mut web.plain.ip, Some(values::ip(s.value)?))),
    ("ssl.port", |web, s| set(&mut web.secure.port, Some(port(s)?))),
    ("ssl.ip", |web, s| set(&mut web.secure.ip, Some(values::ip(s.value)?))),
];

/// After `ssl_options.`, `management.ssl.` or `prometheus.ssl.`.
const TLS_KEYS: &[(&str, Setter<TlsDraft>)] = &[
    ("certfile", |tls, s| set(&mut tls.settings.certificate, s.value.into())),
    ("keyfile", |tls, s| set(&mut tls.settings.key, s.value.into())),
    ("cacertfile", |tls, s| set(&mut tls.settings.authorities, Some(s.value.into()))),
    ("verify", |tls, s| {
        set(
            &mut tls.settings.verify_clients,
            choice(s.value, &[("verify_peer", true), ("verify_none", false)])?,
        )
    }),
    ("fail_if_no_peer_cert", |tls, s| set(&mut tls.require_certificate, Some(switch(s.value)?))),
    ("depth", |tls, s| {
        set(&mut tls.limits_depth, number(s.value, 0..=u8::MAX)? < CHAIN_DEPTH).map(|_| false)
    }),
    ("versions.*", |tls, s| {
        use rustls::version::{TLS12, TLS13};
        let known =
            [("tlsv1.3", Some(&TLS13)), ("tlsv1.2", Some(&TLS12)), ("tlsv1.1", None), ("tlsv1", None)];
        tls.lists_versions = true;
        push(&mut tls.settings.versions, choice(s.value, &known)?)
    }),
    ("ciphers.*", |tls, s| {
        tls.lists_ciphers = true;
        push(&mut tls.settings.ciphers, values::cipher(s.value))
    }),
];

const MECHANISMS: &[(&str, Option<Mechanism>)] = &[
    ("PLAIN", Some(Mechanism::Plain)),
    ("AMQPLAIN", Some(Mechanism::AmqPlain)),
    ("EXTERNAL", Some(Mechanism::External)),
    ("ANONYMOUS", None),
];
const LOGINS: &[(&str, LoginFrom)] =
    &[("distinguished_name", LoginFrom::DistinguishedName), ("common_name", LoginFrom::CommonName)];
const QUEUE_TYPES: &[(&str, QueueKind)] =
    &[("classic", QueueKind::Classic), ("quorum", QueueKind::Quorum), ("stream", QueueKind::Stream)];

fn port(setting: &Setting) -> Parsed<u16> {
    number(setting.value, 0..=u16::MAX)
}

fn name(text: &str) -> Parsed<String> {
    if text.len() > NAME_BYTES {
        Err(format!("expected at most {NAME_BYTES} bytes"))
    } else {
        Ok(text.into())
    }
}

fn metrics_path(text: &str) -> Parsed<String> {
    let path = text.trim_end_matches('/');
    let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte));
    if !is_plain || !path.starts_with('/') || matches!(path, "/healthz" | "/readyz") {
        return Err("expected a path such as /metrics, other than /healthz and /readyz".into());
    }
    Ok(path.into())
}

fn buffer(setting: &Setting) -> Parsed<usize> {
    number(setting.value, 1..=1 << 30)
}

fn milliseconds(setting: &Setting) -> Parsed<u64> {
    number(setting.value, 1..=1 << 48)
}

/// RabbitMQ reads this one size in powers of two.
fn frame_max(text: &str) -> Parsed<u32> {
    let bytes = size(&text.to_lowercase().replace("kb", "kib").replace("mb", "mib"))?;
    number(&bytes.to_string(), 8192..=128 << 20)
}

fn definitions(draft: &mut Draft, setting: &Setting) -> Parsed<bool> {
    set(&mut draft.config.definitions, Some(PathBuf::from(setting.value)))
}

/// An absolute limit wins over a relative one, in whichever order they come.
fn relative(limit: &mut Option<MemoryLimit>, share: f64) -> Parsed<bool> {
    limit.get_or_insert(MemoryLimit::Relative(share));
    Ok(true)
}

pub fn log_level(text: &str) -> Parsed<LevelFilter> {
    use LevelFilter as Level;
    let levels = [
        ("debug", Level::DEBUG),
        ("info", Level::INFO),
        ("notice", Level::INFO),
        ("warning", Level::WARN),
        ("error", Level::ERROR),
        ("critical", Level::ERROR),
        ("none", Level::OFF),
    ];
    choice(text, &levels)
}

/// None if no key of the table matches.
fn apply<T>(
    table: &[(&str, Setter<T>)],
    prefix: &str,
    target: &mut T,
    setting: &Setting,
) -> Option<Parsed<bool>> {
    let key = setting.key.strip_prefix(prefix)?;
    let (pattern, setter) = table.iter().find(|(pattern, _)| foreign::matches(pattern, key))?;
    Some(setter(target, &Setting { name: &key[pattern.trim_end_matches('*').len()..], ..*setting }))
}

impl Draft {
    pub fn set(&mut self, key: &str, value: &str) -> Parsed<()> {
        let setting = &Setting { key, name: "", value };
        let known = apply(KEYS, "", self, setting)
            .or_else(|| apply(WEB_KEYS, "management.", &mut self.management, setting))
            .or_else(|| apply(WEB_KEYS, "prometheus.", &mut self.prometheus, setting))
            .or_else(|| apply(TLS_KEYS, "ssl_options.", &mut self.amqp_tls, setting))
            .or_else(|| apply(TLS_KEYS, "management.ssl.", &mut self.management.tls, setting))
            .or_else(|| apply(TLS_KEYS, "prometheus.ssl.", &mut self.prometheus.tls, setting));
        match known {
            Some(Ok(true)) => return Ok(()),
            Some(Ok(false)) => {}
            Some(Err(cause)) => return Err(cause),
            None if foreign::can_ignore(key, value)? => {}
            None => return Err(format!("there is no such key; did you mean {}?", nearest(key))),
        }
        self.unused.push(key.into());
        Ok(())
    }
}

fn nearest(key: &str) -> String {
    fn patterns<T>(table: &'static [(&str, T)], prefixes: &'static [&str]) -> impl Iterator<Item = String> {
        prefixes
            .iter()
            .flat_map(move |prefix| table.iter().map(move |(pattern, _)| format!("{prefix}{pattern}")))
    }
    let key = key.to_lowercase();
    // A pattern's `*` takes the key's own ending, or a number if the key has none.
    let complete = |pattern: String| {
        let ending = key.splitn(pattern.split('.').count(), '.').nth(pattern.split('.').count() - 1);
        pattern.replace('*', ending.unwrap_or("1"))
    };
    patterns(KEYS, &[""])
        .chain(patterns(WEB_KEYS, &["management.", "prometheus."]))
        .chain(patterns(TLS_KEYS, &["ssl_options.", "management.ssl.", "prometheus.ssl."]))
        .chain(foreign::patterns())
        .map(complete)
        .min_by_key(|candidate| strsim::damerau_levenshtein(candidate, &key))
        .unwrap_or_default()
}
