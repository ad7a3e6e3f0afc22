//! A socket, with or without TLS, that works the same whether or not it blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::Result;
use rustix::io::Errno;
use rustls::ClientConnection;
use socket2::{Domain, Socket, Type};

use super::Endpoint;

pub struct Transport {
    pub socket: TcpStream,
    tls: Option<Box<ClientConnection>>,
}

impl Transport {
    /// Gives a socket that blocks, for `patience` at most.
    pub fn connect(endpoint: &Endpoint, patience: Duration) -> Result<Self> {
        let mut attempt = Err(ErrorKind::AddrNotAvailable.into());
        for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
            attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, patience));
        }
        Self::over(attempt?, endpoint, patience)
    }

    /// Gives a socket that does not block, and is still connecting.
    pub fn dial(endpoint: &Endpoint, address: SocketAddr, patience: Duration) -> Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        // Closing leaves no TIME_WAIT, in which thousands of connections a second would use up the ports.
        socket.set_linger(Some(Duration::ZERO))?;
        match socket.connect(&address.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error.into()),
            _ => Self::over(socket.into(), endpoint, patience),
        }
    }

    fn over(socket: TcpStream, endpoint: &Endpoint, patience: Duration) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        let Some(config) = &endpoint.tls else { return Ok(Self { socket, tls: None }) };
        let tls = ClientConnection::new(config.clone(), endpoint.host.clone().try_into()?)?;
        Ok(Self { socket, tls: Some(Box::new(tls)) })
    }

    /// Whether a read that did not fill its buffer shows that nothing more is waiting.
    pub fn short_read_drains(&self) -> bool {
        self.tls.is_none()
    }
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.socket.read(buffer) };
        while tls.is_handshaking() {
            tls.complete_io(&mut self.socket)?;
            // What was written during the handshake has waited for its end.
            while tls.wants_write() {
                tls.write_tls(&mut self.socket)?;
            }
        }
        while tls.wants_read() && tls.read_tls(&mut self.socket)? > 0 {
            tls.process_new_packets().map_err(io::Error::other)?;
        }
        tls.reader().read(buffer)
    }
}

impl Write for Transport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write(bytes),
            None => self.socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }
}
