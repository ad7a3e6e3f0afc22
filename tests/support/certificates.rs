//! A certificate authority that lives as long as one test.

use std::net::{SocketAddr, TcpStream};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::Launch;
use super::wire::{self, Wire};

pub type TlsWire = Wire<StreamOwned<ClientConnection, TcpStream>>;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn named(name: &str, is_ca: IsCa) -> CertificateParams {
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Shop");
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = is_ca;
    params
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let params = named(name, IsCa::Ca(BasicConstraints::Unconstrained));
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn intermediate(&self) -> Self {
        let params = named("intermediate", IsCa::Ca(BasicConstraints::Unconstrained));
        Self(CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &self.0).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    fn issue(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (named(name, IsCa::NoCa).signed_by(&key, &self.0).unwrap(), key)
    }

    /// Writes `tls/ca.pem`, `tls/server.pem` and `tls/server.key` into the broker's folder.
    pub fn equip(&self, launch: &Launch) {
        let (certificate, key) = self.issue("server");
        std::fs::create_dir_all(launch.path("tls")).unwrap();
        for (name, text) in
            [("ca.pem", self.pem()), ("server.pem", certificate.pem()), ("server.key", key.serialize_pem())]
        {
            std::fs::write(launch.path("tls").join(name), text).unwrap();
        }
    }

    /// A client that trusts this authority, and perhaps has a certificate from one in some name.
    pub fn dial(&self, address: SocketAddr, identity: Option<(&Authority, &str)>) -> TlsWire {
        self.dial_with(leveret::shard::cryptography(), address, identity)
    }

    pub fn dial_with(
        &self,
        provider: CryptoProvider,
        address: SocketAddr,
        identity: Option<(&Authority, &str)>,
    ) -> TlsWire {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let config = ClientConfig::builder_with_provider(provider.into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let config = match identity.map(|(issuer, name)| issuer.issue(name)) {
            Some((certificate, key)) => {
                config.with_client_auth_cert(vec![certificate.into()], PrivateKeyDer::from(key)).unwrap()
            }
            None => config.with_no_client_auth(),
        };
        let session = ClientConnection::new(config.into(), address.ip().into()).unwrap();
        Wire::over(StreamOwned::new(session, wire::connect(address)))
    }
}
