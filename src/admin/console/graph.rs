//! The routes around one queue or exchange, and the way that an explained message takes among them.

use serde_json::Value;

use super::facts::Facts;
use crate::admin::json::table_to_json;
use crate::topology::{Binding, Destination, Topology, VhostId};

/// How many bindings away from the subject the picture goes.
const REACH: usize = 3;
/// The most neighbours that one side of a node shows, and the most nodes in all.
const NEIGHBOURS_MAX: usize = 10;
const NODES_MAX: usize = 60;
/// How many of a node's bindings are looked at to choose its neighbours.
const BINDINGS_READ: usize = 500;

pub struct Node {
    /// `queue` or `exchange`, or `more` for bindings that are left out.
    pub kind: &'static str,
    pub name: String,
    pub detail: String,
    pub lit: bool,
    end: Option<Destination>,
}

pub struct Edge {
    pub from: usize,
    pub to: usize,
    pub labels: Vec<String>,
    /// For dead letters, alternate exchanges and what is left out.
    pub dashed: bool,
    pub lit: bool,
}

/// The subject is the first node.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
}

struct Builder<'a> {
    graph: Graph,
    topology: &'a Topology,
    vhost: VhostId,
}

fn label(key: &str, arguments: &Value) -> String {
    let pairs = arguments.pairs("").into_iter().map(|(name, value)| format!("{name}={value}"));
    Vec::from_iter((!key.is_empty()).then(|| key.to_owned()).into_iter().chain(pairs)).join(" ")
}

impl Graph {
    /// `explanation` is the reply of the API's `explain`, or null.
    pub fn around(subject: Destination, vhost: VhostId, topology: &Topology, explanation: &Value) -> Self {
        let mut builder = Builder { graph: Self::default(), topology, vhost };
        builder.node(subject);
        explanation.items("steps").iter().for_each(|step| builder.light(step));
        for downstream in [true, false] {
            let (mut seen, mut front) = (vec![0], vec![0]);
            for _ in 0..REACH {
                front = front.into_iter().flat_map(|node| builder.expand(node, downstream)).collect();
                front.retain(|node| {
                    !seen.contains(node) && {
                        seen.push(*node);
                        true
                    }
                });
            }
        }
        builder.graph
    }
}

impl Builder<'_> {
    fn exchange(&self, name: &str) -> Option<Destination> {
        self.topology.exchange(self.vhost, name).map(|exchange| Destination::Exchange(exchange.id))
    }

    fn queue(&self, name: &str) -> Option<Destination> {
        self.topology.queue(self.vhost, name).map(|queue| Destination::Queue(queue.id))
    }

    fn find(&self, end: Destination) -> Option<usize> {
        self.graph.nodes.iter().position(|node| node.end == Some(end))
    }

    /// `None` if the picture is full.
    fn node(&mut self, end: Destination) -> Option<usize> {
        if let Some(index) = self.find(end) {
            return Some(index);
        }
        let (kind, detail) = match end {
            _ if self.graph.nodes.len() >= NODES_MAX => return None,
            Destination::Queue(id) => ("queue", self.topology.queue_by_id(id)?.kind.name()),
            Destination::Exchange(id) => ("exchange", self.topology.exchange_by_id(id)?.kind_name()),
        };
        let name = self.topology.destination_name(end)?.to_string();
        let detail = if detail.starts_with("x-") { detail.into() } else { format!("{detail} {kind}") };
        self.graph.nodes.push(Node { kind, name, detail, lit: false, end: Some(end) });
        Some(self.graph.nodes.len() - 1)
    }

    /// A lit edge shows only the keys that matched.
    fn edge(&mut self, from: usize, to: usize, label: String, dashed: bool) -> &mut Edge {
        let edges = &mut self.graph.edges;
        let index = edges.iter().position(|edge| (edge.from, edge.to) == (from, to)).unwrap_or_else(|| {
            edges.push(Edge { from, to, labels: Vec::new(), dashed, lit: false });
            edges.len() - 1
        });
        let edge = &mut edges[index];
        if !edge.lit && !label.is_empty() && !edge.labels.contains(&label) {
            edge.labels.push(label);
        }
        edge
    }

    fn light(&mut self, step: &Value) {
        let Some(from) = self.exchange(&step.text("exchange")).and_then(|end| self.node(end)) else { return };
        self.graph.nodes[from].lit = true;
        let first_edge = self.graph.edges.len();
        let matched = step.items("bindings").iter().filter(|binding| binding.has("matched"));
        let ways = matched.map(|binding| {
            let name = binding.text("destination");
            let end = if binding.is("destination_type", "queue") {
                self.queue(&name)
            } else {
                self.exchange(&name)
            };
            (end, label(&binding.text("routing_key"), binding.at("arguments")), false)
        });
        let alternate =
            step["alternate"].as_str().map(|name| (self.exchange(name), "alternate".into(), true));
        for (end, label, dashed) in Vec::from_iter(ways.chain(alternate)) {
            let Some(to) = end.and_then(|end| self.node(end)) else { continue };
            self.graph.nodes[to].lit = true;
            self.edge(from, to, label, dashed);
        }
        self.graph.edges[first_edge..].iter_mut().for_each(|edge| edge.lit = true);
    }

    /// Adds the neighbours on one side of a node, and returns them.
    fn expand(&mut self, node: usize, downstream: bool) -> Vec<usize> {
        let (topology, Some(end)) = (self.topology, self.graph.nodes[node].end) else { return Vec::new() };
        let way = |other, binding: &Binding| {
            (other, label(&binding.key, &table_to_json(binding.arguments.as_table())), false)
        };
        let (mut ways, total): (Vec<_>, _) = match (end, downstream) {
            (_, false) => {
                let bindings = topology.bindings_to(end).take(BINDINGS_READ);
                let ways = bindings.map(|binding| way(Destination::Exchange(binding.source), binding));
                (ways.collect(), topology.bindings_to(end).count())
            }
            (Destination::Exchange(id), true) => {
                let Some(exchange) = topology.exchange_by_id(id) else { return Vec::new() };
                let ways =
                    exchange.bindings().take(BINDINGS_READ).map(|binding| way(binding.destination, binding));
                (ways.collect(), exchange.bindings().len())
            }
            (Destination::Queue(_), true) => (Vec::new(), 0),
        };
        ways.sort_by(|one, other| {
            (topology.destination_name(one.0), &one.1).cmp(&(topology.destination_name(other.0), &other.1))
        });
        let side_way = self.side_way(end, node == 0).filter(|_| downstream);
        let mut left_out = total - ways.len();
        let ends = |other| if downstream { (node, other) } else { (other, node) };
        let mut neighbours = Vec::new();
        for (other, label, dashed) in ways.into_iter().chain(side_way) {
            let has_room = dashed || neighbours.len() < NEIGHBOURS_MAX;
            let Some(other) = (if has_room { self.node(other) } else { self.find(other) }) else {
                left_out += 1;
                continue;
            };
            self.edge(ends(other).0, ends(other).1, label, dashed);
            if !neighbours.contains(&other) {
                neighbours.push(other);
            }
        }
        if left_out > 0 {
            let (name, more) =
                (format!("{} more", super::facts::count(left_out as f64)), self.graph.nodes.len());
            self.graph.nodes.push(Node {
                kind: "more",
                name,
                detail: "not drawn".into(),
                lit: false,
                end: None,
            });
            self.edge(ends(more).0, ends(more).1, String::new(), true);
        }
        neighbours
    }

    /// Where messages go other than by a binding. Dead letters are followed only from the subject.
    fn side_way(&self, end: Destination, is_subject: bool) -> Option<(Destination, String, bool)> {
        match end {
            Destination::Exchange(id) => {
                let alternate = self.topology.exchange_by_id(id)?.alternate.as_deref()?;
                Some((self.exchange(alternate)?, "alternate".into(), true))
            }
            Destination::Queue(id) => {
                let queue = self.topology.queue_by_id(id).filter(|_| is_subject)?;
                let target = queue.settings.dead_letter.as_ref()?;
                let by_name = target.routing_key.as_deref().filter(|_| target.exchange.is_empty());
                let end =
                    by_name.and_then(|name| self.queue(name)).or_else(|| self.exchange(&target.exchange))?;
                Some((end, "dead letters".into(), true))
            }
        }
    }
}
