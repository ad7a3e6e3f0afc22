//! Calls a broker's HTTP API: the one that `LEVERET_URL` names, or else the local one.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{self, Runtime};
use tokio_rustls::TlsConnector;

use crate::cli::{Outcome, web};
use crate::shard::cryptography;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub struct Api {
    runtime: Runtime,
    broker: Broker,
}

enum Broker {
    Local(PathBuf),
    Remote { host: String, port: u16, tls: bool, prefix: String, login: Option<String> },
}

/// Joins names into a path under `/api`, whatever characters they have.
pub fn path(names: &[&str]) -> String {
    names.iter().map(|name| format!("/{}", utf8_percent_encode(name, ESCAPED))).collect()
}

impl Api {
    pub fn find(data_folder: impl FnOnce() -> Outcome<PathBuf>, names_folder: bool) -> Outcome<Self> {
        let broker = match env::var("LEVERET_URL").ok().filter(|url| !url.is_empty()) {
            Some(_) if names_folder => {
                return Err("both --data-dir and LEVERET_URL name a broker; leave one out".into());
            }
            // The URL is not quoted, as it holds a password.
            Some(url) => Broker::at(&url).ok_or(
                "LEVERET_URL must look like http://user:password@host:15672, with special characters as %XX",
            )?,
            None => Broker::Local(data_folder()?),
        };
        Ok(Self { runtime: runtime::Builder::new_current_thread().enable_all().build()?, broker })
    }

    pub fn get(&self, path: &str) -> Outcome<Value> {
        self.call(Method::GET, path, String::new(), None)
    }

    /// None if there is no such thing.
    pub fn find_one(&self, path: &str) -> Outcome<Option<Value>> {
        match self.exchange(Method::GET, path, String::new(), None)? {
            (StatusCode::NOT_FOUND, _) => Ok(None),
            answer => interpret(answer).map(Some),
        }
    }

    pub fn put(&self, path: &str, body: &Value) -> Outcome<Value> {
        self.call(Method::PUT, path, body.to_string(), None)
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Outcome<Value> {
        self.call(Method::POST, path, body.to_string(), None)
    }

    pub fn delete(&self, path: &str) -> Outcome<Value> {
        self.call(Method::DELETE, path, String::new(), None)
    }

    pub fn call(&self, method: Method, path: &str, body: String, reason: Option<&str>) -> Outcome<Value> {
        interpret(self.exchange(method, path, body, reason)?)
    }

    fn exchange(&self, method: Method, path: &str, body: String, reason: Option<&str>) -> Outcome<Answer> {
        let mut request = Request::builder().method(method).header(CONTENT_TYPE, "application/json");
        if let Some(reason) = reason {
            request = request.header("x-reason", reason.as_bytes());
        }
        let body = Full::new(Bytes::from(body));
        self.runtime.block_on(async {
            match &self.broker {
                Broker::Local(folder) => {
                    let stream = web::connect_owner(folder).await.map_err(|error| {
                        format!(
                            "cannot reach a broker with its data in {folder:?}: {error}; start one, run this as \
                             its user, or name another with --data-dir or LEVERET_URL"
                        )
                    })?;
                    send(stream, request.uri(format!("/api{path}")).header(HOST, "localhost").body(body)?).await
                }
                Broker::Remote { host, port, tls, prefix, login } => {
                    let address = format!("{host}:{port}");
                    request = request.uri(format!("{prefix}/api{path}")).header(HOST, &address);
                    if let Some(login) = login {
                        request = request.header(AUTHORIZATION, login);
                    }
                    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await;
                    let unreachable = |error: std::io::Error| format!("cannot reach {address}: {error}");
                    let stream = connected.unwrap_or_else(|late| Err(late.into())).map_err(unreachable)?;
                    if !tls {
                        return send(stream, request.body(body)?).await;
                    }
                    let name = host.trim_matches(['[', ']']).to_owned().try_into()?;
                    send(connector()?.connect(name, stream).await.map_err(unreachable)?, request.body(body)?).await
                }
            }
        })
    }
}

impl Broker {
    fn at(url: &str) -> Option<Self> {
        // The parser cuts a fragment off, and would take what is left of the login for a host.
        let url: Uri = Some(url.trim()).filter(|url| !url.contains('#'))?.parse().ok()?;
        let (tls, usual_port) = match url.scheme_str()? {
            "http" => (false, 15672),
            "https" => (true, 15671),
            _ => return None,
        };
        // A slash or question mark in a password would leave the rest of it in the path.
        if url.path().contains('@') || url.query().is_some() {
            return None;
        }
        let login = url.authority()?.as_str().rsplit_once('@').map(|(login, _)| {
            format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(login).collect::<Vec<_>>()))
        });
        let prefix = url.path().trim_end_matches('/').trim_end_matches("/api").to_owned();
        Some(Self::Remote {
            host: url.host()?.into(),
            port: url.port_u16().unwrap_or(usual_port),
            tls,
            prefix,
            login,
        })
    }
}

/// Trusts the system's authorities, or those in `SSL_CERT_FILE`.
fn connector() -> Outcome<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config =
        ClientConfig::builder_with_provider(cryptography().into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}

type Answer = (StatusCode, Bytes);

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Outcome<Answer> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response =
        sender.send_request(request).await.map_err(|error| format!("no HTTP answer came: {error}"))?;
    Ok((response.status(), response.collect().await?.to_bytes()))
}

fn interpret((status, body): Answer) -> Outcome<Value> {
    let value = if body.is_empty() { Ok(Value::Null) } else { serde_json::from_slice::<Value>(&body) };
    if status.is_success() {
        return Ok(value.map_err(|_| "the answer is not JSON; is that the broker's HTTP port?")?);
    }
    // A refused policy's reason comes in paragraphs, as RabbitMQ's does.
    let reason =
        value.ok().and_then(|value| Some(value["reason"].as_str()?.trim_end().replace("\n\n", ": ")));
    let hint = if status == StatusCode::UNAUTHORIZED { "; check the login in LEVERET_URL" } else { "" };
    Err(format!("{} (HTTP {}){hint}", reason.unwrap_or_else(|| "refused".into()), status.as_u16()).into())
}
