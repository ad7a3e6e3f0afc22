//! A listener's certificates and TLS rules, which can be read again while it runs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, SupportedCipherSuite, SupportedProtocolVersion};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::key_exchange::{self, NotingOffers};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsSettings {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authorities that vouch for clients, and that complete our own chain.
    pub authorities: Option<PathBuf>,
    pub verify_clients: bool,
    pub require_client_certificate: bool,
    /// Empty for TLS 1.2 and 1.3.
    pub versions: Vec<&'static SupportedProtocolVersion>,
    /// Empty for all that we have.
    pub ciphers: Vec<SupportedCipherSuite>,
    pub login_from: LoginFrom,
}

/// The part of a client's certificate that is its user name for an EXTERNAL login.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LoginFrom {
    #[default]
    DistinguishedName,
    CommonName,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {what} from {path:?}: {cause}")]
    Read { what: &'static str, path: PathBuf, cause: pem::Error },
    #[error("cannot use {path:?}: {cause}")]
    Unusable { path: PathBuf, cause: String },
    #[error("none of the listed TLS ciphers suits the listed TLS versions")]
    NoCipher,
}

pub struct Tls {
    settings: TlsSettings,
    /// With the time at which the first certificate of the chain to expire does so.
    config: RwLock<(Arc<ServerConfig>, SystemTime)>,
}

impl Tls {
    pub fn load(settings: TlsSettings) -> Result<Arc<Self>, TlsError> {
        Ok(Arc::new(Self { config: RwLock::new(settings.read()?), settings }))
    }

    /// Later connections use the files as they are now. After an error they use the old ones.
    pub fn reload(&self) -> Result<(), TlsError> {
        let config = self.settings.read()?;
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = config;
        Ok(())
    }

    pub fn config(&self) -> Arc<ServerConfig> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    pub fn expires_at(&self) -> SystemTime {
        self.config.read().unwrap_or_else(PoisonError::into_inner).1
    }

    /// The user that a client's verified certificate names.
    pub(super) fn certificate_name(&self, session: &ServerConnection) -> Option<String> {
        let certificate = Certificate::from_der(session.peer_certificates()?.first()?).ok()?;
        let subject = certificate.tbs_certificate().subject();
        match self.settings.login_from {
            LoginFrom::DistinguishedName => Some(subject.to_string()),
            LoginFrom::CommonName => Some(subject.common_name().ok()??.value().into_owned()),
        }
    }
}

impl TlsSettings {
    fn read(&self) -> Result<(Arc<ServerConfig>, SystemTime), TlsError> {
        let mut chain = read_certificates(&self.certificate)?;
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(|cause| TlsError::Read {
            what: "an unencrypted private key",
            path: self.key.clone(),
            cause,
        })?;
        let versions = if self.versions.is_empty() { rustls::ALL_VERSIONS } else { &self.versions };
        let mut provider = CryptoProvider { kx_groups: key_exchange::groups(), ..cryptography() };
        provider.cipher_suites.retain(|suite| self.ciphers.is_empty() || self.ciphers.contains(suite));
        provider.cipher_suites.sort_by_key(wears_out);
        let provider = Arc::new(provider);
        let builder = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(versions);
        let builder = builder.map_err(|_| TlsError::NoCipher)?;
        let authorities = self.authorities.as_deref().map(read_certificates).transpose()?.unwrap_or_default();
        complete_chain(&mut chain, &authorities);
        let builder = if self.verify_clients {
            let path = self.authorities.as_deref().unwrap_or(&self.certificate);
            let mut roots = RootCertStore::empty();
            for authority in authorities {
                roots.add(authority).map_err(|error| unusable(path, error))?;
            }
            let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            if !self.require_client_certificate {
                verifier = verifier.allow_unauthenticated();
            }
            builder.with_client_cert_verifier(verifier.build().map_err(|error| unusable(path, error))?)
        } else {
            builder.with_no_client_auth()
        };
        let parsed = chain.iter().filter_map(|certificate| Certificate::from_der(certificate).ok());
        let expiries =
            parsed.map(|certificate| certificate.tbs_certificate().validity().not_after.to_system_time());
        let expires_at = expiries.min().unwrap_or(SystemTime::UNIX_EPOCH);
        let mut config = builder.with_single_cert(chain, key).map_err(|error| unusable(&self.key, error))?;
        config.ignore_client_order = true;
        config.cert_resolver = Arc::new(NotingOffers(config.cert_resolver));
        Ok((Arc::new(config), expires_at))
    }
}

/// TLS 1.2 cannot renew its keys, so rustls ends a connection once it has sent as many records as its cipher
/// is good for. With AES-GCM a busy consumer gets there in hours.
fn wears_out(suite: &SupportedCipherSuite) -> bool {
    matches!(suite, SupportedCipherSuite::Tls12(suite) if suite.common.confidentiality_limit < u64::MAX)
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
pub fn cryptography() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn unusable(path: &Path, cause: impl ToString) -> TlsError {
    TlsError::Unusable { path: path.to_owned(), cause: cause.to_string() }
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|cause| TlsError::Read { what: "a certificate", path: path.to_owned(), cause })
}

/// RabbitMQ sends the intermediate certificates that it finds among the authorities, so many
/// installations keep them only there.
fn complete_chain(chain: &mut Vec<CertificateDer<'static>>, authorities: &[CertificateDer<'static>]) {
    let names = |der: &CertificateDer| {
        let certificate = Certificate::from_der(der).ok()?;
        Some((
            certificate.tbs_certificate().subject().clone(),
            certificate.tbs_certificate().issuer().clone(),
        ))
    };
    while let Some((_, wanted)) = chain.last().and_then(names) {
        let is_next = |der: &&CertificateDer<'static>| {
            !chain.contains(der)
                && names(der).is_some_and(|(subject, issuer)| subject == wanted && subject != issuer)
        };
        let Some(next) = authorities.iter().find(is_next) else { return };
        chain.push(next.clone());
    }
}
