//! The types and arguments of exchanges.

use super::Policy;
use super::arguments::invalid;
use super::values::text;
use crate::amqp::{FieldTable, Refusal};
use crate::routing::{ExchangeKind, check_exchange_arguments};

pub const DELAYED_KIND: &str = "x-delayed-message";
pub const ALTERNATE: &str = "alternate-exchange";

pub(super) fn check_kind_exists(kind: &str) -> Result<(), Refusal> {
    if kind == DELAYED_KIND || ExchangeKind::from_name(kind).is_some() {
        return Ok(());
    }
    Err(Refusal::precondition(format!("unknown exchange type '{kind}'")))
}

/// How an exchange of this declared type routes.
pub(super) fn routing_kind(kind: &str, arguments: &FieldTable) -> Result<ExchangeKind, Refusal> {
    let kind = if kind == DELAYED_KIND { text(arguments, "x-delayed-type") } else { Some(kind) };
    kind.and_then(ExchangeKind::from_name).ok_or_else(|| {
        Refusal::precondition("Invalid argument, 'x-delayed-type' must be an existing exchange type")
    })
}

pub(super) fn check(kind: &str, arguments: &FieldTable, subject: &dyn Fn() -> String) -> Result<(), Refusal> {
    if let Some(value) = arguments.get(ALTERNATE) {
        match value.as_str().map(str::len) {
            Some(..=super::limits::NAME_BYTES) => {}
            Some(_) => return Err(invalid(ALTERNATE, subject, "too long for a name")),
            None => {
                let text =
                    format!("invalid type '{}' for arg '{ALTERNATE}' in {}", value.type_name(), subject());
                return Err(Refusal::precondition(text));
            }
        }
    }
    check_exchange_arguments(routing_kind(kind, arguments)?, arguments)
}

/// The argument beats the policy.
pub(super) fn alternate(arguments: &FieldTable, policy: Option<&Policy>) -> Option<String> {
    text(arguments, ALTERNATE).or_else(|| text(&policy?.definition, ALTERNATE)).map(String::from)
}
