//! A small blocking client of the HTTP API.

use std::io::{Read, Write};
use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

#[derive(Clone)]
pub struct Api {
    address: SocketAddr,
    headers: String,
}

pub struct Answer {
    pub status: u16,
    pub head: String,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{} {}", self.head, self.text))
    }
}

impl Api {
    pub fn anonymous(address: SocketAddr) -> Self {
        Self { address, headers: String::new() }
    }

    pub fn new(address: SocketAddr, user: &str, password: &str) -> Self {
        let credentials = BASE64_STANDARD.encode(format!("{user}:{password}"));
        Self::anonymous(address).with("Authorization", &format!("Basic {credentials}"))
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        Self { address: self.address, headers: format!("{}{header}: {value}\r\n", self.headers) }
    }

    /// `line` is a method and a path. HTTP/1.0 spares us chunks.
    pub fn send(&self, line: &str, body: impl ToString) -> Answer {
        let (mut stream, body, Self { address, headers }) =
            (super::wire::connect(self.address), body.to_string(), self);
        let length = body.len();
        let request =
            format!("{line} HTTP/1.0\r\nHost: {address}\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
        stream.write_all(request.as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        let (head, text) = answer.split_once("\r\n\r\n").unwrap();
        Answer { status: head[9..12].parse().unwrap(), head: head.into(), text: text.into() }
    }

    #[track_caller]
    pub fn expect(&self, status: u16, line: &str, body: impl ToString) -> Answer {
        let answer = self.send(line, body);
        assert_eq!(answer.status, status, "{line}: {}", answer.text);
        answer
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.expect(200, &format!("GET /api/{path}"), "").json()
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        let answer = self.send(&format!("PUT /api/{path}"), body);
        assert!(matches!(answer.status, 201 | 204), "{path}: {}", answer.text);
    }
}
