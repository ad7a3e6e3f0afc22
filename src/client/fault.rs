//! What ends a channel or a connection.

use crate::amqp::{MethodId, Refusal, ReplyCode};

/// A refusal, and the method that it blames. Boxed, so that results on the message path stay small.
#[derive(Debug)]
pub(super) struct Fault(pub Box<(Refusal, MethodId)>);

impl Fault {
    #[cold]
    pub fn new(refusal: impl Into<Refusal>, method: MethodId) -> Self {
        Self(Box::new((refusal.into(), method)))
    }

    #[cold]
    pub fn with(code: ReplyCode, text: impl Into<String>, method: MethodId) -> Self {
        Self::new(Refusal::new(code, text), method)
    }

    pub fn refusal(&self) -> &Refusal {
        &self.0.0
    }

    /// Calls `write` with the arguments of `connection.close` and `channel.close`.
    pub fn report(&self, write: impl FnOnce(u16, &str, u16, u16)) {
        let (refusal, method) = &*self.0;
        write(refusal.code as u16, &refusal.reply_text(), method.class, method.method);
    }
}

/// `Err` is a fault of the whole connection.
pub(super) type Handled = Result<(), Fault>;
