//! One connection: it sends what the input says, now and then spoiled, and checks the form of what comes back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use leveret::amqp::{
    ContentHeader, Deliver, Frame, FrameKind, Malformed, Method, MethodId, PROTOCOL_HEADER, Properties,
};

use super::words::{self, FRAME_MAX};
use crate::choices::Choices;
use crate::client::table;
use crate::world::{Pipe, World};

#[derive(Default)]
struct Channel {
    last_tag: u64,
    awaits_header: bool,
    body_size: u64,
    body_left: u64,
}

pub struct Peer {
    pipe: Rc<RefCell<Pipe>>,
    channels: BTreeMap<u16, Channel>,
    /// From then on, nobody knows what the broker was told.
    pub has_sent_garbage: bool,
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.pipe.borrow_mut().hung_up = true;
    }
}

impl Peer {
    pub fn connect(world: &mut World, choices: &mut Choices) -> Self {
        let wanted = choices.one_in(2).into();
        let capabilities = table(&[("connection.blocked", wanted), ("consumer_cancel_notify", wanted)]);
        let product = choices.pick(&["fuzz", "py-amqp"]);
        let properties = table(&[("capabilities", (&capabilities).into()), ("product", product.into())]);
        let login = table(&[("LOGIN", "guest".into()), ("PASSWORD", "guest".into())]);
        let (mechanism, response) =
            choices.pick(&[("PLAIN", &b"\0guest\0guest"[..]), ("AMQPLAIN", login.as_table().as_bytes())]);
        let (client_properties, heartbeat) = (properties.as_table(), choices.pick(&[0, 0, 0, 1]));
        let mut bytes = PROTOCOL_HEADER.to_vec();
        Method::ConnectionStartOk { client_properties, mechanism, response, locale: "en_US" }
            .encode(0, &mut bytes);
        Method::ConnectionTuneOk { channel_max: 8, frame_max: FRAME_MAX, heartbeat }.encode(0, &mut bytes);
        Method::ConnectionOpen { virtual_host: "/" }.encode(0, &mut bytes);
        (1..=2).for_each(|channel| Method::ChannelOpen.encode(channel, &mut bytes));
        let mut peer = Self { pipe: world.connect(), channels: BTreeMap::new(), has_sent_garbage: false };
        peer.send(bytes, choices);
        peer
    }

    pub fn speak(&mut self, choices: &mut Choices) {
        let channel = if choices.one_in(64) { choices.number() as u16 } else { choices.pick(&[1, 1, 2]) };
        let last_tag = self.channels.get(&channel).map_or(0, |channel| channel.last_tag);
        let mut bytes = Vec::new();
        words::write(choices, channel, last_tag, &mut bytes);
        self.send(bytes, choices);
    }

    fn send(&mut self, mut bytes: Vec<u8>, choices: &mut Choices) {
        let before = bytes.clone();
        match choices.below(128) {
            ..124 => {}
            124 | 125 => choices.spoil(&mut bytes),
            126 => bytes.truncate(choices.below(bytes.len())),
            _ => {
                let kind = choices.pick(&[FrameKind::Method, FrameKind::Header, FrameKind::Body]);
                Frame { kind, channel: choices.below(3) as u16, payload: choices.bytes(60) }
                    .encode(&mut bytes);
            }
        }
        self.has_sent_garbage |= bytes != before;
        self.pipe.borrow_mut().to_broker.append(&mut bytes);
    }

    /// Reads all that has come, and opens closed channels again. False once the connection is over.
    pub fn listen(&mut self, is_spoiled: bool) -> bool {
        let pipe = &mut *self.pipe.borrow_mut();
        let received = std::mem::take(&mut pipe.to_client);
        let (mut rest, mut is_open) = (&received[..], Rc::strong_count(&self.pipe) > 1);
        while !rest.is_empty() && rest != PROTOCOL_HEADER {
            let frame = Frame::parse(rest, u32::MAX).unwrap().expect("frames are written whole");
            rest = &rest[frame.size()..];
            let channel = self.channels.entry(frame.channel).or_default();
            match channel.receive(frame, is_spoiled) {
                Some(Method::ChannelClose { .. }) => {
                    Method::ChannelCloseOk.encode(frame.channel, &mut pipe.to_broker);
                    Method::ChannelOpen.encode(frame.channel, &mut pipe.to_broker);
                }
                Some(Method::ConnectionClose { .. } | Method::ConnectionCloseOk) => is_open = false,
                _ => {}
            }
        }
        is_open
    }
}

impl Channel {
    fn receive<'a>(&mut self, frame: Frame<'a>, is_spoiled: bool) -> Option<Method<'a>> {
        assert_eq!(self.awaits_header, frame.kind == FrameKind::Header);
        assert_eq!(self.body_left > 0, frame.kind == FrameKind::Body);
        match frame.kind {
            FrameKind::Method => return self.receive_method(frame.payload),
            FrameKind::Header => {
                let header = ContentHeader::decode(frame.payload).unwrap();
                Properties::decode(header.properties).unwrap();
                (self.awaits_header, self.body_size, self.body_left) =
                    (false, header.body_size, header.body_size);
            }
            FrameKind::Body => {
                self.body_left = self.body_left.checked_sub(frame.payload.len() as u64).unwrap();
                let expected = vec![words::filling(self.body_size as usize); frame.payload.len()];
                assert!(is_spoiled || (frame.size() <= FRAME_MAX as usize && frame.payload == expected));
            }
            FrameKind::Heartbeat => assert_eq!(frame.channel, 0),
        }
        None
    }

    fn receive_method<'a>(&mut self, payload: &'a [u8]) -> Option<Method<'a>> {
        let carriers = [MethodId::BASIC_DELIVER, MethodId::BASIC_GET_OK, MethodId::BASIC_RETURN];
        self.awaits_header = carriers.contains(&MethodId::of(payload).unwrap());
        let method = match Method::decode(payload) {
            // A routing key need not be UTF-8.
            Err(Malformed::Utf8) if self.awaits_header => None,
            decoded => Some(decoded.unwrap()),
        };
        let tag = match method {
            Some(Method::BasicGetOk { delivery_tag, .. }) => Some(delivery_tag),
            Some(Method::ChannelOpenOk) => {
                self.last_tag = 0;
                None
            }
            _ => Deliver::decode(payload).map(|deliver| deliver.delivery_tag),
        };
        if let Some(tag) = tag {
            assert!(std::mem::replace(&mut self.last_tag, tag) < tag, "a delivery tag must rise");
        }
        method
    }
}
