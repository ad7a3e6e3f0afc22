//! A connection with one channel, speaking AMQP bytes.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use leveret::amqp::{
    ContentHeader, Deliver, FieldTable, Frame, FrameKind, Method, PROTOCOL_HEADER, Properties, Table, Value,
    write_content,
};

use crate::world::{Pipe, World};

const CHANNEL: u16 = 1;
const FRAME_MAX: u32 = 8192;

pub type Arguments<'a> = &'a [(&'a str, Value<'a>)];

pub fn table(fields: Arguments) -> FieldTable {
    fields.iter().copied().collect()
}

pub fn declaration<'a>(queue: &'a str, passive: bool, arguments: Table<'a>) -> Method<'a> {
    let (durable, exclusive, auto_delete, no_wait) = (true, false, false, false);
    Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments }
}

pub fn subscription<'a>(queue: &'a str, consumer_tag: &'a str, no_ack: bool) -> Method<'a> {
    let (no_local, exclusive, no_wait, arguments) = Default::default();
    Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments }
}

#[derive(Clone, Debug, Default)]
pub struct Delivery {
    pub tag: u64,
    pub redelivered: bool,
    pub body: Vec<u8>,
    properties: Vec<u8>,
}

impl Delivery {
    pub fn properties(&self) -> Properties<'_> {
        Properties::decode(&self.properties).unwrap()
    }

    pub fn text(&self, header: &str) -> Option<&str> {
        self.properties().header(header)?.as_str()
    }

    pub fn number(&self, header: &str) -> Option<i64> {
        self.properties().header(header)?.as_integer()
    }
}

pub struct Client {
    pub pipe: Rc<RefCell<Pipe>>,
    /// With the size of its body, once that is known.
    arriving: Option<(Delivery, u64)>,
    replies: VecDeque<Vec<u8>>,
    deliveries: VecDeque<Delivery>,
    /// Publishes' numbers, from 1, and whether they were accepted.
    confirms: Vec<(u64, bool)>,
    unconfirmed: BTreeSet<u64>,
    published: u64,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.pipe.borrow_mut().hung_up = true;
    }
}

impl Client {
    pub fn connect(world: &mut World) -> Self {
        let (arriving, replies, deliveries, confirms, unconfirmed, published) = Default::default();
        let mut client =
            Self { pipe: world.connect(), arriving, replies, deliveries, confirms, unconfirmed, published };
        client.pipe.borrow_mut().to_broker.extend_from_slice(&PROTOCOL_HEADER[..]);
        client.reply(world);
        let (client_properties, response) = (Table::default(), b"\0guest\0guest");
        client.call(
            world,
            Method::ConnectionStartOk { client_properties, mechanism: "PLAIN", response, locale: "en_US" },
        );
        client.send(Method::ConnectionTuneOk { channel_max: 8, frame_max: FRAME_MAX, heartbeat: 0 });
        client.call(world, Method::ConnectionOpen { virtual_host: "/" });
        client.call(world, Method::ChannelOpen);
        client
    }

    pub fn confirming(world: &mut World) -> Self {
        let mut client = Self::connect(world);
        client.call(world, Method::ConfirmSelect { no_wait: false });
        client
    }

    pub fn send(&mut self, method: Method) {
        let channel = if method.name().starts_with("connection.") { 0 } else { CHANNEL };
        method.encode(channel, &mut self.pipe.borrow_mut().to_broker);
    }

    /// Runs the broker just until it answers. `None` if it went down first.
    pub fn call(&mut self, world: &mut World, method: Method) -> Option<Vec<u8>> {
        self.send(method);
        self.reply(world)
    }

    fn reply(&mut self, world: &mut World) -> Option<Vec<u8>> {
        world.wait_until(|_| {
            self.read();
            !self.replies.is_empty()
        });
        self.take_reply()
    }

    pub fn take_reply(&mut self) -> Option<Vec<u8>> {
        self.read();
        self.replies.pop_front()
    }

    /// How many have come since the last call.
    pub fn count_replies(&mut self) -> usize {
        self.read();
        self.replies.drain(..).count()
    }

    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        self.read();
        self.deliveries.drain(..).collect()
    }

    pub fn take_confirms(&mut self) -> Vec<(u64, bool)> {
        self.read();
        std::mem::take(&mut self.confirms)
    }

    /// Gives the number of ready messages.
    pub fn declare(&mut self, world: &mut World, queue: &str, arguments: Arguments) -> Option<u32> {
        let arguments = table(arguments);
        let declare = declaration(queue, false, arguments.as_table());
        match Method::decode(&self.call(world, declare)?) {
            Ok(Method::QueueDeclareOk { message_count, .. }) => Some(message_count),
            other => panic!("{other:?} answers queue.declare"),
        }
    }

    pub fn declare_exchange(&mut self, world: &mut World, exchange: &str, kind: &str, arguments: Arguments) {
        let arguments = table(arguments);
        let (passive, durable, auto_delete, internal, no_wait) = (false, true, false, false, false);
        let arguments = arguments.as_table();
        self.call(
            world,
            Method::ExchangeDeclare {
                exchange,
                kind,
                passive,
                durable,
                auto_delete,
                internal,
                no_wait,
                arguments,
            },
        );
    }

    pub fn bind(&mut self, world: &mut World, queue: &str, exchange: &str, routing_key: &str) {
        self.call(
            world,
            Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() },
        );
    }

    /// Gives the number that its confirm will name.
    pub fn publish(&mut self, exchange: &str, routing_key: &str, properties: Properties, body: &[u8]) -> u64 {
        self.send(Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false });
        let mut encoded = Vec::new();
        properties.encode(&mut encoded);
        write_content(&mut self.pipe.borrow_mut().to_broker, CHANNEL, &encoded, body, FRAME_MAX);
        self.published += 1;
        self.unconfirmed.insert(self.published);
        self.published
    }

    pub fn consume(&mut self, world: &mut World, queue: &str, prefetch_count: u16, no_ack: bool) {
        self.call(world, Method::BasicQos { prefetch_size: 0, prefetch_count, global: false });
        self.call(world, subscription(queue, "c", no_ack));
    }

    /// The message is to be acknowledged. Only for a client that does not consume.
    pub fn get(&mut self, world: &mut World, queue: &str) -> Option<Delivery> {
        let reply = self.call(world, Method::BasicGet { queue, no_ack: false })?;
        if let Ok(Method::BasicGetOk { .. }) = Method::decode(&reply) {
            world.wait_until(|_| {
                self.read();
                !self.deliveries.is_empty()
            });
        }
        self.deliveries.pop_front()
    }

    pub fn ack(&mut self, delivery_tag: u64) {
        self.send(Method::BasicAck { delivery_tag, multiple: false });
    }

    pub fn reject(&mut self, delivery_tag: u64, requeue: bool) {
        self.send(Method::BasicReject { delivery_tag, requeue });
    }

    fn read(&mut self) {
        let mut input = std::mem::take(&mut self.pipe.borrow_mut().to_client);
        let mut used = 0;
        while let Some(frame) = Frame::parse(&input[used..], FRAME_MAX).unwrap() {
            used += frame.size();
            match (frame.kind, &mut self.arriving) {
                (FrameKind::Method, None) => self.on_method(frame.payload),
                (FrameKind::Header, Some((delivery, size))) => {
                    let header = ContentHeader::decode(frame.payload).unwrap();
                    (delivery.properties, *size) = (header.properties.to_vec(), header.body_size);
                }
                (FrameKind::Body, Some((delivery, _))) => delivery.body.extend_from_slice(frame.payload),
                (FrameKind::Heartbeat, None) => {}
                (kind, _) => panic!("a {kind:?} frame is out of place"),
            }
            let whole = self.arriving.take_if(|(delivery, size)| delivery.body.len() as u64 == *size);
            self.deliveries.extend(whole.map(|(delivery, _)| delivery));
        }
        input.drain(..used);
        self.pipe.borrow_mut().to_client = input;
    }

    fn on_method(&mut self, payload: &[u8]) {
        let expect =
            |tag, redelivered| Some((Delivery { tag, redelivered, ..Delivery::default() }, u64::MAX));
        // Its routing key need not be UTF-8.
        if let Some(deliver) = Deliver::decode(payload) {
            self.arriving = expect(deliver.delivery_tag, deliver.redelivered);
            return;
        }
        match Method::decode(payload).unwrap() {
            Method::BasicGetOk { delivery_tag, redelivered, .. } => {
                self.arriving = expect(delivery_tag, redelivered);
                self.replies.push_back(payload.to_vec());
            }
            Method::BasicAck { delivery_tag, multiple } => self.on_confirm(delivery_tag, multiple, true),
            Method::BasicNack { delivery_tag, multiple, .. } => {
                self.on_confirm(delivery_tag, multiple, false)
            }
            Method::ConnectionClose { reply_code: 320, .. } => {}
            close @ (Method::ChannelClose { .. } | Method::ConnectionClose { .. }) => panic!("{close:?}"),
            _ => self.replies.push_back(payload.to_vec()),
        }
    }

    fn on_confirm(&mut self, number: u64, multiple: bool, accepted: bool) {
        assert!(self.unconfirmed.contains(&number), "publish {number} is confirmed twice or was never made");
        let confirmed = self.unconfirmed.extract_if(if multiple { 0 } else { number }..=number, |_| true);
        self.confirms.extend(confirmed.map(|number| (number, accepted)));
    }
}
