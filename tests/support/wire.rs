//! A blocking client that sends only when it is asked for an answer, so that commands travel together.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use leveret::amqp::{
    ContentHeader, FieldTable, Frame, FrameKind, Method, PROTOCOL_HEADER, Properties, Table, Value,
    write_content,
};

use super::PATIENCE;

const FRAME_MAX: u32 = 131_072;

pub struct Wire<S = TcpStream> {
    pub stream: S,
    pub unsent: Vec<u8>,
    frame: Vec<u8>,
}

pub fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

impl Wire {
    pub fn dial(address: SocketAddr) -> Self {
        Self::over(connect(address))
    }
}

impl<S: Read + Write> Wire<S> {
    pub fn over(stream: S) -> Self {
        Self { stream, unsent: Vec::new(), frame: Vec::new() }
    }

    pub fn log_in(self, user: &str, password: &str, vhost: &str) -> io::Result<Self> {
        self.log_in_by("PLAIN", &format!("\0{user}\0{password}"), vhost)
    }

    /// Also opens channel 1. A refusal's text is the error.
    pub fn log_in_by(mut self, mechanism: &str, response: &str, virtual_host: &str) -> io::Result<Self> {
        self.unsent.extend_from_slice(&PROTOCOL_HEADER[..]);
        self.handshake_step()?;
        let capabilities = b"\x0ccapabilitiesF\0\0\0\x1f\x1cauthentication_failure_closet\x01";
        let (client_properties, response) = (Table::parse(capabilities).unwrap(), response.as_bytes());
        self.send_on(
            0,
            Method::ConnectionStartOk { client_properties, mechanism, response, locale: "en_US" },
        );
        self.handshake_step()?;
        self.send_on(0, Method::ConnectionTuneOk { channel_max: 100, frame_max: FRAME_MAX, heartbeat: 0 });
        self.send_on(0, Method::ConnectionOpen { virtual_host });
        self.handshake_step()?;
        self.send(Method::ChannelOpen).handshake_step()?;
        Ok(self)
    }

    fn handshake_step(&mut self) -> io::Result<()> {
        match self.try_next()? {
            Method::ConnectionClose { reply_text, .. } => Err(io::Error::other(reply_text.to_owned())),
            _ => Ok(()),
        }
    }

    pub fn send_on(&mut self, channel: u16, method: Method) -> &mut Self {
        method.encode(channel, &mut self.unsent);
        self
    }

    pub fn send(&mut self, method: Method) -> &mut Self {
        self.send_on(1, method)
    }

    /// A persistent message.
    pub fn publish(&mut self, exchange: &str, routing_key: &str, body: &[u8]) -> &mut Self {
        let persistent = Properties { delivery_mode: Some(2), ..Properties::default() };
        self.publish_with(exchange, routing_key, &persistent, body)
    }

    pub fn publish_with(
        &mut self,
        exchange: &str,
        routing_key: &str,
        properties: &Properties,
        body: &[u8],
    ) -> &mut Self {
        self.send(Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false });
        let mut encoded = Vec::new();
        properties.encode(&mut encoded);
        write_content(&mut self.unsent, 1, &encoded, body, FRAME_MAX);
        self
    }

    /// Declares a durable queue, and gives the number of its ready messages.
    pub fn declare(&mut self, queue: &str) -> u32 {
        self.send(declaration(queue, false, false)).declared()
    }

    pub fn declare_with(&mut self, queue: &str, arguments: &[(&str, Value)]) {
        let (table, mut method) =
            (FieldTable::from_iter(arguments.iter().copied()), declaration(queue, false, false));
        if let Method::QueueDeclare { arguments, .. } = &mut method {
            *arguments = table.as_table();
        }
        self.send(method).declared();
    }

    pub fn count(&mut self, queue: &str) -> u32 {
        self.send(declaration(queue, true, false)).declared()
    }

    fn declared(&mut self) -> u32 {
        match self.next() {
            Method::QueueDeclareOk { message_count, .. } => message_count,
            other => panic!("expected declare-ok, got {other:?}"),
        }
    }

    /// The consumer's tag is the queue's name.
    pub fn consume(&mut self, queue: &str, no_ack: bool) {
        let (no_local, exclusive, no_wait, arguments) = Default::default();
        self.send(Method::BasicConsume {
            queue,
            consumer_tag: queue,
            no_local,
            no_ack,
            exclusive,
            no_wait,
            arguments,
        });
        self.expect("basic.consume-ok");
    }

    pub fn get(&mut self, queue: &str) -> Option<Vec<u8>> {
        match self.send(Method::BasicGet { queue, no_ack: true }).next() {
            Method::BasicGetOk { .. } => Some(self.body()),
            Method::BasicGetEmpty => None,
            other => panic!("expected get-ok, got {other:?}"),
        }
    }

    pub fn delivery(&mut self) -> Vec<u8> {
        self.expect("basic.deliver");
        self.body()
    }

    #[track_caller]
    pub fn expect(&mut self, name: &str) {
        let method = self.next();
        assert_eq!(method.name(), name, "{method:?}");
    }

    #[track_caller]
    pub fn next(&mut self) -> Method<'_> {
        self.try_next().unwrap()
    }

    pub fn try_next(&mut self) -> io::Result<Method<'_>> {
        // A blocked connection gets heartbeats that it did not ask for.
        let mut kind = self.read_frame()?;
        while kind == FrameKind::Heartbeat {
            kind = self.read_frame()?;
        }
        assert_eq!(kind, FrameKind::Method);
        Ok(Method::decode(self.payload()).unwrap())
    }

    /// The content that follows the last method.
    pub fn body(&mut self) -> Vec<u8> {
        assert_eq!(self.read_frame().unwrap(), FrameKind::Header);
        let size = ContentHeader::decode(self.payload()).unwrap().body_size;
        let mut body = Vec::new();
        while (body.len() as u64) < size {
            assert_eq!(self.read_frame().unwrap(), FrameKind::Body);
            body.extend_from_slice(self.payload());
        }
        body
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all(&std::mem::take(&mut self.unsent))?;
        self.stream.flush()
    }

    fn payload(&self) -> &[u8] {
        &self.frame[7..self.frame.len() - 1]
    }

    fn read_frame(&mut self) -> io::Result<FrameKind> {
        self.flush()?;
        self.frame.resize(7, 0);
        self.stream.read_exact(&mut self.frame)?;
        let size = u32::from_be_bytes(self.frame[3..].try_into().unwrap());
        self.frame.resize(size as usize + 8, 0);
        self.stream.read_exact(&mut self.frame[7..])?;
        Ok(Frame::parse(&self.frame, FRAME_MAX).unwrap().unwrap().kind)
    }
}

pub fn declaration(queue: &str, passive: bool, no_wait: bool) -> Method<'_> {
    let (exclusive, auto_delete, arguments) = Default::default();
    Method::QueueDeclare { queue, passive, durable: true, exclusive, auto_delete, no_wait, arguments }
}
