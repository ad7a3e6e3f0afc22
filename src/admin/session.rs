//! An AMQP channel inside the process, so that the API's publishes and gets take the same path as any client's.

use tokio::sync::mpsc;

use super::call::Call;
use super::error::{ApiError, ApiResult};
use super::shards::{PATIENCE, Shards};
use crate::amqp::{
    ContentHeader, FRAME_OVERHEAD, Frame, FrameKind, GetOk, Method, Refusal, ReplyCode, write_content,
};
use crate::client::Identity;
use crate::message::{ConnectionId, QueueId};

const CHANNEL: u16 = 1;
/// Every connection takes frames of this size.
const FRAME_MAX: u32 = 8192;
const INPUT_BYTES: usize = 256 * 1024;

/// When it is dropped, what it holds goes back to the queues without counting as a failed delivery.
pub struct Session {
    shards: Shards,
    id: ConnectionId,
    output: mpsc::UnboundedReceiver<Vec<u8>>,
    received: Vec<u8>,
    parsed: usize,
}

impl Drop for Session {
    fn drop(&mut self) {
        let id = self.id;
        self.shards.tell(id.shard, move |engine| {
            engine.close_connection(id, "");
            engine.disconnect(id);
        });
    }
}

impl Session {
    /// As the caller, in the path's vhost. It lives on the shard of `near`.
    pub async fn open(call: &Call, near: QueueId) -> ApiResult<Self> {
        let topology = call.state.control.topology().await;
        let identity = Identity { user: call.user.name.clone(), vhost: call.target_vhost(&topology)? };
        topology.may_enter(&identity.user, identity.vhost)?;
        drop(topology);
        let shards = call.state.shards.clone();
        let connect = call.state.shards.ask(near.shard(shards.count()), |engine| {
            let (sink, output) = mpsc::unbounded_channel();
            let id = engine.connect_inside(identity, move |bytes| _ = sink.send(bytes.to_vec()));
            Self { shards, id, output, received: Vec::new(), parsed: 0 }
        });
        let mut session = connect.await?;
        session.call(Method::ChannelOpen).await?;
        Ok(session)
    }

    pub fn send(&self, method: Method, content: Option<(&[u8], &[u8])>) {
        let (mut bytes, id) = (Vec::new(), self.id);
        method.encode(CHANNEL, &mut bytes);
        if let Some((properties, body)) = content {
            write_content(&mut bytes, CHANNEL, properties, body, FRAME_MAX);
        }
        self.shards.tell(id.shard, move |engine| {
            bytes.chunks(INPUT_BYTES).for_each(|chunk| engine.receive(id, chunk, engine.now()));
        });
    }

    pub async fn call(&mut self, method: Method<'_>) -> Result<Method<'_>, Refusal> {
        self.send(method, None);
        self.method().await
    }

    /// Returns once all that was sent has taken effect.
    pub async fn close(mut self) -> ApiResult<()> {
        let close = Method::ChannelClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 };
        self.call(close).await.map(drop).map_err(ApiError::from)
    }

    /// As dropping it, but returns once the messages are back.
    pub async fn hand_back(mut self) {
        let (mut close_ok, id) = (Vec::new(), self.id);
        Method::ConnectionCloseOk.encode(0, &mut close_ok);
        self.shards.tell(id.shard, move |engine| {
            engine.close_connection(id, "");
            engine.receive(id, &close_ok, engine.now());
        });
        while let Ok(Some(_)) = tokio::time::timeout(PATIENCE, self.output.recv()).await {}
    }

    /// The broker's next method.
    pub async fn method(&mut self) -> Result<Method<'_>, Refusal> {
        decode(self.frame(FrameKind::Method).await?)
    }

    /// `None` if the queue is empty. Otherwise the message's [`Self::content`] follows.
    pub async fn get(&mut self, queue: &str) -> Result<Option<GetOk<'_>>, Refusal> {
        self.send(Method::BasicGet { queue, no_ack: false }, None);
        let payload = self.frame(FrameKind::Method).await?;
        GetOk::decode(payload).map_or_else(|| decode(payload).map(|_| None), |got| Ok(Some(got)))
    }

    /// The properties and the body that follow a method.
    pub async fn content(&mut self) -> Result<(Vec<u8>, Vec<u8>), Refusal> {
        let header = ContentHeader::decode(self.frame(FrameKind::Header).await?)?;
        let (size, properties, mut body) =
            (header.body_size as usize, header.properties.to_vec(), Vec::new());
        while body.len() < size {
            body.extend_from_slice(self.frame(FrameKind::Body).await?);
        }
        Ok((properties, body))
    }

    async fn frame(&mut self, kind: FrameKind) -> Result<&[u8], Refusal> {
        let broken = |cause| Refusal::new(ReplyCode::InternalError, cause);
        loop {
            if let Some(frame) = Frame::parse(&self.received[self.parsed..], u32::MAX)? {
                let (found, length) = (frame.kind, frame.payload.len());
                self.parsed += length + FRAME_OVERHEAD;
                // A frame's last byte follows its payload.
                let payload = &self.received[self.parsed - 1 - length..self.parsed - 1];
                return if found == kind { Ok(payload) } else { Err(broken("the message was cut short")) };
            }
            let more = tokio::time::timeout(PATIENCE, self.output.recv()).await.ok().flatten();
            let more =
                more.filter(|bytes| !bytes.is_empty()).ok_or_else(|| broken("the broker did not answer"))?;
            self.received.drain(..std::mem::take(&mut self.parsed));
            self.received.extend_from_slice(&more);
        }
    }
}

/// Closing the channel or the connection is the broker's refusal.
fn decode(payload: &[u8]) -> Result<Method<'_>, Refusal> {
    match Method::decode(payload)? {
        Method::ChannelClose { reply_code, reply_text, .. }
        | Method::ConnectionClose { reply_code, reply_text, .. } => {
            let code = ReplyCode::from_number(reply_code).unwrap_or(ReplyCode::InternalError);
            Err(Refusal::new(code, reply_text.split_once(" - ").map_or(reply_text, |parts| parts.1)))
        }
        method => Ok(method),
    }
}
