//! Setting and deleting policies, and applying them to what is live.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::decide::{check_count, check_given_name};
use super::{Change, ExchangeDefinition, Planner, Policy, PolicyClass, QueueDefinition, VhostId, limits};
use crate::amqp::Refusal;

impl Planner {
    /// Sets them all, then applies them to what is live in one pass per vhost.
    pub fn put_policies(&mut self, policies: Vec<Policy>) -> Result<(), Refusal> {
        self.atomically(|planner| {
            let mut added = BTreeMap::<_, Vec<_>>::new();
            for policy in policies {
                check_given_name("a policy's name", &policy.name)?;
                policy.check()?;
                let vhost = planner.topology().find_vhost(policy.vhost)?;
                let old = vhost.policies.get(policy.class, &policy.name).map(Arc::as_ref);
                match old {
                    Some(old) if *old == policy => continue,
                    Some(_) => {}
                    None => {
                        check_count("policies", vhost.policies.all(policy.class).len(), limits::POLICIES)?
                    }
                }
                planner.check_room_for_policy(&policy, old)?;
                let policy = Arc::new(policy);
                added.entry(policy.vhost).or_default().push(policy.clone());
                planner.push(Change::PutPolicy(policy));
            }
            added.into_iter().try_for_each(|(vhost, added)| planner.reapply_policies(vhost, &added))
        })
    }

    pub fn delete_policy(&mut self, vhost: VhostId, class: PolicyClass, name: &str) -> Result<(), Refusal> {
        if self.topology().find_vhost(vhost)?.policies.get(class, name).is_none() {
            return Err(Refusal::not_found(self.topology().describe("no policy", vhost, name)));
        }
        self.push(Change::DeletePolicy(vhost, class, name.into()));
        self.reapply_policies(vhost, &[])
    }

    /// Governs anew what one of the `added` policies matches, and what has lost its policy.
    fn reapply_policies(&mut self, vhost: VhostId, added: &[Arc<Policy>]) -> Result<(), Refusal> {
        let (topology, mut slow_matches_left) = (self.topology(), limits::SLOW_MATCHES);
        let vhost = topology.find_vhost(vhost)?;
        let is_gone = |policy: &Arc<Policy>| vhost.policies.get(policy.class, &policy.name) != Some(policy);
        let mut is_touched = |name: &str, held: &[&Option<Arc<Policy>>]| {
            let mut touched = held.iter().copied().flatten().any(is_gone);
            for policy in added {
                touched |= policy.matches_in_time(name, &mut slow_matches_left)?;
            }
            Ok::<_, Refusal>(touched)
        };
        let (mut queues, mut exchanges) = (Vec::new(), Vec::new());
        for queue in topology.queues_in(vhost) {
            if is_touched(&queue.name, &[&queue.policies.user, &queue.policies.operator])? {
                queues.push(queue.clone());
            }
        }
        for exchange in topology.exchanges_in(vhost) {
            if is_touched(&exchange.name, &[&exchange.policy])? {
                exchanges.push(exchange.definition.clone());
            }
        }
        queues.sort_unstable_by_key(|queue| queue.id);
        exchanges.sort_unstable_by_key(|exchange| exchange.id);
        for old in queues {
            let mut queue = QueueDefinition::clone(&old);
            self.govern_queue(&mut queue);
            if queue.policies != old.policies {
                self.push(Change::PutQueue(Arc::new(queue)));
            }
        }
        for old in exchanges {
            let mut exchange = ExchangeDefinition::clone(&old);
            self.govern_exchange(&mut exchange);
            if exchange.policy != old.policy {
                self.push(Change::PutExchange(Arc::new(exchange)));
            }
        }
        Ok(())
    }
}
