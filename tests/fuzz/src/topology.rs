//! The records of `topology.redb`, altered behind its checksums: a start refuses them, or gets a topology that works.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use leveret::admin::{export_definitions, import_definitions};
use leveret::amqp::{FieldTable, Properties};
use leveret::control::{Record, write_for};
use leveret::topology::{Planner, QueueKind, Routes};

use crate::Target;
use crate::choices::{Choices, random_seeds};
use crate::definitions::DOCUMENT;

pub const TARGET: Target =
    Target { name: "topology", check, seeds: || random_seeds(100, 8), memory_bytes: 256 << 20 };

static RECORDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut planner = Planner::new(2);
    import_definitions(&mut planner, DOCUMENT.as_bytes(), Default::default()).unwrap();
    records(&planner)
});

/// What the database would hold after the pending changes, in its order.
pub fn records(planner: &Planner) -> Vec<Vec<u8>> {
    let table: BTreeMap<_, _> = planner.pending().iter().filter_map(write_for).collect();
    table.values().flatten().map(Record::encode).collect()
}

pub fn restore(records: &[Vec<u8>]) -> Option<Planner> {
    let mut planner = Planner::new(3);
    records.iter().all(|record| Record::restore(record, &mut planner)).then_some(planner)
}

fn check(input: &[u8]) {
    let (mut records, choices) = (RECORDS.clone(), &mut Choices::new(input));
    for _ in 0..RECORDS.len() / 2 {
        let index = choices.below(records.len());
        match choices.below(8) {
            _ if choices.is_over() => break,
            0 => _ = records.remove(index),
            1 => records.insert(index, records[choices.below(records.len())].clone()),
            2 => records.push(choices.bytes(80).to_vec()),
            _ => choices.spoil(&mut records[index]),
        }
    }
    let Some(mut planner) = restore(&records) else { return };
    let topology = planner.topology().clone();
    serde_json::from_str::<serde_json::Value>(&export_definitions(&topology, None)).unwrap();
    // Two that share an id would share their messages, and of two that share a name one could not be reached.
    for vhost in topology.vhosts() {
        assert_eq!(topology.vhost(&vhost.name).map(|found| found.id), Some(vhost.id));
        for queue in topology.queues_in(vhost) {
            assert_eq!(topology.queue(vhost.id, &queue.name).map(|found| found.id), Some(queue.id));
        }
    }
    let headers: FieldTable = [("k", 1.into()), ("x-delay", 1.into())].into_iter().collect();
    let properties = Properties { headers: Some(headers.as_table()), ..Properties::default() };
    for exchange in topology.exchanges() {
        let mut routes = Routes::default();
        topology.route(exchange.id, &[b"k", b"a.k.b"], &properties, &mut routes);
        assert!(routes.queues.iter().all(|&id| topology.queue_by_id(id).is_some()));
    }
    let deleted: Vec<_> = topology.vhosts().map(|vhost| planner.delete_vhost(vhost.id)).collect();
    if deleted.iter().all(Result::is_ok) {
        let left = planner.topology();
        // A delayed exchange whose record is gone leaves its queue, which nobody can see.
        let queues = left.queues().filter(|queue| queue.kind != QueueKind::Delay);
        assert_eq!((queues.count(), left.exchanges().len(), left.binding_count()), (0, 0, 0));
    }
}
