//! What an operator's questions ([`Envelope::Inspect`](super::Envelope::Inspect)) may see and do.

use std::net::{Ipv4Addr, SocketAddr};

use super::{Engine, Peer};
use crate::client::{Connection, Identity};
use crate::message::{ConnectionId, Now, QueueId};
use crate::queue::Queue;

impl Engine {
    pub fn now(&self) -> Now {
        self.shared.now
    }

    pub fn queue(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(&id).map(|hosted| &hosted.queue)
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values().map(|hosted| &hosted.queue)
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.is_stopping
    }

    pub fn connection(&self, id: ConnectionId) -> Option<&Connection> {
        self.client(id).map(|client| &*client.connection)
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.clients.iter().map(|(_, client)| &*client.connection)
    }

    pub fn close_connection(&mut self, id: ConnectionId, reason: &str) {
        self.stir(id, |connection, context| connection.close(reason, context));
    }

    /// An open connection without a socket, so that the HTTP API takes the same path as any client.
    /// Feed it with [`Engine::receive`], starting with `channel.open`. `sink` gets its output, and an
    /// empty slice at its end. It is listed nowhere.
    pub fn connect_inside(&mut self, identity: Identity, sink: impl FnMut(&[u8]) + 'static) -> ConnectionId {
        let nowhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let id = self
            .accept(Peer { remote: nowhere, local: nowhere, tls: false, certificate_name: None }, self.now());
        self.clients[id.slot as usize].sink = Some(Box::new(sink));
        if !self.shared.is_stopping {
            self.stir(id, |connection, context| connection.assume(identity, context));
        }
        id
    }
}
