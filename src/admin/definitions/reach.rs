//! Makes imported policies govern the queues that they governed in RabbitMQ, and no others.
//!
//! A queue gets one policy, so one that reaches further brings its limits along, and one that reaches less far
//! lets in those of a lower priority. Either can drop messages. A policy whose reach would change is
//! replaced by one for each type of object that it reached.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::admin::RABBITMQ_VERSION;
use crate::admin::fields::Fields;
use crate::amqp::{FieldTable, Value};
use crate::topology::limits::NAME_BYTES;
use crate::topology::{ALTERNATE, ApplyTo, Policy, QueueKind, Topology, key_suits};

const TARGETS: [ApplyTo; 4] = [
    ApplyTo::Only(QueueKind::Classic),
    ApplyTo::Only(QueueKind::Quorum),
    ApplyTo::Only(QueueKind::Stream),
    ApplyTo::Exchanges,
];

/// A policy cannot be empty. This has no effect, and suits every type and both classes, in RabbitMQ too.
const NOTHING: (&str, Value) = ("queue-version", Value::I64(2));

/// Whom a file was written for.
#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Leveret,
    RabbitMq([u32; 3]),
}

impl Product {
    /// `rabbitmqctl` names no product, and the files that people write for RabbitMQ name no version either.
    pub fn of(document: &Fields) -> Self {
        let text = |name| document.get(name)?.as_str();
        if text("product_name") == Some("Leveret") {
            return Self::Leveret;
        }
        let parse = |version: &str| {
            let mut numbers = version.split(|letter: char| !letter.is_ascii_digit()).map(str::parse);
            Some([
                numbers.next()?.ok()?,
                numbers.next()?.ok()?,
                numbers.next().and_then(Result::ok).unwrap_or(0),
            ])
        };
        let given = text("rabbitmq_version").or(text("rabbit_version")).and_then(parse);
        Self::RabbitMq(given.or(parse(RABBITMQ_VERSION)).expect("ours is a version"))
    }

    /// Whether a policy with this key passed such queues over.
    fn passes_over(self, key: &str, kind: QueueKind) -> bool {
        use QueueKind::{Classic, Quorum, Stream};
        let Self::RabbitMq(version) = self else { return !key_suits(key, kind) };
        match (kind, key) {
            (Classic, "delivery-limit" | "dead-letter-strategy") => version >= [3, 10, 0],
            (Classic, "max-in-memory-length" | "max-in-memory-bytes" | "target-group-size") => {
                version >= [3, 12, 7]
            }
            (Classic, "queue-leader-locator") => ([3, 9, 0]..[4, 0, 0]).contains(&version),
            (Quorum, "queue-leader-locator") => ([3, 9, 0]..[3, 10, 0]).contains(&version),
            (Quorum, "message-ttl") => version < [3, 10, 0],
            (Quorum | Stream, _) if key.starts_with("ha-") => true,
            _ => !key_suits(key, kind),
        }
    }

    /// Whether the key did anything, to a target that its policy reached.
    fn follows(self, key: &str, target: ApplyTo) -> bool {
        match (target, key) {
            (ApplyTo::Only(QueueKind::Classic), "delivery-limit" | "dead-letter-strategy") => {
                self == Self::Leveret
            }
            (ApplyTo::Only(kind), _) => key != ALTERNATE && key_suits(key, kind),
            _ => key == ALTERNATE,
        }
    }
}

/// A policy without the keys that were left out of it, and all the keys that it had.
pub struct Imported {
    pub policy: Policy,
    pub keys: Vec<String>,
}

impl Imported {
    /// What it set for a target, if it reached that.
    fn effect(&self, product: Product, target: ApplyTo) -> Option<FieldTable> {
        let is_passed = matches!(target, ApplyTo::Only(kind) if self.keys.iter().any(|key| product.passes_over(key, kind)));
        let followed = self.keys.iter().filter(|key| product.follows(key, target));
        let entries = followed.filter_map(|key| Some((key.as_str(), self.policy.definition.get(key)?)));
        (self.policy.apply_to.covers(target) && !is_passed).then(|| entries.collect())
    }

    fn is_same_here(&self, product: Product) -> bool {
        let keys =
            self.keys.iter().filter(|key| self.policy.definition.get(key).is_some()).cloned().collect();
        let here = Self { policy: self.policy.clone(), keys };
        !self.policy.definition.is_empty()
            && TARGETS
                .iter()
                .all(|&target| self.effect(product, target) == here.effect(Product::Leveret, target))
    }
}

fn part_name(name: &str, target: ApplyTo) -> String {
    let ending = format!(" ({})", target.name());
    name[..name.floor_char_boundary(NAME_BYTES - ending.len())].to_owned() + &ending
}

/// The parts that earlier imports split off this policy.
fn stored_parts(policy: &Policy, topology: &Topology) -> impl Iterator<Item = Arc<Policy>> {
    let book = topology.vhost_by_id(policy.vhost).map(|vhost| &vhost.policies);
    TARGETS
        .into_iter()
        .filter_map(move |target| book?.get(policy.class, &part_name(&policy.name, target)).cloned())
}

/// The policies to set, and notices of those that are not as in the file.
pub fn keep(imported: Vec<Imported>, product: Product, topology: &Topology) -> (Vec<Policy>, Vec<String>) {
    let contest = |policy: &Policy, target: ApplyTo| (policy.vhost, policy.class as u8, target.name());
    let mut lowest = HashMap::default();
    for (one, target) in imported.iter().flat_map(|one| TARGETS.map(|target| (one, target))) {
        if one.effect(product, target).is_some_and(|effect| !effect.is_empty()) {
            let priority = lowest.entry(contest(&one.policy, target)).or_insert(i64::MAX);
            *priority = one.policy.priority.min(*priority);
        }
    }
    let earlier = Vec::from_iter(imported.iter().flat_map(|one| stored_parts(&one.policy, topology)));
    let (mut policies, mut notices) = (Vec::new(), Vec::new());
    for one in imported {
        if one.is_same_here(product) {
            policies.push(one.policy);
            continue;
        }
        let (name, mut parts) = (&one.policy.name, Vec::new());
        for apply_to in TARGETS {
            let Some(effect) = one.effect(product, apply_to) else { continue };
            // An exchange that gains an alternate drops nothing, and one that is kept from its own would.
            let outranks = |lowest: &i64| *lowest <= one.policy.priority && apply_to != ApplyTo::Exchanges;
            let (definition, purpose) = if !effect.is_empty() {
                (effect, "")
            } else if lowest.get(&contest(&one.policy, apply_to)).is_some_and(outranks) {
                ([NOTHING].into_iter().collect(), ", where it only keeps equal and lower priorities off")
            } else {
                continue;
            };
            let target = apply_to.name();
            let name = if parts.is_empty() { name.clone() } else { part_name(name, apply_to).into() };
            parts.push(format!("{name:?} for {target}{purpose}"));
            policies.push(Policy { name, apply_to, definition, ..one.policy.clone() });
        }
        notices.push(if parts.is_empty() {
            format!("skipped policy {name:?}: it sets nothing that applies here")
        } else {
            format!("to reach only what it did in RabbitMQ, policy {name:?} became {}", parts.join("; "))
        });
    }
    let identity = |policy: &Policy| (policy.vhost, policy.class as u8, policy.name.clone());
    let renewed = HashSet::from_iter(policies.iter().map(identity));
    for part in earlier.iter().filter(|part| !renewed.contains(&identity(part))) {
        notices.push(format!(
            "policy {:?} is left from an earlier import and still applies: delete it",
            part.name
        ));
    }
    (policies, notices)
}
