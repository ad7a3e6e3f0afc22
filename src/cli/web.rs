//! Serves an HTTP router on TCP, TLS or the socket that only the data folder's owner can open.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;

use crate::shard::{Room, Tls, canonical};

const OWNER_SOCKET: &str = "owner.sock";
/// How long a client may take over its TLS handshake or a request's head, wait to send one, or read nothing.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(100);

pub async fn serve_tcp(listener: TcpListener, tls: Option<Arc<Tls>>, router: Router, room: Arc<Room>) {
    loop {
        let Ok((stream, remote)) = listener.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        let Some(place) = room.take() else { continue };
        let (router, acceptor) = (router.clone(), tls.as_ref().map(|tls| TlsAcceptor::from(tls.config())));
        let remote = Some(canonical(remote));
        tokio::spawn(async move {
            let _place = place;
            let Some(acceptor) = acceptor else {
                return serve_connection(stream, remote, router, PATIENCE).await;
            };
            if let Ok(Ok(stream)) = timeout(PATIENCE, acceptor.accept(stream)).await {
                serve_connection(stream, remote, router, PATIENCE).await;
            }
        });
    }
}

pub async fn serve_owner(listener: UnixListener, router: Router) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve_connection(stream, None, router.clone(), PATIENCE))),
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    remote: Option<std::net::SocketAddr>,
    router: Router,
    patience: Duration,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        if let Some(remote) = remote {
            request.extensions_mut().insert(ConnectInfo(remote));
        }
        router.call(request)
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(patience);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(patience));
    if let Err(error) = server.serve_connection(TokioIo::new(Box::pin(stream)), service).await {
        tracing::debug!(?remote, "an HTTP connection failed: {error}");
    }
}

/// A socket's path may have only 107 bytes, so we name it through the open folder.
fn owner_socket(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{OWNER_SOCKET}", folder.as_raw_fd()).into()
}

/// The caller holds the folder's lock, so a socket found there is a dead broker's. The umask keeps others out.
pub fn bind_owner(folder: &Path) -> io::Result<UnixListener> {
    remove_owner(folder);
    UnixListener::bind(owner_socket(&File::open(folder)?))
}

pub fn remove_owner(folder: &Path) {
    let _ = fs::remove_file(folder.join(OWNER_SOCKET));
}

pub async fn connect_owner(folder: &Path) -> io::Result<UnixStream> {
    let folder = File::open(folder)?;
    UnixStream::connect(owner_socket(&folder)).await
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_client_that_reads_nothing_is_dropped() {
        let (mut client, server) = tokio::io::duplex(64);
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        let router = Router::new().fallback(async || "x".repeat(1 << 20));
        timeout(PATIENCE, serve_connection(server, None, router, RETRY)).await.unwrap();
    }
}
