//! The arguments of queues: one table says what each may be, where it applies, and how policies set it.

use super::values::{assert_same_argument, text};
use super::{QueueKind, limits};
use crate::amqp::{FieldTable, Refusal, Value};

enum Check {
    Integer(i64, i64),
    Flag,
    /// Fits a short string.
    Name,
    OneOf(&'static [&'static str]),
    Age,
    Factor,
}

/// Who wins when an argument and a policy both set a value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Merge {
    /// No policy may set it.
    Never,
    /// The lower value, where a negative one means no limit. Operator policies may set these.
    Lower,
    Argument,
}

pub(super) struct Rule {
    pub name: &'static str,
    check: Check,
    kinds: &'static [QueueKind],
    pub merge: Merge,
    /// Whether it can be changed on a live queue.
    pub live: bool,
}

const CLASSIC: &[QueueKind] = &[QueueKind::Classic];
const QUORUM: &[QueueKind] = &[QueueKind::Quorum];
const STREAM: &[QueueKind] = &[QueueKind::Stream];
const QUEUES: &[QueueKind] = &[QueueKind::Classic, QueueKind::Quorum];
const ALL: &[QueueKind] = &[QueueKind::Classic, QueueKind::Quorum, QueueKind::Stream];

const COUNT: Check = Check::Integer(0, i64::MAX);
const POSITIVE: Check = Check::Integer(1, i64::MAX);
const DURATION: Check = Check::Integer(1, limits::DURATION_MS as i64);
const LOCATOR: Check = Check::OneOf(&["client-local", "balanced", "random", "least-leaders", "min-masters"]);
const OVERFLOW: Check = Check::OneOf(&["drop-head", "reject-publish", "reject-publish-dlx"]);
const RETRY_TYPE: Check = Check::OneOf(&["all", "failed", "returned", "disabled"]);
const STRATEGY: Check = Check::OneOf(&["at-most-once", "at-least-once"]);

const fn live(name: &'static str, check: Check, kinds: &'static [QueueKind], merge: Merge) -> Rule {
    Rule { name, check, kinds, merge, live: true }
}

const fn fixed(name: &'static str, check: Check, kinds: &'static [QueueKind], merge: Merge) -> Rule {
    Rule { name, check, kinds, merge, live: false }
}

pub(super) const RULES: &[Rule] = &[
    live("x-expires", DURATION, QUEUES, Merge::Lower),
    live("x-message-ttl", Check::Integer(0, limits::DURATION_MS as i64), QUEUES, Merge::Lower),
    live("x-dead-letter-exchange", Check::Name, QUEUES, Merge::Argument),
    live("x-dead-letter-routing-key", Check::Name, QUEUES, Merge::Argument),
    live("x-dead-letter-strategy", STRATEGY, QUEUES, Merge::Argument),
    live("x-max-length", COUNT, QUEUES, Merge::Lower),
    live("x-max-length-bytes", COUNT, ALL, Merge::Lower),
    live("x-overflow", OVERFLOW, QUEUES, Merge::Argument),
    live("x-max-age", Check::Age, STREAM, Merge::Lower),
    live("x-consumer-timeout", COUNT, ALL, Merge::Lower),
    live("x-delivery-limit", Check::Integer(i64::MIN, u32::MAX as i64), QUEUES, Merge::Lower),
    live("x-delayed-retry-type", RETRY_TYPE, QUEUES, Merge::Argument),
    live("x-delayed-retry-min", DURATION, QUEUES, Merge::Lower),
    live("x-delayed-retry-max", DURATION, QUEUES, Merge::Lower),
    live("x-delayed-retry-multiplier", Check::Factor, QUEUES, Merge::Argument),
    live("x-message-deduplication", Check::Flag, QUEUES, Merge::Argument),
    live("x-cache-ttl", DURATION, QUEUES, Merge::Lower),
    live("x-cache-size", Check::Integer(1, u32::MAX as i64), QUEUES, Merge::Lower),
    fixed("x-max-priority", Check::Integer(0, 255), CLASSIC, Merge::Never),
    fixed("x-single-active-consumer", Check::Flag, QUEUES, Merge::Never),
    // The rest tune RabbitMQ's storage and clusters. They are checked and compared, and have no effect.
    fixed("x-queue-mode", Check::OneOf(&["default", "lazy"]), CLASSIC, Merge::Argument),
    fixed("x-queue-version", Check::Integer(1, 2), CLASSIC, Merge::Argument),
    fixed("x-queue-master-locator", Check::Name, CLASSIC, Merge::Argument),
    fixed("x-queue-leader-locator", LOCATOR, ALL, Merge::Argument),
    fixed("x-max-in-memory-length", COUNT, QUORUM, Merge::Lower),
    fixed("x-max-in-memory-bytes", COUNT, QUORUM, Merge::Lower),
    fixed("x-quorum-initial-group-size", POSITIVE, QUORUM, Merge::Never),
    fixed("x-initial-cluster-size", POSITIVE, STREAM, Merge::Argument),
    fixed("x-stream-max-segment-size-bytes", Check::Integer(0, 3_000_000_000), STREAM, Merge::Argument),
];

impl Rule {
    /// The name without `x-`, as policies spell it.
    pub fn policy_key(&self) -> &'static str {
        &self.name[2..]
    }

    pub fn for_policy_key(key: &str) -> Option<&'static Rule> {
        RULES.iter().find(|rule| rule.merge != Merge::Never && rule.policy_key() == key)
    }

    pub fn applies_to(&self, kind: QueueKind) -> bool {
        self.kinds.contains(&kind)
    }

    /// The error is the reason, in RabbitMQ's words where it has any.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        let wrong_type = || format!("{{unacceptable_type,{}}}", value.type_name());
        match self.check {
            Check::Integer(lowest, highest) => match value.as_integer() {
                None => Err(format!("\"expected integer, got {}\"", value.type_name())),
                Some(0) if lowest > 0 => Err("{value_zero,0}".into()),
                Some(number) if number < lowest => Err(format!("{{value_negative,{number}}}")),
                Some(number) if number > highest => Err(format!("{{value_too_large,{number}}}")),
                Some(_) => Ok(()),
            },
            Check::Flag => value.as_bool().map(drop).ok_or_else(wrong_type),
            Check::Name => match value.as_str().ok_or_else(wrong_type)?.len() {
                ..=limits::NAME_BYTES => Ok(()),
                _ => Err(format!("longer than {} bytes", limits::NAME_BYTES)),
            },
            Check::OneOf(choices) if choices.contains(&value.as_str().ok_or_else(wrong_type)?) => Ok(()),
            Check::OneOf(choices) => Err(format!("expected one of {}", choices.join(", "))),
            Check::Age => parse_max_age(value.as_str().ok_or_else(wrong_type)?)
                .map(drop)
                .ok_or("invalid_max_age".into()),
            Check::Factor if (1.0..=1000.0).contains(&value.as_float().ok_or_else(wrong_type)?) => Ok(()),
            Check::Factor => Err("expected a factor from 1 to 1000".into()),
        }
    }
}

/// The arguments that can be changed on a live queue of this kind.
pub fn live_arguments(kind: QueueKind) -> impl Iterator<Item = &'static str> {
    RULES.iter().filter(move |rule| rule.live && rule.applies_to(kind)).map(|rule| rule.name)
}

/// Milliseconds in an age such as `7D`. The units are `Y`, `M`, `D`, `h`, `m` and `s`.
pub fn parse_max_age(age: &str) -> Option<u64> {
    const DAY: u64 = 86_400;
    let (count, unit) = age.split_at(age.find(|letter: char| !letter.is_ascii_digit())?);
    let seconds = match unit {
        "Y" => 365 * DAY,
        "M" => 30 * DAY,
        "D" => DAY,
        "h" => 3600,
        "m" => 60,
        "s" => 1,
        _ => return None,
    };
    count.parse::<u64>().ok().filter(|count| *count > 0)?.checked_mul(seconds * 1000)
}

/// `subject` gives "queue 'q' in vhost '/'".
pub(super) fn invalid(name: &str, subject: &dyn Fn() -> String, reason: &str) -> Refusal {
    Refusal::precondition(format!("invalid arg '{name}' for {}: {reason}", subject()))
}

/// The kind that `x-queue-type` names, if it is given.
pub(super) fn named_kind(
    arguments: &FieldTable,
    subject: &dyn Fn() -> String,
) -> Result<Option<QueueKind>, Refusal> {
    let Some(value) = arguments.get("x-queue-type") else { return Ok(None) };
    let reason = match value.as_str() {
        Some(name) => match QueueKind::from_name(name) {
            Some(kind) => return Ok(Some(kind)),
            None => format!("\"unsupported queue type '{name}'\""),
        },
        None => format!("{{unacceptable_type,{}}}", value.type_name()),
    };
    Err(invalid("x-queue-type", subject, &reason))
}

pub(super) fn check(
    kind: QueueKind,
    arguments: &FieldTable,
    subject: &dyn Fn() -> String,
) -> Result<(), Refusal> {
    for rule in RULES {
        let Some(value) = arguments.get(rule.name) else { continue };
        if !rule.applies_to(kind) {
            let (name, subject, kind) = (rule.name, subject(), kind.name());
            let text = format!("invalid arg '{name}' for {subject} of queue type rabbit_{kind}_queue");
            return Err(Refusal::precondition(text));
        }
        rule.check(&value).map_err(|reason| invalid(rule.name, subject, &reason))?;
    }
    if arguments.get("x-dead-letter-routing-key").is_some()
        && arguments.get("x-dead-letter-exchange").is_none()
    {
        return Err(invalid("x-dead-letter-routing-key", subject, "routing_key_but_no_dlx_defined"));
    }
    check_retry(arguments, "x-").map_err(|(name, reason)| invalid(&name, subject, reason))
}

/// The retry settings must make sense together. The error is the name at fault and the reason.
pub(super) fn check_retry(values: &FieldTable, prefix: &str) -> Result<(), (String, &'static str)> {
    let name = |part: &str| format!("{prefix}delayed-retry-{part}");
    let integer = |part| values.get(&name(part)).and_then(|value| value.as_integer());
    if text(values, &name("type")) == Some("disabled") {
        return Ok(());
    }
    match (integer("min"), integer("max")) {
        (Some(min), Some(max)) if max < min => Err((name("max"), "it is below the minimum pause")),
        (Some(_), _) => Ok(()),
        (None, _) => {
            match ["type", "max", "multiplier"].map(name).into_iter().find(|n| values.get(n).is_some()) {
                Some(name) => Err((name, "it needs a minimum pause (delayed-retry-min)")),
                None => Ok(()),
            }
        }
    }
}

/// Unknown arguments play no part, and as in RabbitMQ neither does `x-consumer-timeout`.
pub(super) fn assert_equivalent(
    kind: QueueKind,
    current: &FieldTable,
    received: &FieldTable,
    subject: &dyn Fn() -> String,
) -> Result<(), Refusal> {
    if current == received {
        return Ok(());
    }
    RULES
        .iter()
        .filter(|rule| rule.applies_to(kind) && rule.name != "x-consumer-timeout")
        .try_for_each(|rule| assert_same_argument(rule.name, current, received, subject))
}
