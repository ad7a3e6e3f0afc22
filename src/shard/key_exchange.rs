//! Keeps P-384 for the clients that offer nothing cheaper.
//!
//! rustls ranks it above X25519 and P-256 whatever the provider's order, which would cost nearly every client a
//! second round trip, and its shard two milliseconds. It shows a hello to the certificate's resolver and then, in
//! the same call, asks each group whether it is usable. So the one tells the other.

use std::cell::Cell;
use std::sync::Arc;

use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::crypto::{ActiveKeyExchange, SupportedKxGroup};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{NamedGroup, ProtocolVersion};

thread_local! {
    static HAS_CHEAPER_OFFER: Cell<bool> = const { Cell::new(false) };
}

/// For a server whose resolver is a [`NotingOffers`].
pub fn groups() -> Vec<&'static dyn SupportedKxGroup> {
    vec![X25519, SECP256R1, &LastResort]
}

#[derive(Debug)]
pub struct NotingOffers(pub Arc<dyn ResolvesServerCert>);

impl ResolvesServerCert for NotingOffers {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let offers = hello.named_groups().unwrap_or_default();
        HAS_CHEAPER_OFFER.set(offers.contains(&X25519.name()) || offers.contains(&SECP256R1.name()));
        self.0.resolve(hello)
    }
}

#[derive(Debug)]
struct LastResort;

impl SupportedKxGroup for LastResort {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        SECP384R1.start()
    }

    fn name(&self) -> NamedGroup {
        SECP384R1.name()
    }

    fn usable_for_version(&self, _: ProtocolVersion) -> bool {
        !HAS_CHEAPER_OFFER.get()
    }
}
