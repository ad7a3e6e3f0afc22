//! One client's byte stream, plain or TLS. Nothing here waits: the poller reports when to try again.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use rustls::ServerConnection;
use smallvec::SmallVec;

const PARTS_PER_CALL: usize = 128;
/// The most that one read hands to the engine.
pub const READ_BYTES: usize = 256 * 1024;
/// A read can complete a TLS record that began in the one before.
const TLS_RECORD_BYTES: usize = 17 * 1024;

/// Shared by all the streams of a shard.
pub struct ReadBuffers {
    wire: Vec<u8>,
    plain: Vec<u8>,
}

impl ReadBuffers {
    pub fn new() -> Self {
        Self { wire: vec![0; READ_BYTES], plain: Vec::new() }
    }
}

#[derive(Default)]
pub struct Input<'a> {
    pub bytes: &'a [u8],
    /// More may be waiting, and the poller will not say so.
    pub more: bool,
    /// Nothing follows these bytes.
    pub ended: bool,
}

pub struct Stream {
    tcp: TcpStream,
    tls: Option<Box<ServerConnection>>,
    /// The kernel's buffer is full, so there is no point in sending until the poller says so.
    pub blocked: bool,
    /// The poller has reported the end of the input, which may lie behind a short read.
    pub closing: bool,
}

impl Stream {
    pub fn new(tcp: TcpStream, tls: Option<ServerConnection>) -> Self {
        let tls = tls.map(|mut session| {
            session.set_buffer_limit(Some(READ_BYTES));
            Box::new(session)
        });
        Self { tcp, tls, blocked: false, closing: false }
    }

    pub fn tls(&self) -> Option<&ServerConnection> {
        self.tls.as_deref()
    }

    pub fn remote(&self) -> Option<SocketAddr> {
        self.tcp.peer_addr().ok().map(super::canonical)
    }

    /// Gives [`READ_BYTES`] at most.
    pub fn read<'a>(&mut self, buffers: &'a mut ReadBuffers) -> io::Result<Input<'a>> {
        let limit = if self.tls.is_some() { READ_BYTES - TLS_RECORD_BYTES } else { READ_BYTES };
        let input = self.read_wire(&mut buffers.wire[..limit])?;
        let Some(session) = &mut self.tls else { return Ok(input) };
        buffers.plain.clear();
        let closed = decrypt(session, input.bytes, &mut buffers.plain)?;
        Ok(Input { bytes: &buffers.plain, more: input.more, ended: input.ended || closed })
    }

    /// Reads and drops what a closing client still sends.
    pub fn discard<'a>(&mut self, buffers: &'a mut ReadBuffers) -> io::Result<Input<'a>> {
        self.read_wire(&mut buffers.wire)
    }

    fn read_wire<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Input<'a>> {
        match self.tcp.read(buffer) {
            // A short read has emptied the socket, which spares us a read that finds nothing.
            Ok(length) => Ok(Input {
                more: length == buffer.len() || self.closing,
                bytes: &buffer[..length],
                ended: length == 0,
            }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Input::default()),
            Err(error) => Err(error),
        }
    }

    /// Sends what the kernel will take, and says how many bytes of `parts` that was.
    pub fn write<'a>(&mut self, mut parts: impl Iterator<Item = &'a [u8]>) -> io::Result<usize> {
        let mut taken = 0;
        while !self.blocked {
            let mut slices: SmallVec<_, 8> = parts.by_ref().take(PARTS_PER_CALL).map(IoSlice::new).collect();
            taken += self.write_slices(&mut slices)?;
            if slices.len() < PARTS_PER_CALL {
                break;
            }
        }
        Ok(taken)
    }

    /// Sends what TLS has to say.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write_slices(&mut []).map(drop)
    }

    fn write_slices(&mut self, mut slices: &mut [IoSlice]) -> io::Result<usize> {
        let mut taken = 0;
        while !self.blocked {
            let result = match (&mut self.tls, &*slices) {
                (Some(session), _) if session.wants_write() => session.write_tls(&mut self.tcp).map(|_| 0),
                (_, []) => break,
                (Some(session), slices) => session.writer().write_vectored(slices),
                // `send` is a shorter way into the kernel than `writev`.
                (None, [only]) => self.tcp.write(only),
                (None, slices) => self.tcp.write_vectored(slices),
            };
            match result {
                Ok(length) => {
                    taken += length;
                    IoSlice::advance_slices(&mut slices, length);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.blocked = true,
                Err(error) => return Err(error),
            }
        }
        Ok(taken)
    }

    /// Tells the client that nothing more will come. To be repeated whenever the stream is unblocked.
    pub fn shut_down(&mut self) -> io::Result<()> {
        if let Some(session) = &mut self.tls {
            session.send_close_notify();
            self.flush()?;
            if self.blocked {
                return Ok(());
            }
        }
        self.tcp.shutdown(Shutdown::Write)
    }
}

/// True if the client has said that it is done.
fn decrypt(session: &mut ServerConnection, mut wire: &[u8], plain: &mut Vec<u8>) -> io::Result<bool> {
    while !wire.is_empty() {
        session.read_tls(&mut wire)?;
        let state = session.process_new_packets().map_err(io::Error::other)?;
        let mut reader = session.reader();
        while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
            plain.extend_from_slice(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
        if state.peer_has_closed() {
            return Ok(true);
        }
    }
    Ok(false)
}
