//! Which messages an errand is about.

use memchr::memmem::Finder;

use crate::amqp::{Properties, Value};
use crate::message::View;

/// Every part that is given must match.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Each name with its value as text, or with `None` for any value.
    pub headers: Vec<(String, Option<String>)>,
    pub routing_key: Option<String>,
    pub message_id: Option<String>,
    /// Text that the body contains.
    pub body: Option<Finder<'static>>,
}

impl Filter {
    pub(super) fn matches(&self, view: &View) -> bool {
        self.routing_key.as_ref().is_none_or(|key| key.as_bytes() == view.key)
            && (self.headers.is_empty() && self.message_id.is_none()
                || self.matches_properties(&Properties::decode_trusted(view.properties)))
            && self.body.as_ref().is_none_or(|text| text.find(view.body).is_some())
    }

    fn matches_properties(&self, properties: &Properties) -> bool {
        self.message_id.as_ref().is_none_or(|id| properties.message_id == Some(id.as_bytes()))
            && self.headers.iter().all(|(name, wanted)| {
                // No reader of the queue may learn who else has a copy.
                properties
                    .header(name)
                    .filter(|_| name != "BCC")
                    .is_some_and(|value| wanted.as_ref().is_none_or(|text| spells(text, value)))
            })
    }
}

/// A person cannot tell the number 7 from the string "7" in a listing, so the text matches both.
fn spells(text: &str, value: Value) -> bool {
    match value {
        Value::String(bytes) | Value::Bytes(bytes) => bytes == text.as_bytes(),
        Value::Bool(flag) => text.parse() == Ok(flag),
        Value::F32(number) => text.parse() == Ok(number),
        Value::F64(number) => text.parse() == Ok(number),
        Value::Timestamp(seconds) => text.parse() == Ok(seconds),
        Value::Decimal { scale, value } => text.parse() == Ok(f64::from(value) / 10f64.powi(scale.into())),
        Value::Array(items) => items.iter().any(|item| spells(text, item)),
        _ => value.as_integer().is_some_and(|number| text.parse() == Ok(number)),
    }
}
