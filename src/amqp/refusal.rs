//! Reply codes, and the errors that carry them to a client.

use super::wire::SHORT_STRING_MAX;
use super::{MethodId, NESTING_MAX};

macro_rules! reply_codes {
    ($($variant:ident = $number:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u16)]
        pub enum ReplyCode {
            $($variant = $number,)*
        }

        impl ReplyCode {
            pub fn from_number(number: u16) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The name that starts a reply text, such as `NOT_FOUND`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reply_codes! {
    Success = 200 "REPLY_SUCCESS",
    ContentTooLarge = 311 "CONTENT_TOO_LARGE",
    NoRoute = 312 "NO_ROUTE",
    NoConsumers = 313 "NO_CONSUMERS",
    ConnectionForced = 320 "CONNECTION_FORCED",
    InvalidPath = 402 "INVALID_PATH",
    AccessRefused = 403 "ACCESS_REFUSED",
    NotFound = 404 "NOT_FOUND",
    ResourceLocked = 405 "RESOURCE_LOCKED",
    PreconditionFailed = 406 "PRECONDITION_FAILED",
    FrameError = 501 "FRAME_ERROR",
    SyntaxError = 502 "SYNTAX_ERROR",
    CommandInvalid = 503 "COMMAND_INVALID",
    ChannelError = 504 "CHANNEL_ERROR",
    UnexpectedFrame = 505 "UNEXPECTED_FRAME",
    ResourceError = 506 "RESOURCE_ERROR",
    NotAllowed = 530 "NOT_ALLOWED",
    NotImplemented = 540 "NOT_IMPLEMENTED",
    InternalError = 541 "INTERNAL_ERROR",
}

impl ReplyCode {
    /// Whether this is a hard error. The others close only their channel.
    pub fn closes_connection(self) -> bool {
        matches!(self, Self::ConnectionForced | Self::InvalidPath) || self as u16 >= 500
    }
}

/// A client's fault, as the client will be told of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} - {text}", code.name())]
pub struct Refusal {
    pub code: ReplyCode,
    pub text: String,
}

impl Refusal {
    #[cold]
    pub fn new(code: ReplyCode, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }

    pub fn precondition(text: impl Into<String>) -> Self {
        Self::new(ReplyCode::PreconditionFailed, text)
    }

    pub fn not_found(text: impl Into<String>) -> Self {
        Self::new(ReplyCode::NotFound, text)
    }

    pub fn access(text: impl Into<String>) -> Self {
        Self::new(ReplyCode::AccessRefused, text)
    }

    /// `NOT_FOUND - text`, cut to fit a short string.
    pub fn reply_text(&self) -> String {
        let mut text = self.to_string();
        text.truncate(text.floor_char_boundary(SHORT_STRING_MAX));
        text
    }
}

/// Why some bytes are not AMQP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("unknown frame type {0}")]
    FrameKind(u8),
    #[error("frame_too_large: a payload of {size} bytes exceeds the frame_max of {frame_max}")]
    FrameTooLarge { size: u32, frame_max: u32 },
    #[error("invalid frame end marker {0}")]
    FrameEnd(u8),
    #[error("a frame's payload has the wrong size for its type")]
    PayloadSize,
    #[error("unknown method {} of class {}", .0.method, .0.class)]
    UnknownMethod(MethodId),
    #[error("cannot decode the method's arguments")]
    Arguments,
    #[error("Malformed UTF-8 in shortstr")]
    Utf8,
    #[error("cannot decode a field table")]
    Table,
    #[error("tables and arrays are nested more than {NESTING_MAX} deep")]
    Nesting,
    #[error("expected content header for class 60, got one for class {class} with weight {weight} instead")]
    ContentClass { class: u16, weight: u16 },
    #[error("cannot decode the message's properties")]
    Properties,
}

impl From<Malformed> for Refusal {
    /// Gives RabbitMQ's code. Where RabbitMQ hangs up without one, it is a frame error.
    #[cold]
    fn from(malformed: Malformed) -> Self {
        let code = match malformed {
            Malformed::ContentClass { .. } => ReplyCode::UnexpectedFrame,
            Malformed::Properties => ReplyCode::InternalError,
            _ => ReplyCode::FrameError,
        };
        Self::new(code, malformed.to_string())
    }
}
