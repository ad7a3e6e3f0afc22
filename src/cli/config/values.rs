//! Reads the kinds of value that settings have. An error says what was expected.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use rustls::SupportedCipherSuite;
use rustls::crypto::ring::cipher_suite as suites;

pub type Parsed<T> = Result<T, String>;

/// With IPv4 too, and with IPv4 alone where the kernel has no IPv6.
pub const ALL_INTERFACES: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

pub fn number<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Parsed<T> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}, not {text:?}", range.start(), range.end()))
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("expected {}, not {text:?}", names.join(" or "))
    })
}

pub fn switch(text: &str) -> Parsed<bool> {
    choice(text, &[("true", true), ("false", false)])
}

/// MB is 10⁶ and MiB 2²⁰, as in RabbitMQ.
pub fn size(text: &str) -> Parsed<u64> {
    let size = text.parse::<bytesize::ByteSize>().map(|size| size.as_u64());
    size.map_err(|_| format!("expected a size such as 500MB or 2GiB, not {text:?}"))
}

pub fn ip(text: &str) -> Parsed<IpAddr> {
    if text == "localhost" {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    bare.parse().map_err(|_| format!("expected an IP address such as 127.0.0.1, not {text:?}"))
}

/// RabbitMQ writes IPv6 without brackets: `::1:5672`.
pub fn address(text: &str) -> Parsed<SocketAddr> {
    let parts = text.rsplit_once(':').and_then(|(host, port)| Some((ip(host).ok()?, port.parse().ok()?)));
    parts.map(Into::into).ok_or_else(|| format!("expected an address such as 127.0.0.1:5672, not {text:?}"))
}

pub fn address_or_port(text: &str) -> Parsed<SocketAddr> {
    text.parse().map(|port| SocketAddr::new(ALL_INTERFACES, port)).or_else(|_| address(text))
}

/// By its OpenSSL name. None for one that we lack.
pub fn cipher(name: &str) -> Option<SupportedCipherSuite> {
    Some(match name {
        "TLS_AES_128_GCM_SHA256" => suites::TLS13_AES_128_GCM_SHA256,
        "TLS_AES_256_GCM_SHA384" => suites::TLS13_AES_256_GCM_SHA384,
        "TLS_CHACHA20_POLY1305_SHA256" => suites::TLS13_CHACHA20_POLY1305_SHA256,
        "ECDHE-ECDSA-AES128-GCM-SHA256" => suites::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
        "ECDHE-ECDSA-AES256-GCM-SHA384" => suites::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        "ECDHE-ECDSA-CHACHA20-POLY1305" => suites::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
        "ECDHE-RSA-AES128-GCM-SHA256" => suites::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
        "ECDHE-RSA-AES256-GCM-SHA384" => suites::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
        "ECDHE-RSA-CHACHA20-POLY1305" => suites::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
        _ => return None,
    })
}
