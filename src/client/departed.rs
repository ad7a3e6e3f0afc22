//! The debts of a shard's connections that are gone.
//!
//! Each connection starts with a full window of credit, so clients that connect, publish and leave could outrun
//! any disk. What they leave unpaid is added up here, and while that is too much, no connection starts to publish.

use std::mem;

use super::flow::Flow;
use super::{Connection, Context};
use crate::message::ConnectionId;

/// A few windows, so that a store that keeps up makes nobody wait.
const DEPARTED_WINDOW: usize = 2 << 20;

pub struct Departed {
    flow: Flow,
    /// Those whose first publish waits, in the order of their coming.
    line: Vec<ConnectionId>,
}

impl Departed {
    pub fn new(shard_count: u16) -> Self {
        Self { flow: Flow::new(shard_count), line: Vec::new() }
    }

    #[inline]
    pub(super) fn owe_too_much(&self) -> bool {
        self.flow.debt() >= DEPARTED_WINDOW
    }

    /// Takes credit that came for one of them. Gives those who are due [`Connection::leave_line`].
    pub fn repaid(&mut self, bytes: u32) -> Vec<ConnectionId> {
        self.flow.repaid(bytes);
        if self.owe_too_much() { Vec::new() } else { mem::take(&mut self.line) }
    }
}

impl Connection {
    /// Its end. Credit that comes for it from now on goes to [`Departed::repaid`].
    pub fn depart(&self, context: &mut Context) {
        if self.is_in_line {
            context.departed.line.retain(|&id| id != self.session.id);
        }
        context.departed.flow.inherit(&self.session.flow, self.session.address(), context.post);
    }

    pub(super) fn join_line(&mut self, context: &mut Context) {
        if !mem::replace(&mut self.is_in_line, true) {
            context.departed.line.push(self.session.id);
        }
    }

    pub fn leave_line(&mut self) {
        self.is_in_line = false;
    }
}
