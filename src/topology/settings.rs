//! What a queue really does, once its arguments, policy and operator policy are merged.

use std::sync::Arc;

use super::arguments::{Merge, RULES, Rule};
use super::{Policies, Policy, QueueKind, limits, parse_max_age};
use crate::amqp::{FieldTable, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueSettings {
    pub message_ttl_ms: Option<u64>,
    pub expires_ms: Option<u64>,
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub max_age_ms: Option<u64>,
    pub consumer_timeout_ms: Option<u64>,
    pub overflow: Overflow,
    /// Zero for no priorities.
    pub max_priority: u8,
    pub single_active_consumer: bool,
    pub dead_letter: Option<DeadLetter>,
    pub delivery_limit: DeliveryLimit,
    pub retry: Option<Retry>,
    pub deduplication: Option<Deduplication>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishDlx,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeadLetter {
    pub exchange: String,
    pub routing_key: Option<String>,
    pub at_least_once: bool,
}

/// The limit of a quorum queue that sets none, where a dead-letter exchange will take the message.
pub const QUORUM_DELIVERY_LIMIT: u32 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeliveryLimit {
    #[default]
    Unset,
    Unlimited,
    Limit(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deduplication {
    pub ttl_ms: Option<u64>,
    pub size: u32,
}

/// How a delivered message came back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returned {
    Nacked,
    Rejected,
    ChannelLost,
}

/// Which returns wait. RabbitMQ 4.3 calls a nack "returned", and a reject or a lost channel "failed".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryOn {
    All,
    Failed,
    Returned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    pub on: RetryOn,
    pub min_ms: u64,
    pub max_ms: u64,
    /// Without one, each pause is `min_ms` longer than the last.
    pub multiplier: Option<f64>,
}

impl Retry {
    /// The pause after a message's `return_count`th return, counting from 1. `None` if it need not wait.
    pub fn pause_ms(&self, return_count: u32, how: Returned) -> Option<u64> {
        let class = if how == Returned::Nacked { RetryOn::Returned } else { RetryOn::Failed };
        let count = f64::from(return_count.max(1));
        let growth = self.multiplier.map_or(count, |factor| factor.powf(count - 1.0));
        let pause_ms = (self.min_ms as f64 * growth).round() as u64;
        (self.on == RetryOn::All || self.on == class).then_some(pause_ms.min(self.max_ms))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Argument,
    Policy,
    OperatorPolicy,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Argument => "argument",
            Self::Policy => "policy",
            Self::OperatorPolicy => "operator_policy",
        }
    }
}

/// The value in force for one argument, and where it comes from.
#[derive(Clone, Copy, Debug)]
pub struct Effective<'a> {
    pub name: &'static str,
    pub value: Value<'a>,
    pub source: Source,
}

/// Merges as RabbitMQ does: the operator policy into the policy, and the result with the arguments.
pub fn effective_arguments<'a>(
    kind: QueueKind,
    arguments: &'a FieldTable,
    policies: &'a Policies,
) -> impl Iterator<Item = Effective<'a>> {
    RULES.iter().filter(move |rule| rule.applies_to(kind)).filter_map(move |rule| {
        let from =
            |source, value: Option<Value<'a>>| Some(Effective { name: rule.name, value: value?, source });
        let set_by = |policy: &'a Option<Arc<Policy>>| policy.as_ref()?.definition.get(rule.policy_key());
        let argument = from(Source::Argument, arguments.get(rule.name));
        let operator = from(Source::OperatorPolicy, set_by(&policies.operator));
        let policy = prefer(rule, operator, from(Source::Policy, set_by(&policies.user)));
        let policy_wins = kind == QueueKind::Quorum && rule.name == "x-overflow";
        if policy_wins { policy.or(argument) } else { prefer(rule, argument, policy) }
    })
}

/// `first`, unless the rule takes the lower value and `second` has it.
fn prefer<'a>(
    rule: &Rule,
    first: Option<Effective<'a>>,
    second: Option<Effective<'a>>,
) -> Option<Effective<'a>> {
    let size = |setting: &Effective| magnitude(&setting.value).unwrap_or(u64::MAX);
    match (first, second) {
        (Some(first), Some(second)) if rule.merge == Merge::Lower && size(&second) < size(&first) => {
            Some(second)
        }
        _ => first.or(second),
    }
}

/// A count, or the milliseconds of an age. `None` for a negative number, which stands for no limit.
fn magnitude(value: &Value) -> Option<u64> {
    match value.as_integer() {
        Some(number) => u64::try_from(number).ok(),
        None => parse_max_age(value.as_str()?),
    }
}

impl QueueSettings {
    /// The arguments and policies have been checked.
    pub fn resolve(kind: QueueKind, arguments: &FieldTable, policies: &Policies) -> Self {
        let effective: Vec<_> = effective_arguments(kind, arguments, policies).collect();
        let value = |name: &str| effective.iter().find(|entry| entry.name == name).map(|entry| entry.value);
        let number = |name| magnitude(&value(name)?);
        let text = |name| value(name)?.as_str();
        let flag = |name| value(name).and_then(|value| value.as_bool()) == Some(true);
        let retry_on = match text("x-delayed-retry-type") {
            Some("disabled") => None,
            Some("failed") => Some(RetryOn::Failed),
            Some("returned") => Some(RetryOn::Returned),
            _ => Some(RetryOn::All),
        };
        Self {
            message_ttl_ms: number("x-message-ttl"),
            expires_ms: number("x-expires"),
            max_length: number("x-max-length"),
            max_length_bytes: number("x-max-length-bytes"),
            max_age_ms: number("x-max-age"),
            consumer_timeout_ms: number("x-consumer-timeout"),
            overflow: match text("x-overflow") {
                Some("reject-publish") => Overflow::RejectPublish,
                Some("reject-publish-dlx") => Overflow::RejectPublishDlx,
                _ => Overflow::DropHead,
            },
            // RabbitMQ gives two levels to a queue that asks for a maximum of 0.
            max_priority: number("x-max-priority").map_or(0, |highest| highest.max(1) as u8),
            single_active_consumer: flag("x-single-active-consumer"),
            dead_letter: text("x-dead-letter-exchange").map(|exchange| DeadLetter {
                exchange: exchange.into(),
                routing_key: text("x-dead-letter-routing-key").map(String::from),
                at_least_once: text("x-dead-letter-strategy") == Some("at-least-once"),
            }),
            delivery_limit: match value("x-delivery-limit").map(|limit| magnitude(&limit)) {
                None => DeliveryLimit::Unset,
                Some(None) => DeliveryLimit::Unlimited,
                Some(Some(limit)) => DeliveryLimit::Limit(limit as u32),
            },
            retry: retry_on.zip(number("x-delayed-retry-min")).map(|(on, min_ms)| Retry {
                on,
                min_ms,
                max_ms: number("x-delayed-retry-max").unwrap_or(limits::DURATION_MS),
                multiplier: value("x-delayed-retry-multiplier").and_then(|factor| factor.as_float()),
            }),
            deduplication: flag("x-message-deduplication").then(|| Deduplication {
                ttl_ms: number("x-cache-ttl"),
                size: number("x-cache-size").unwrap_or(100_000) as u32,
            }),
        }
    }
}
