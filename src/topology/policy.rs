//! Policies and operator policies: what they may say, and which one a queue or exchange gets.

use std::cmp::Reverse;
use std::sync::Arc;

use super::arguments::{Merge, Rule, check_retry};
use super::exchange_arguments::ALTERNATE;
use super::{Pattern, QueueKind, VhostId, limits};
use crate::amqp::{FieldTable, Refusal, Value};

/// Keys that tune RabbitMQ's clusters and files and have no queue argument. They are kept, to no effect.
const INERT_KEYS: [&str; 2] = ["target-group-size", "stream-filter-size-bytes"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyClass {
    User,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApplyTo {
    All,
    Exchanges,
    Queues,
    Only(QueueKind),
}

impl ApplyTo {
    const NAMES: [(&str, Self); 6] = [
        ("all", Self::All),
        ("exchanges", Self::Exchanges),
        ("queues", Self::Queues),
        ("classic_queues", Self::Only(QueueKind::Classic)),
        ("quorum_queues", Self::Only(QueueKind::Quorum)),
        ("streams", Self::Only(QueueKind::Stream)),
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|entry| entry.1 == self).map_or("queues", |entry| entry.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub vhost: VhostId,
    pub class: PolicyClass,
    pub name: Arc<str>,
    pub pattern: Pattern,
    pub apply_to: ApplyTo,
    pub priority: i64,
    pub definition: FieldTable,
}

/// The two policies that govern a queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policies {
    pub user: Option<Arc<Policy>>,
    pub operator: Option<Arc<Policy>>,
}

impl Policy {
    pub fn check(&self) -> Result<(), Refusal> {
        let failed = |reason: String| Refusal::precondition(format!("Validation failed\n\n{reason}\n"));
        if self.definition.is_empty() {
            return Err(failed("no policy provided".into()));
        }
        for (key, value) in self.definition.iter() {
            let key = String::from_utf8_lossy(key);
            self.check_entry(&key, &value).map_err(|reason| failed(format!("'{key}' {reason}")))?;
        }
        if self.class == PolicyClass::User {
            check_retry(&self.definition, "")
                .map_err(|(key, why)| failed(format!("'{key}' is invalid: {why}")))?;
        }
        Ok(())
    }

    fn check_entry(&self, key: &str, value: &Value) -> Result<(), String> {
        let rule = Rule::for_policy_key(if key == ALTERNATE { "dead-letter-exchange" } else { key });
        let Some(rule) = rule else {
            let known = INERT_KEYS.contains(&key);
            return if known { Ok(()) } else { Err("is not a recognised policy setting".into()) };
        };
        let for_operators = rule.merge == Merge::Lower
            || matches!(key, "overflow" | "queue-version")
            || key.starts_with("delayed-retry-");
        if self.class == PolicyClass::Operator && !for_operators {
            return Err("is not a recognised operator policy setting".into());
        }
        rule.check(value).map_err(|reason| format!("is invalid: {reason}"))
    }

    /// Whether its pattern matches the name. A slow match uses up one of `slow_matches_left`.
    pub(super) fn matches_in_time(&self, name: &str, slow_matches_left: &mut usize) -> Result<bool, Refusal> {
        let in_time = self.pattern.try_quickly(name).or_else(|| {
            *slow_matches_left = slow_matches_left.checked_sub(1)?;
            self.pattern.try_match(name)
        });
        in_time.ok_or_else(|| {
            Refusal::precondition(format!("the pattern of policy '{}' takes too long to match", self.name))
        })
    }

    /// As in RabbitMQ, a policy with a key that a type of queue cannot follow passes such queues by.
    fn suits(&self, kind: QueueKind) -> bool {
        let tolerated = |key: &str| matches!(key, "queue-version" | "queue-leader-locator");
        self.definition.iter().filter_map(|(key, _)| str::from_utf8(key).ok()).all(|key| match key {
            "target-group-size" => kind == QueueKind::Quorum,
            _ => tolerated(key) || Rule::for_policy_key(key).is_none_or(|rule| rule.applies_to(kind)),
        })
    }
}

/// A vhost's policies.
#[derive(Clone, Default)]
pub struct PolicyBook([Vec<Arc<Policy>>; 2]);

impl PolicyBook {
    /// Highest priority first, and then by name.
    pub fn all(&self, class: PolicyClass) -> &[Arc<Policy>] {
        &self.0[class as usize]
    }

    pub fn get(&self, class: PolicyClass, name: &str) -> Option<&Arc<Policy>> {
        self.all(class).iter().find(|policy| &*policy.name == name)
    }

    /// Refuses a new name that would hold up other requests, or escape a policy that gives up on it.
    pub(super) fn check_effort(&self, name: &str) -> Result<(), Refusal> {
        let mut slow_matches_left = limits::SLOW_MATCHES_OF_A_NAME;
        let mut risky = self.0.iter().flatten().filter(|policy| policy.pattern.backtracks());
        risky.try_for_each(|policy| policy.matches_in_time(name, &mut slow_matches_left).map(drop))
    }

    pub(super) fn for_queue(&self, name: &str, kind: QueueKind) -> Policies {
        let covered = [ApplyTo::All, ApplyTo::Queues, ApplyTo::Only(kind)];
        let [user, operator] = self.0.each_ref().map(|policies| {
            let mut candidates = policies
                .iter()
                .filter(|policy| kind != QueueKind::Delay && covered.contains(&policy.apply_to));
            candidates.find(|policy| policy.pattern.matches(name) && policy.suits(kind)).cloned()
        });
        Policies { user, operator }
    }

    pub(super) fn for_exchange(&self, name: &str) -> Option<&Arc<Policy>> {
        self.all(PolicyClass::User).iter().filter(|_| !name.is_empty()).find(|policy| {
            matches!(policy.apply_to, ApplyTo::All | ApplyTo::Exchanges) && policy.pattern.matches(name)
        })
    }

    pub(super) fn insert(&mut self, policy: &Arc<Policy>) -> Option<Arc<Policy>> {
        let old = self.remove(policy.class, &policy.name);
        let policies = &mut self.0[policy.class as usize];
        let rank = (Reverse(policy.priority), &policy.name);
        let place = policies.partition_point(|other| (Reverse(other.priority), &other.name) < rank);
        policies.insert(place, policy.clone());
        old
    }

    pub(super) fn remove(&mut self, class: PolicyClass, name: &str) -> Option<Arc<Policy>> {
        let place = self.all(class).iter().position(|policy| &*policy.name == name)?;
        Some(self.0[class as usize].remove(place))
    }
}
