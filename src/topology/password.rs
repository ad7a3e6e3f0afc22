//! RabbitMQ's password hashes: four bytes of salt, then the digest of the salt and the password.

use std::fmt;

use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

const SALT_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HashAlgorithm {
    #[default]
    Sha256,
    Sha512,
}

impl HashAlgorithm {
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Sha256, Self::Sha512].into_iter().find(|algorithm| algorithm.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "rabbit_password_hashing_sha256",
            Self::Sha512 => "rabbit_password_hashing_sha512",
        }
    }

    fn digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        match self {
            Self::Sha256 => Sha256::new().chain_update(salt).chain_update(password).finalize().to_vec(),
            Self::Sha512 => Sha512::new().chain_update(salt).chain_update(password).finalize().to_vec(),
        }
    }
}

/// The default is no password, which nothing matches.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct PasswordHash {
    pub algorithm: HashAlgorithm,
    pub bytes: Vec<u8>,
}

impl PasswordHash {
    pub fn new(algorithm: HashAlgorithm, password: &str) -> Self {
        let salt: [u8; SALT_BYTES] = getrandom::u32().expect("the kernel has random numbers").to_be_bytes();
        Self { algorithm, bytes: [&salt[..], &algorithm.digest(&salt, password.as_bytes())].concat() }
    }

    /// As in RabbitMQ, an empty password never matches.
    pub fn matches(&self, password: &[u8]) -> bool {
        let (salt, digest) = self.bytes.split_at(SALT_BYTES.min(self.bytes.len()));
        bool::from(self.algorithm.digest(salt, password).ct_eq(digest)) && !password.is_empty()
    }
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.algorithm.name())
    }
}
