//! Where a broker is, from an `amqp://` or `amqps://` URL.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

/// The option that names a broker. It is parsed late, because clap would print a bad value, password and all.
#[derive(clap::Args)]
pub struct Url {
    /// The broker: amqp://USER:PASSWORD@HOST:PORT/VHOST, or amqps://…?cacertfile=PATH
    #[arg(
        long,
        env = "LEVERET_LOADGEN_URL",
        hide_env_values = true,
        default_value = "amqp://127.0.0.1:5672"
    )]
    url: String,
}

impl Url {
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.url.parse()
    }
}

#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub vhost: String,
    pub tls: Option<Arc<ClientConfig>>,
}

impl FromStr for Endpoint {
    type Err = anyhow::Error;

    /// Errors do not repeat the URL, which may hold a password.
    fn from_str(url: &str) -> Result<Self> {
        const FORM: &str = "a broker's URL is amqp://USER:PASSWORD@HOST:PORT/VHOST, or the same with amqps";
        let url: http::Uri = url.parse().context(FORM)?;
        let authority = url.authority().context(FORM)?;
        let (tls, default_port) = match (url.scheme_str().map(str::to_lowercase).as_deref(), url.query()) {
            (Some("amqp"), None) => (None, 5672),
            (Some("amqps"), None) => (Some(trusting(rustls_native_certs::load_native_certs().certs)?), 5671),
            (Some("amqps"), Some(query)) if query.starts_with("cacertfile=") && !query.contains('&') => {
                let path = decode(&query["cacertfile=".len()..])?;
                let roots = CertificateDer::pem_file_iter(&path).and_then(Iterator::collect);
                (Some(trusting(roots.with_context(|| format!("cannot read {path:?}"))?)?), 5671)
            }
            (Some("amqp" | "amqps"), Some(_)) => bail!("the only URL parameter is cacertfile, with amqps"),
            _ => bail!(FORM),
        };
        let (login, place) = authority.as_str().rsplit_once('@').unwrap_or(("guest", authority.as_str()));
        let (user, password) = login.split_once(':').unwrap_or((login, "guest"));
        let port = place[authority.host().len()..].strip_prefix(':');
        Ok(Self {
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: port.map_or(Ok(default_port), str::parse).context("the URL's port is not valid")?,
            user: decode(user)?,
            password: decode(password)?,
            vhost: match url.path().strip_prefix('/') {
                None | Some("") => "/".to_owned(),
                Some(vhost) => decode(vhost)?,
            },
            tls,
        })
    }
}

fn decode(text: &str) -> Result<String> {
    Ok(percent_decode_str(text).decode_utf8().context("the URL's escapes are not UTF-8")?.into_owned())
}

fn trusting(certificates: Vec<CertificateDer>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    if roots.add_parsable_certificates(certificates).0 == 0 {
        bail!("found no certificate to trust: name a PEM file with ?cacertfile=PATH");
    }
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    let mut provider = rustls::crypto::ring::default_provider();
    // As OpenSSL's and Java's clients do. With P-384, a handshake would measure little else.
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    let provider = Arc::new(provider);
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()))
}

/// Leaves the login out, so that it can go into messages and reports.
impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.tls.is_some() { "amqps" } else { "amqp" };
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(formatter, "{scheme}://{open}{}{close}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(url: &str) -> String {
        let endpoint: Endpoint = url.parse().unwrap();
        format!("{endpoint} {} {} {}", endpoint.user, endpoint.password, endpoint.vhost)
    }

    #[test]
    fn missing_parts_take_the_usual_defaults() {
        assert_eq!(parts("amqp://localhost"), "amqp://localhost:5672 guest guest /");
        assert_eq!(parts("AMQP://[::1]:7/"), "amqp://[::1]:7 guest guest /");
    }

    #[test]
    fn escapes_are_decoded() {
        assert_eq!(parts("amqp://a%40b:p%3A%2F@host:1/%2Fshop"), "amqp://host:1 a@b p:/ /shop");
    }

    #[test]
    fn a_bad_url_is_refused_without_showing_its_password() {
        for url in ["http://u:secret@h", "amqp://u:secret@h:99999", "amqp://u:secret@h?x=1", "secret"] {
            let error = url.parse::<Endpoint>().err().expect(url);
            assert!(!format!("{error:#}").contains("secret"), "{error:#}");
        }
    }
}
