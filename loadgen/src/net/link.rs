//! One connection: its handshake, buffers and heartbeats.
//!
//! It blocks while it is set up with `call`. After `register` it is driven by readiness.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use leveret::amqp::{
    FRAME_MIN_SIZE, Frame, FrameKind, Method, PROTOCOL_HEADER, ReplyCode, TableWriter, write_heartbeat,
};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use serde::Serialize;

use super::Endpoint;
use super::transport::Transport;

/// The largest frame that we agree to.
const FRAME_MAX: u32 = 128 * 1024;
/// The input buffer starts small and doubles whenever a read fills it. It stays within a core's cache.
const INPUT_BYTES_MAX: usize = 4 * FRAME_MAX as usize;

pub const GOODBYE: Method = Method::ConnectionClose {
    reply_code: ReplyCode::Success as u16,
    reply_text: "done",
    class_id: 0,
    method_id: 0,
};

/// What a broker says that it is.
#[derive(Clone, Default, Serialize)]
pub struct Broker {
    pub address: String,
    pub product: String,
    pub version: String,
}

impl Broker {
    /// Logs in and out again.
    pub fn at(endpoint: &Endpoint) -> Result<Self> {
        let link = Link::open(endpoint, Duration::from_secs(10))?;
        let broker = link.broker.clone();
        link.close().map(|()| broker)
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {} at {}", self.product, self.version, self.address)
    }
}

pub struct Link {
    transport: Transport,
    input: Vec<u8>,
    input_start: usize,
    input_end: usize,
    pub output: Vec<u8>,
    output_sent: usize,
    pub readable: bool,
    /// No further event will come, so it is read until it fails.
    pub hung_up: bool,
    pub broker: Broker,
    pub frame_max: u32,
    pub channel_max: u16,
    heartbeat: Duration,
    /// Set by reads and writes, and turned into times by `keep_alive`, to spare them the clock.
    heard: bool,
    spoke: bool,
    heard_at: Instant,
    spoke_at: Instant,
}

impl Link {
    pub fn open(endpoint: &Endpoint, patience: Duration) -> Result<Self> {
        let connect = || {
            let mut link = Self::over(Transport::connect(endpoint, patience)?);
            ensure!(link.shake_hands(endpoint)?, "the broker did not answer in time");
            Ok(link)
        };
        connect().with_context(|| format!("cannot connect to {endpoint}"))
    }

    /// Begins to connect, and never blocks. `shake_hands` does the rest.
    pub fn dial(endpoint: &Endpoint, address: SocketAddr, patience: Duration) -> Result<Self> {
        Transport::dial(endpoint, address, patience).map(Self::over)
    }

    fn over(transport: Transport) -> Self {
        let now = Instant::now();
        Self {
            transport,
            input: vec![0; FRAME_MIN_SIZE as usize],
            input_start: 0,
            input_end: 0,
            output: PROTOCOL_HEADER.to_vec(),
            output_sent: 0,
            readable: true,
            hung_up: false,
            broker: Broker::default(),
            frame_max: FRAME_MAX,
            channel_max: u16::MAX,
            heartbeat: Duration::ZERO,
            heard: false,
            spoke: false,
            heard_at: now,
            spoke_at: now,
        }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.transport.socket.peer_addr()
    }

    /// Takes the handshake as far as the broker has answered, and tells whether it is done.
    pub fn shake_hands(&mut self, endpoint: &Endpoint) -> Result<bool> {
        loop {
            self.flush()?;
            let Some(payload) = self.next_method()? else { return Ok(false) };
            match refuse_closing(Method::decode(&self.input[payload])?)? {
                Method::ConnectionStart { server_properties, .. } => {
                    let text = |name| {
                        let text = server_properties.get(name).and_then(|value| value.as_str());
                        text.unwrap_or("unknown").replace(char::is_control, " ")
                    };
                    let address = endpoint.to_string();
                    self.broker = Broker { address, product: text("product"), version: text("version") };
                    write_login(endpoint, &mut self.output);
                }
                Method::ConnectionTune { channel_max, frame_max, heartbeat } => {
                    if frame_max != 0 {
                        self.frame_max = frame_max.min(FRAME_MAX);
                    }
                    if channel_max != 0 {
                        self.channel_max = channel_max;
                    }
                    self.heartbeat = Duration::from_secs(heartbeat.into());
                    Method::ConnectionTuneOk { channel_max, frame_max: self.frame_max, heartbeat }
                        .encode(0, &mut self.output);
                    Method::ConnectionOpen { virtual_host: &endpoint.vhost }.encode(0, &mut self.output);
                }
                Method::ConnectionOpenOk => return Ok(true),
                method => bail!("the broker sent {} during the handshake", method.name()),
            }
        }
    }

    pub fn call(&mut self, channel: u16, method: Method) -> Result<Method<'_>> {
        method.encode(channel, &mut self.output);
        self.reply()
    }

    /// Sends what is waiting, and blocks until a method arrives. A close is an error.
    pub fn reply(&mut self) -> Result<Method<'_>> {
        ensure!(self.flush()?, "the broker does not read what it is sent");
        self.try_reply()?.context("the broker did not answer in time")
    }

    /// `None` means that a read would have blocked, or has timed out.
    pub fn try_reply(&mut self) -> Result<Option<Method<'_>>> {
        self.next_method()?.map(|payload| refuse_closing(Method::decode(&self.input[payload])?)).transpose()
    }

    /// Where in the input the next method is. Content and notices of blocking are passed over.
    fn next_method(&mut self) -> Result<Option<Range<usize>>> {
        loop {
            let Some(frame) = Frame::parse(&self.input[self.input_start..self.input_end], FRAME_MAX)
                .context("the answer is not AMQP 0-9-1")?
            else {
                if self.read()? {
                    continue;
                }
                return Ok(None);
            };
            let payload = self.input_start + 7..self.input_start + 7 + frame.payload.len();
            self.input_start += frame.size();
            if frame.kind == FrameKind::Method {
                match Method::decode(frame.payload)? {
                    Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked => {}
                    _ => return Ok(Some(payload)),
                }
            }
        }
    }

    /// Makes a registered link block again.
    pub fn block(&mut self) -> io::Result<()> {
        self.transport.socket.set_nonblocking(false)
    }

    /// Says goodbye. Once this returns, the broker has seen all that was sent.
    pub fn close(mut self) -> Result<()> {
        self.block()?;
        GOODBYE.encode(0, &mut self.output);
        while self.reply()? != Method::ConnectionCloseOk {}
        Ok(())
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let socket = &self.transport.socket;
        socket.set_nonblocking(true)?;
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE | Interest::WRITABLE)
    }

    pub fn may_have_input(&self) -> bool {
        self.readable || self.hung_up
    }

    /// Reads once. False means that the read would have blocked, or has timed out.
    pub fn read(&mut self) -> Result<bool> {
        let was_filled = self.input_end == self.input.len();
        self.input.copy_within(self.input_start..self.input_end, 0);
        self.input_end -= std::mem::take(&mut self.input_start);
        if was_filled && self.input.len() < INPUT_BYTES_MAX {
            self.input.resize(self.input.len() * 2, 0);
        }
        match self.transport.read(&mut self.input[self.input_end..]) {
            Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the broker hung up").into()),
            Ok(count) => {
                self.input_end += count;
                self.heard = true;
                self.readable = self.input_end == self.input.len() || !self.transport.short_read_drains();
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                return Ok(false);
            }
            Err(error) => return Err(error).context("lost the connection to the broker"),
        }
        Ok(true)
    }

    /// Hands each whole frame that has arrived to `handle`, along with the output buffer.
    #[inline]
    pub fn each_frame(&mut self, mut handle: impl FnMut(Frame, &mut Vec<u8>) -> Result<()>) -> Result<()> {
        let mut input = &self.input[self.input_start..self.input_end];
        while let Some(frame) = Frame::parse(input, self.frame_max).context("the broker sent a bad frame")? {
            input = &input[frame.size()..];
            self.input_start += frame.size();
            handle(frame, &mut self.output)?;
        }
        Ok(())
    }

    /// Writes as much as the socket takes, and tells whether that was all.
    pub fn flush(&mut self) -> Result<bool> {
        loop {
            let step = match &self.output[self.output_sent..] {
                [] => self.transport.flush().map(|()| None),
                rest => self.transport.write(rest).map(Some),
            };
            match step {
                Ok(Some(count)) => {
                    self.output_sent += count;
                    self.spoke = true;
                }
                Ok(None) => {
                    self.output.clear();
                    self.output_sent = 0;
                    return Ok(true);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => {
                    // A broker that hangs up has often said why.
                    if self.read().is_ok() {
                        self.each_frame(|frame, _| match frame.kind {
                            FrameKind::Method => refuse_closing(Method::decode(frame.payload)?).map(drop),
                            _ => Ok(()),
                        })?;
                    }
                    return Err(error).context("lost the connection to the broker");
                }
            }
        }
    }

    /// Sends a heartbeat if one is due, and fails if the broker has missed two.
    pub fn keep_alive(&mut self, now: Instant) -> Result<()> {
        if std::mem::take(&mut self.heard) {
            self.heard_at = now;
        }
        if std::mem::take(&mut self.spoke) {
            self.spoke_at = now;
        }
        if self.heartbeat.is_zero() {
            return Ok(());
        }
        let silence = now - self.heard_at;
        ensure!(silence <= 2 * self.heartbeat, "the broker sent no heartbeat for {silence:.0?}");
        if now - self.spoke_at >= self.heartbeat / 2 && self.output.is_empty() {
            write_heartbeat(&mut self.output);
            self.flush()?;
        }
        Ok(())
    }
}

fn write_login(endpoint: &Endpoint, out: &mut Vec<u8>) {
    let mut entries = Vec::new();
    let mut properties = TableWriter::new(&mut entries);
    properties.insert("product", env!("CARGO_PKG_NAME").into()).table("capabilities", |capabilities| {
        for name in ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"] {
            capabilities.insert(name, true.into());
        }
    });
    let response = format!("\0{}\0{}", endpoint.user, endpoint.password);
    Method::ConnectionStartOk {
        client_properties: properties.finish(),
        mechanism: "PLAIN",
        response: response.as_bytes(),
        locale: "en_US",
    }
    .encode(0, out);
}

/// Turns the methods by which a broker ends something into errors, and passes the others.
pub fn refuse_closing(method: Method) -> Result<Method> {
    match method {
        Method::ConnectionClose { reply_code, reply_text, .. } => {
            bail!("the broker closed the connection with {reply_code} {reply_text:?}")
        }
        Method::ChannelClose { reply_code, reply_text, .. } => {
            bail!("the broker closed a channel with {reply_code} {reply_text:?}")
        }
        Method::BasicCancel { .. } => bail!("the broker cancelled a consumer: was its queue deleted?"),
        method => Ok(method),
    }
}
