//! Listening sockets: one for each shard on each address, among which the kernel spreads the clients.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use super::Tls;

/// Accepted sockets inherit these from their listener.
#[derive(Clone, Debug, PartialEq)]
pub struct TcpOptions {
    pub backlog: i32,
    pub nodelay: bool,
    pub keepalive: bool,
    pub send_buffer_bytes: Option<usize>,
    pub receive_buffer_bytes: Option<usize>,
}

impl Default for TcpOptions {
    fn default() -> Self {
        Self {
            backlog: 4096,
            nodelay: true,
            keepalive: false,
            send_buffer_bytes: None,
            receive_buffer_bytes: None,
        }
    }
}

/// One address on which clients connect.
pub struct Listener {
    /// With the real port, where port 0 was asked for.
    pub address: SocketAddr,
    pub tls: Option<Arc<Tls>>,
    pub(super) sockets: Vec<TcpListener>,
}

impl Listener {
    pub fn bind(
        address: SocketAddr,
        tls: Option<Arc<Tls>>,
        shard_count: u16,
        options: &TcpOptions,
    ) -> io::Result<Self> {
        // The first is bound before it offers to share its port, so it fails if another broker has that.
        let first = options.socket(address)?;
        first.bind(&address.into())?;
        first.set_reuse_port(true)?;
        first.listen(options.backlog)?;
        let first = TcpListener::from(first);
        let address = first.local_addr()?;
        let mut sockets = vec![first];
        for _ in 1..shard_count {
            let socket = options.socket(address)?;
            socket.set_reuse_port(true)?;
            socket.bind(&address.into())?;
            socket.listen(options.backlog)?;
            sockets.push(socket.into());
        }
        Ok(Self { address, tls, sockets })
    }
}

impl TcpOptions {
    /// A listener that shares its port with no other.
    pub fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = self.socket(address)?;
        socket.bind(&address.into())?;
        socket.listen(self.backlog)?;
        Ok(socket.into())
    }

    /// Whether something listens there. No client can connect to us meanwhile.
    pub fn check_free(&self, address: SocketAddr) -> io::Result<()> {
        self.socket(address)?.bind(&address.into())
    }

    fn socket(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_tcp_nodelay(self.nodelay)?;
        socket.set_keepalive(self.keepalive)?;
        if let Some(bytes) = self.send_buffer_bytes {
            socket.set_send_buffer_size(bytes)?;
        }
        if let Some(bytes) = self.receive_buffer_bytes {
            socket.set_recv_buffer_size(bytes)?;
        }
        Ok(socket)
    }
}
