//! Policies and operator policies: what they may say, and which one a queue or exchange gets.

use std::cmp::Reverse;
use std::sync::Arc;

use super::arguments::{Merge, Rule, check_retry};
use super::decide::{check_count, check_sizes};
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

    /// `target` is the exchanges, or one type of queue.
    pub fn covers(self, target: Self) -> bool {
        self == target || self == Self::All || self == Self::Queues && target != Self::Exchanges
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
        check_sizes("a policy's name", &self.name, &self.definition)?;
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

    /// About the bytes of memory that it takes.
    pub fn weight(&self) -> usize {
        self.pattern.weight() + self.definition.as_table().as_bytes().len() + limits::POLICY_OVERHEAD_BYTES
    }

    pub fn check_total_weight(bytes: usize) -> Result<(), Refusal> {
        check_count("bytes of policies", bytes, limits::TOTAL_POLICY_BYTES)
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

    fn fits_queue(&self, name: &str, kind: QueueKind) -> bool {
        let mut keys = self.definition.iter().filter_map(|(key, _)| str::from_utf8(key).ok());
        kind != QueueKind::Delay
            && self.apply_to.covers(ApplyTo::Only(kind))
            && self.pattern.matches(name)
            && keys.all(|key| key_suits(key, kind))
    }
}

/// As in RabbitMQ, a policy with a key that a type of queue cannot follow passes such queues by.
pub fn key_suits(key: &str, kind: QueueKind) -> bool {
    match key {
        "target-group-size" => kind == QueueKind::Quorum,
        "queue-version" | "queue-leader-locator" => true,
        _ => Rule::for_policy_key(key).is_none_or(|rule| rule.applies_to(kind)),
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
        let [user, operator] = self
            .0
            .each_ref()
            .map(|policies| policies.iter().find(|policy| policy.fits_queue(name, kind)).cloned());
        Policies { user, operator }
    }

    /// The policy that would govern this queue, but for its name coming after that of `winner`.
    pub fn rival(&self, winner: &Policy, name: &str, kind: QueueKind) -> Option<&Arc<Policy>> {
        let mut equals = self.all(winner.class).iter().filter(|other| other.priority == winner.priority);
        equals.find(|other| other.name > winner.name && other.fits_queue(name, kind))
    }

    pub(super) fn for_exchange(&self, name: &str) -> Option<&Arc<Policy>> {
        self.all(PolicyClass::User)
            .iter()
            .filter(|_| !name.is_empty())
            .find(|policy| policy.apply_to.covers(ApplyTo::Exchanges) && policy.pattern.matches(name))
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
