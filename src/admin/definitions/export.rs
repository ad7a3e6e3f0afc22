//! Writes definitions, one object at a time and in a stable order.

use serde_json::{Value, json};

use crate::admin::api::bindings::BindingRow;
use crate::admin::api::{exchanges, parameters, permissions, policies, queues, users, vhosts};
use crate::admin::json::merged;
use crate::admin::{RABBITMQ_VERSION, VERSION};
use crate::topology::{Destination, PolicyClass, QueueDefinition, Topology, Vhost};

/// An exclusive or server-named queue belongs to a running client, and could not be imported.
fn is_exported(queue: &QueueDefinition) -> bool {
    queue.owner.is_none() && !queue.name.starts_with("amq.")
}

fn sorted<T, K: Ord>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> impl Iterator<Item = T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable_by_key(key);
    items.into_iter()
}

struct Document {
    text: String,
    names_vhosts: bool,
}

impl Document {
    fn section(&mut self, name: &str, items: impl Iterator<Item = Value>) {
        self.text += &format!(",\n\"{name}\":[");
        for (index, mut item) in items.enumerate() {
            if let Some(fields) = item.as_object_mut().filter(|_| !self.names_vhosts) {
                fields.remove("vhost");
            }
            self.text += if index == 0 { "\n" } else { ",\n" };
            self.text += &item.to_string();
        }
        self.text += "]";
    }
}

pub fn export(topology: &Topology, only: Option<&Vhost>) -> String {
    let chosen = topology.vhosts().filter(|vhost| only.is_none_or(|only| only.id == vhost.id));
    let chosen: Vec<_> = sorted(chosen, |vhost| vhost.name.clone()).collect();
    let each = || chosen.iter().copied();
    let mut document = Document { text: heading(topology, only).to_string(), names_vhosts: only.is_none() };
    document.text.pop();
    if only.is_none() {
        document.section(
            "users",
            sorted(topology.users(), |user| user.name.clone()).map(|user| users::to_json(user)),
        );
        document.section("vhosts", each().map(|vhost| vhosts::to_json(vhost, topology)));
        let grants = each().flat_map(|vhost| sorted(vhost.permissions(), |grant| grant.user.clone()));
        document.section("permissions", grants.map(|grant| permissions::to_json(grant, topology)));
        let grants = each().flat_map(|vhost| {
            sorted(vhost.topic_permissions(), |grant| (grant.user.clone(), grant.exchange.clone()))
        });
        document
            .section("topic_permissions", grants.map(|grant| permissions::topic_to_json(grant, topology)));
        document.section("global_parameters", parameters::globals(topology));
    }
    document.section("parameters", each().flat_map(parameters::of));
    let policies = each().flat_map(|vhost| vhost.policies.all(PolicyClass::User));
    document.section("policies", policies.map(|policy| policies::to_json(policy, topology)));
    let queues = each().flat_map(|vhost| sorted(topology.queues_in(vhost), |&queue| &queue.name));
    let queues = queues.filter(|queue| is_exported(queue));
    document.section("queues", queues.map(|queue| queues::to_json(queue, topology.vhost_name(queue.vhost))));
    let exchanges = |vhost| sorted(topology.exchanges_in(vhost), |&exchange| &exchange.name);
    let declared = each().flat_map(exchanges).filter(|exchange| !exchange.is_standard());
    document.section(
        "exchanges",
        declared.map(|exchange| exchanges::to_json(exchange, topology.vhost_name(exchange.vhost))),
    );
    let bindings = each().flat_map(|vhost| {
        let bindings =
            exchanges(vhost).flat_map(|exchange| sorted(exchange.bindings(), |binding| binding.id));
        bindings
            .filter(|binding| match binding.destination {
                Destination::Queue(id) => topology.queue_by_id(id).is_some_and(|queue| is_exported(queue)),
                Destination::Exchange(_) => true,
            })
            .map(move |binding| BindingRow::new(binding, vhost, topology).definition())
    });
    document.section("bindings", bindings);
    document.text + "}\n"
}

fn heading(topology: &Topology, only: Option<&Vhost>) -> Value {
    let scope = match only {
        None => {
            json!({ "rabbitmq_definition_format": "cluster", "original_cluster_name": topology.cluster_name() })
        }
        Some(vhost) => json!({
            "rabbitmq_definition_format": "single_virtual_host",
            "original_vhost_name": vhost.name,
            "description": vhost.description,
            "metadata": vhosts::to_json(vhost, topology)["metadata"],
            "limits": vhosts::limits_json(vhost).unwrap_or(json!({})),
        }),
    };
    let product = json!({
        "rabbit_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "product_name": "Leveret",
        "product_version": VERSION,
    });
    merged(product, scope)
}
