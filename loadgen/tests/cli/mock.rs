//! A broker of a few lines that misbehaves on request. It routes by queue name and ignores prefetch.

use std::collections::{BTreeMap, VecDeque};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use leveret::amqp::{
    ContentHeader, Frame, FrameKind, Method, Table, write_ack, write_content, write_deliver,
};

/// Most faults strike the message with this number.
const VICTIM: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    Lose,
    Duplicate,
    Reorder,
    Misroute,
    /// Flips a bit of the body's byte at this offset.
    Damage(usize),
    Truncate,
    StripProperties,
    Nack,
    ConfirmTwice,
    Block,
    CloseChannel,
    /// Asks for heartbeats, and sends none.
    Mute,
}

#[derive(Clone, Default)]
struct Message {
    queue: String,
    properties: Vec<u8>,
    body: Vec<u8>,
}

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Message>,
    consumer: Option<(TcpStream, u16)>,
    delivered: u64,
}

#[derive(Default)]
pub struct State {
    pub queues: BTreeMap<String, Queue>,
    pub deleted: Vec<String>,
    pub published: u64,
    pub heartbeats: u64,
    held: Option<Message>,
}

#[derive(Clone)]
pub struct Mock {
    pub url: String,
    fault: Fault,
    shared: Arc<(Mutex<State>, Condvar)>,
}

impl Mock {
    pub fn start(fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { url: format!("amqp://{}", listener.local_addr().unwrap()), fault, shared: Arc::default() };
        let server = mock.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve(socket));
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().unwrap()
    }

    pub fn await_first_message(&self) {
        let patience = Duration::from_secs(60);
        let waited = self.shared.1.wait_timeout_while(self.state(), patience, |state| state.published == 0);
        assert!(!waited.unwrap().1.timed_out());
    }

    fn serve(&self, mut socket: TcpStream) -> std::io::Result<()> {
        socket.set_nodelay(true)?;
        socket.read_exact(&mut [0; 8])?;
        let mut out = Vec::new();
        let (server_properties, mechanisms, locales) = (Table::default(), b"PLAIN", b"en_US");
        Method::ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties,
            mechanisms,
            locales,
        }
        .encode(0, &mut out);
        let (mut message, mut body_size, mut confirmed) = (Message::default(), 0, None);
        loop {
            if !out.is_empty() {
                // Under the lock, because other threads write deliveries to this socket.
                let _state = self.state();
                socket.write_all(&std::mem::take(&mut out))?;
            }
            let mut bytes = vec![0; 7];
            socket.read_exact(&mut bytes)?;
            bytes.resize(8 + u32::from_be_bytes(bytes[3..].try_into().unwrap()) as usize, 0);
            socket.read_exact(&mut bytes[7..])?;
            let Frame { kind, channel, payload } = Frame::parse(&bytes, 4096).unwrap().unwrap();
            match kind {
                FrameKind::Heartbeat => self.state().heartbeats += 1,
                FrameKind::Method => match Method::decode(payload).unwrap() {
                    Method::BasicPublish { routing_key, .. } => message.queue = routing_key.to_owned(),
                    method => {
                        confirmed = confirmed.or(matches!(method, Method::ConfirmSelect { .. }).then_some(0));
                        self.answer(method, channel, &socket)?;
                    }
                },
                FrameKind::Header => {
                    let header = ContentHeader::decode(payload).unwrap();
                    (body_size, message.properties) = (header.body_size as usize, header.properties.to_vec());
                }
                FrameKind::Body => message.body.extend_from_slice(payload),
            }
            if !message.properties.is_empty() && message.body.len() == body_size {
                confirmed = confirmed.map(|tag| tag + 1);
                self.publish(std::mem::take(&mut message), channel, confirmed, &mut out);
            }
        }
    }

    fn answer(&self, method: Method, channel: u16, mut socket: &TcpStream) -> std::io::Result<()> {
        let mut state = self.state();
        let reply = match method {
            Method::ConnectionStartOk { .. } => {
                let heartbeat = u16::from(self.fault == Fault::Mute);
                Method::ConnectionTune { channel_max: 0, frame_max: 4096, heartbeat }
            }
            Method::ConnectionOpen { .. } => Method::ConnectionOpenOk,
            Method::ConnectionClose { .. } => Method::ConnectionCloseOk,
            Method::ChannelOpen => Method::ChannelOpenOk,
            Method::ConfirmSelect { .. } => Method::ConfirmSelectOk,
            Method::BasicQos { .. } => Method::BasicQosOk,
            Method::ExchangeDeclare { .. } => Method::ExchangeDeclareOk,
            Method::ExchangeDelete { .. } => Method::ExchangeDeleteOk,
            Method::QueueBind { .. } => Method::QueueBindOk,
            Method::QueueDeclare { queue, .. } => {
                state.queues.insert(queue.to_owned(), Queue::default());
                Method::QueueDeclareOk { queue, message_count: 0, consumer_count: 0 }
            }
            Method::QueueDelete { queue, .. } => {
                state.deleted.push(queue.to_owned());
                Method::QueueDeleteOk { message_count: 0 }
            }
            Method::BasicConsume { queue, consumer_tag, .. } => {
                state.queues.get_mut(queue).unwrap().consumer = Some((socket.try_clone()?, channel));
                Method::BasicConsumeOk { consumer_tag }
            }
            _ => return Ok(()),
        };
        let mut out = Vec::new();
        reply.encode(channel, &mut out);
        socket.write_all(&out)?;
        state.queues.values_mut().for_each(Queue::deliver);
        Ok(())
    }

    fn publish(&self, mut message: Message, channel: u16, tag: Option<u64>, out: &mut Vec<u8>) {
        let mut state = self.state();
        state.published += 1;
        self.shared.1.notify_all();
        let mut copies = 1;
        match if state.published == VICTIM { self.fault } else { Fault::None } {
            Fault::None | Fault::Mute => {}
            Fault::Lose => copies = 0,
            Fault::Duplicate => copies = 2,
            Fault::Reorder => return state.held = Some(message),
            Fault::Misroute => {
                message.queue = state.queues.keys().find(|name| **name != message.queue).unwrap().clone();
            }
            Fault::Damage(offset) => message.body[offset] ^= 1,
            Fault::Truncate => _ = message.body.pop(),
            Fault::StripProperties => message.properties = vec![0, 0],
            Fault::Nack => {
                return Method::BasicNack { delivery_tag: VICTIM, multiple: false, requeue: false }
                    .encode(channel, out);
            }
            Fault::ConfirmTwice => write_ack(out, channel, VICTIM, false),
            Fault::Block => return Method::ConnectionBlocked { reason: "low on disk" }.encode(0, out),
            Fault::CloseChannel => {
                let reply_text = "PRECONDITION_FAILED - too large";
                Method::ChannelClose { reply_code: 406, reply_text, class_id: 60, method_id: 40 }
                    .encode(channel, out);
            }
        }
        tag.into_iter().for_each(|tag| write_ack(out, channel, tag, false));
        for message in std::iter::repeat_n(message, copies).chain(state.held.take()) {
            let queue = state.queues.get_mut(&message.queue).unwrap();
            queue.waiting.push_back(message);
            queue.deliver();
        }
    }
}

impl Queue {
    fn deliver(&mut self) {
        let Some((socket, channel)) = &mut self.consumer else { return };
        for message in self.waiting.drain(..) {
            let mut out = Vec::new();
            self.delivered += 1;
            write_deliver(
                &mut out,
                *channel,
                b"loadgen",
                self.delivered,
                false,
                b"",
                message.queue.as_bytes(),
            );
            write_content(&mut out, *channel, &message.properties, &message.body, 4096);
            // The client may have left.
            _ = socket.write_all(&out);
        }
    }
}
