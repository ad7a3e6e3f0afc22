use std::fs;

use super::*;

const SAMPLE: &str = include_str!("../../../tests/samples/rabbitmq.conf");

fn load_with(
    bytes: impl AsRef<[u8]>,
    mut flags: Flags,
    variables: &[(&str, &str)],
) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    flags.config = vec![folder.path().join("rabbitmq.conf")];
    fs::write(&flags.config[0], bytes).unwrap();
    let environment =
        |name: &str| variables.iter().find(|(it, _)| *it == name).map(|&(_, value)| value.into());
    Config::load(&flags, &environment).map_err(|error| error.to_string())
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    load_with(bytes, Flags::default(), &[])
}

fn ports(config: &Config) -> Vec<String> {
    let describe =
        |it: &Listen| format!("{:?} {}{}", it.service, it.address, it.tls.as_ref().map_or("", |_| " TLS"));
    config.listeners.iter().map(describe).collect()
}

#[test]
fn with_no_settings_only_loopback_is_served() {
    assert_eq!(ports(&load("").unwrap()), ["Amqp 127.0.0.1:5672", "Http 127.0.0.1:15672"]);
}

#[test]
fn the_sample_reads_as_it_does_in_rabbitmq() {
    let config = load(SAMPLE).unwrap();
    assert_eq!(
        ports(&config),
        ["Amqp [::]:5672", "Amqp [::]:5671 TLS", "Http [::]:15672", "Prometheus [::]:15692"]
    );
    let tls = config.listeners[1].tls.as_ref().unwrap();
    assert!(tls.verify_clients && !tls.require_client_certificate);
    let client = &config.client;
    assert_eq!((client.heartbeat_seconds, client.channel_max, client.frame_max), (30, 512, 131_072));
    assert_eq!((client.max_message_size, client.consumer_timeout_ms), (32 << 20, Some(21_600_000)));
    assert!(matches!(config.disk_free, Some(MemoryLimit::Bytes(4_000_000_000))));
    assert_eq!((config.topology.cluster_name.as_str(), config.log_format), ("shop-prod", LogFormat::Json));
    assert!(config.unused.contains(&"cluster_partition_handling".into()));
    assert!(!config.unused.iter().any(|key| key.starts_with("ssl_options") || key.starts_with("loopback")));
}

#[test]
fn line_ends_and_byte_order_marks_change_nothing() {
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in
        [windows.as_bytes(), &wide, SAMPLE.replace('\n', "\r").as_bytes(), SAMPLE.trim_end().as_bytes()]
    {
        assert_eq!(format!("{:?}", load(saved)), format!("{:?}", load(SAMPLE)));
    }
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = "listeners.tcp.1 = ::1:1\nmanagement.tcp.port = 2\ndefault_user = a\ndefault_pass = secret\n\
                heartbeat = 1\nheartbeat = 2";
    let flags = Flags { http_listen: vec![Addresses(Vec::new())], ..Flags::default() };
    let config = load_with(file, flags, &[("RABBITMQ_DEFAULT_USER", "b")]).unwrap();
    assert_eq!(ports(&config), ["Amqp [::1]:1"]);
    assert_eq!((config.first.user.as_deref(), config.client.heartbeat_seconds), (Some("b"), 2));
    assert!(!format!("{config:?}").contains("secret"));
}

#[test]
fn a_fault_is_named_with_its_line_and_a_remedy() {
    let tls = "listeners.ssl.1 = 1\nssl_options.certfile = a\n";
    for (file, expected) in [
        (
            "\n# note\nhartbeat = 5",
            "rabbitmq.conf:3: hartbeat: there is no such key; did you mean heartbeat?",
        ),
        ("Heartbeat = 5", "did you mean heartbeat?"),
        ("listener.tcp.default = 5672", "did you mean listeners.tcp.default?"),
        ("ssl_options.verfy = verify_peer", "did you mean ssl_options.verify?"),
        ("net_tick_time = 1", "did you mean net_ticktime?"),
        ("heartbeat = 1m", ":1: heartbeat: expected a number from 0 to 65535, not \"1m\""),
        ("ssl_options.verify = true", "expected verify_peer or verify_none"),
        ("disk_free_limit.absolute = lots", "expected a size"),
        ("vm_memory_high_watermark.relative = NaN", "expected a number from 0 to 1"),
        ("auth_backends.1 = ldap", "cannot be honoured"),
        ("proxy_protocol = true", "cannot be honoured"),
        ("ssl_options.crl_check = peer", "cannot be honoured"),
        ("default_limits.vhosts.1.max_queues = 5", "cannot be honoured"),
        ("default_policies.operator.a.max_length = 5", "cannot be honoured"),
        ("message_interceptors.incoming.set_header_timestamp.overwrite = true", "cannot be honoured"),
        ("auth_mechanisms.1 = ANONYMOUS", "must list PLAIN"),
        ("default_user = admin", "needs a password"),
        ("listeners.ssl.1 = 5671", "ssl_options.certfile must be set"),
        (&format!("{tls}ssl_options.verify = verify_peer"), "cacertfile must be set"),
        (&format!("{tls}ssl_options.fail_if_no_peer_cert = true"), "needs verify = verify_peer"),
        (&format!("{tls}ssl_options.versions.1 = tlsv1.1"), "versions must list"),
        (&format!("{tls}ssl_options.ciphers.1 = RC4-SHA"), "ciphers must list"),
    ] {
        let error = load(file).unwrap_err();
        assert!(error.contains(expected), "{file}: {error}");
    }
}

#[test]
fn settings_that_would_loosen_security_are_left_aside_by_name() {
    let config =
        load("loopback_users.guest = false\nauth_backends.1 = internal\nloopback_users.ops = true").unwrap();
    assert_eq!(config.unused, ["loopback_users.guest", "auth_backends.1"]);
    assert_eq!(config.topology.loopback_users, ["ops"]);
}

#[test]
fn a_closed_or_local_prometheus_listener_stays_so() {
    for (value, expected) in [("none", &[][..]), ("127.0.0.1:9", &["Prometheus 127.0.0.1:9"])] {
        let config = load(format!("prometheus.tcp.listener = {value}\nprometheus.tcp.port = 15692")).unwrap();
        assert_eq!(&ports(&config)[2..], expected);
    }
}
