//! Puts a channel's deliveries together from their frames.

use anyhow::{Result, bail, ensure};
use leveret::amqp::{ContentHeader, Frame, FrameKind};

/// Above the largest body that can be published, and a bound on what a broker can make us buffer.
const BODY_BYTES_MAX: u64 = 1 << 30;

#[derive(Default)]
enum Awaited {
    #[default]
    Method,
    Header,
    Body,
}

#[derive(Default)]
pub struct Assembly {
    awaited: Awaited,
    delivery_tag: u64,
    redelivered: bool,
    body_size: usize,
    properties: Vec<u8>,
    /// Only for a body that comes in several frames.
    body: Vec<u8>,
}

pub struct Delivery<'a> {
    pub tag: u64,
    pub redelivered: bool,
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl Assembly {
    #[inline]
    pub fn begin(&mut self, delivery_tag: u64, redelivered: bool) -> Result<()> {
        ensure!(matches!(self.awaited, Awaited::Method), "the broker began a delivery inside another");
        self.awaited = Awaited::Header;
        self.delivery_tag = delivery_tag;
        self.redelivered = redelivered;
        self.body.clear();
        Ok(())
    }

    /// Takes a header or body frame, and gives the delivery that it completes.
    #[inline]
    pub fn add<'a>(&'a mut self, frame: Frame<'a>) -> Result<Option<Delivery<'a>>> {
        let body = match (&self.awaited, frame.kind) {
            (Awaited::Header, FrameKind::Header) => {
                let header = ContentHeader::decode(frame.payload)?;
                ensure!(header.body_size <= BODY_BYTES_MAX, "the broker announced a body of over 1 GiB");
                self.body_size = header.body_size as usize;
                self.properties.clear();
                self.properties.extend_from_slice(header.properties);
                self.awaited = Awaited::Body;
                &[]
            }
            (Awaited::Body, FrameKind::Body)
                if self.body.is_empty() && frame.payload.len() == self.body_size =>
            {
                frame.payload
            }
            (Awaited::Body, FrameKind::Body) => {
                self.body.extend_from_slice(frame.payload);
                &self.body
            }
            _ => bail!("the broker sent a content frame out of turn"),
        };
        if body.len() < self.body_size {
            return Ok(None);
        }
        self.awaited = Awaited::Method;
        Ok(Some(Delivery {
            tag: self.delivery_tag,
            redelivered: self.redelivered,
            properties: &self.properties,
            body,
        }))
    }
}
