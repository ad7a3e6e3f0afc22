//! TLS for AMQP and HTTP.

use std::fs;
use std::io::Read;

use rustix::process::Signal;

use crate::support::certificates::Authority;
use crate::support::{Broker, Launch, eventually, run, succeeded, wire};

fn launch(authority: &Authority, settings: &str) -> Launch {
    let launch = Launch::new(2).config(&format!(
        "listeners.ssl.default = 127.0.0.1:0\nssl_options.cacertfile = tls/ca.pem\n\
         ssl_options.certfile = tls/server.pem\nssl_options.keyfile = tls/server.key\n{settings}"
    ));
    authority.equip(&launch);
    launch
}

fn is_trusted_by(broker: &Broker, authority: &Authority) -> bool {
    authority.dial(broker.address("amqps://"), None).log_in("guest", "guest", "/").is_ok()
}

#[test]
fn small_and_large_messages_pass_over_each_version() {
    let authority = Authority::new("root");
    for (name, version) in [("tlsv1.2", 0x0303), ("tlsv1.3", 0x0304)] {
        let broker = launch(&authority, &format!("ssl_options.versions.1 = {name}")).start();
        let mut client =
            authority.dial(broker.address("amqps://"), None).log_in("guest", "guest", "/").unwrap();
        assert_eq!(client.stream.conn.protocol_version(), Some(version.into()));
        if let Some(rustls::SupportedCipherSuite::Tls12(suite)) = client.stream.conn.negotiated_cipher_suite()
        {
            assert_eq!(suite.common.confidentiality_limit, u64::MAX, "its keys would be used up");
        }
        client.declare("private");
        let bodies = [1, 20_000, 9 << 20, 0].map(|size| vec![size as u8 + 1; size]);
        bodies.iter().for_each(|body| client.publish("", "private", body).flush().unwrap());
        client.consume("private", true);
        bodies.iter().for_each(|body| assert!(client.delivery() == *body));
    }
}

#[test]
fn the_health_check_knows_when_the_certificate_expires() {
    // Ours are made to last until the year 4096.
    let broker = launch(&Authority::new("root"), "").start();
    broker.api().expect(200, "GET /api/health/checks/certificate-expiration/6/months", "");
    let failed =
        broker.api().expect(503, "GET /api/health/checks/certificate-expiration/3000/years", "").json();
    assert_eq!(failed["expired"][0]["port"], broker.address("amqps://").port());
}

#[test]
fn a_certificate_logs_in_as_the_user_that_it_names() {
    let (authority, stranger) = (Authority::new("root"), Authority::new("stranger"));
    for (part, user) in [("distinguished_name", "CN=till,O=Shop"), ("common_name", "till")] {
        let settings = "ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = false\n\
                        auth_mechanisms.1 = EXTERNAL\ndefault_pass = unused";
        let broker =
            launch(&authority, &format!("{settings}\nssl_cert_login_from = {part}\ndefault_user = {user}"))
                .start();
        let log_in =
            |identity| authority.dial(broker.address("amqps://"), identity).log_in_by("EXTERNAL", "", "/");
        assert_eq!(log_in(Some((&authority, "till"))).unwrap().declare("receipts"), 0);
        for identity in [Some((&authority, "other")), Some((&stranger, "till")), None] {
            assert!(log_in(identity).is_err());
        }
    }
}

#[test]
fn a_client_without_the_demanded_certificate_is_told_why() {
    let authority = Authority::new("root");
    let broker = launch(&authority, "ssl_options.verify = verify_peer").start();
    let refused =
        authority.dial(broker.address("amqps://"), None).log_in("guest", "guest", "/").err().unwrap();
    assert!(format!("{refused:?}").contains("CertificateRequired"), "{refused:?}");
}

#[test]
fn intermediates_among_the_authorities_complete_our_chain() {
    let root = Authority::new("root");
    let intermediate = root.intermediate();
    let broker = launch(&intermediate, "").file("tls/ca.pem", root.pem() + &intermediate.pem()).start();
    assert!(is_trusted_by(&broker, &root));
}

#[test]
fn a_hang_up_reloads_certificates_and_keeps_the_old_ones_if_the_new_are_broken() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let broker = launch(&old, "").start();
    let mut early = old.dial(broker.address("amqps://"), None).log_in("guest", "guest", "/").unwrap();
    fs::write(broker.launch().path("tls/server.key"), "half written").unwrap();
    broker.signal(Signal::HUP);
    broker.await_log("kept the old");
    assert!(is_trusted_by(&broker, &old));
    new.equip(broker.launch());
    broker.signal(Signal::HUP);
    eventually("the new certificate is used", || is_trusted_by(&broker, &new).then_some(()));
    assert_eq!(early.declare("unharmed"), 0);
}

#[test]
fn a_key_of_another_certificate_stops_the_start() {
    let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    let refusal = launch(&Authority::new("root"), "").file("tls/server.key", key).refusal();
    assert!(refusal.contains("tls/server.key"), "{refusal}");
}

#[test]
fn a_client_that_never_begins_its_handshake_is_dropped() {
    let broker = launch(&Authority::new("root"), "handshake_timeout = 100").start();
    assert_eq!(wire::connect(broker.address("amqps://")).read(&mut [0]).unwrap(), 0);
}

#[test]
fn the_commands_reach_a_broker_over_https_only_if_they_trust_it() {
    let settings = "management.ssl.ip = 127.0.0.1\nmanagement.ssl.port = 0\n\
                    management.ssl.certfile = tls/server.pem\nmanagement.ssl.keyfile = tls/server.key";
    let broker =
        launch(&Authority::new("root"), settings).file("other.pem", Authority::new("other").pem()).start();
    let status = |trusted| {
        let url = format!("https://guest:guest@{}", broker.address("https://"));
        run(broker.launch().leveret().arg("status").env("LEVERET_URL", url).env("SSL_CERT_FILE", trusted), "")
    };
    assert!(succeeded(status("tls/ca.pem")).contains("amqp/ssl"));
    assert_eq!(status("other.pem").status.code(), Some(1));
}

#[test]
fn the_costly_curve_is_only_for_clients_that_offer_no_other() {
    use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
    let authority = Authority::new("root");
    for version in ["tlsv1.2", "tlsv1.3"] {
        let mut launch = launch(&authority, &format!("ssl_options.versions.1 = {version}"));
        launch.shards = 1;
        let broker = launch.start();
        for offers in [&[X25519, SECP256R1, SECP384R1][..], &[SECP384R1], &[SECP256R1, SECP384R1]] {
            let mut provider = leveret::shard::cryptography();
            provider.kx_groups = offers.to_vec();
            let client = authority.dial_with(provider, broker.address("amqps://"), None);
            let session = client.log_in("guest", "guest", "/").unwrap().stream.conn;
            assert_eq!(session.negotiated_key_exchange_group().unwrap().name(), offers[0].name());
            assert_eq!(session.handshake_kind(), Some(rustls::HandshakeKind::Full));
        }
    }
}
