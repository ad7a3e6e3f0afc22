//! Lays a graph of routes out in columns, from publishers on the left to queues on the right.

use askama::Template;

use super::graph::{Edge, Graph};
use super::link::Link;

const NODE_WIDTH: i32 = 172;
const NODE_HEIGHT: i32 = 48;
const GAP: i32 = 146;
/// How much of the gap an arrow takes to bend. The rest is straight, and carries its label.
const BEND: i32 = 44;
const ROW: i32 = 66;
const MARGIN: i32 = 20;
/// In widths of a Latin letter.
const NAME_ROOM: usize = 18;
const LABEL_ROOM: usize = 13;

#[derive(Template)]
#[template(path = "picture.html")]
pub struct Picture {
    width: i32,
    height: i32,
    is_explained: bool,
    boxes: Vec<Place>,
    arrows: Vec<Arrow>,
}

struct Place {
    x: i32,
    y: i32,
    class: String,
    link: Option<Link>,
    name: String,
    short_name: String,
    detail: String,
}

struct Arrow {
    path: String,
    head: String,
    class: String,
    label: String,
    short_label: String,
    x: i32,
    y: i32,
}

fn classes(flags: &[(&str, bool)]) -> String {
    Vec::from_iter(flags.iter().filter(|flag| flag.1).map(|flag| flag.0)).join(" ")
}

fn shorten(text: &str, room: usize) -> String {
    let mut used = 0;
    let kept = String::from_iter(text.chars().take_while(|letter| {
        used += console::measure_text_width(letter.encode_utf8(&mut [0; 4]));
        used <= room
    }));
    if kept.len() < text.len() { kept + "…" } else { kept }
}

/// Each node's column. An edge that closes a cycle leads backwards, and all others forwards.
fn columns(graph: &Graph) -> Vec<usize> {
    fn visit(node: usize, edges: &[Edge], seen: &mut [bool], finished: &mut Vec<usize>) {
        if !std::mem::replace(&mut seen[node], true) {
            edges
                .iter()
                .filter(|edge| edge.from == node)
                .for_each(|edge| visit(edge.to, edges, seen, finished));
            finished.push(node);
        }
    }
    let (count, edges) = (graph.nodes.len(), &graph.edges);
    let (mut seen, mut finished, mut columns) = (vec![false; count], Vec::new(), vec![0; count]);
    let sources: Vec<_> = (0..count).filter(|node| edges.iter().all(|edge| edge.to != *node)).collect();
    sources.iter().copied().chain(0..count).for_each(|node| visit(node, edges, &mut seen, &mut finished));
    for (rank, &node) in finished.iter().enumerate().rev() {
        for edge in edges.iter().filter(|edge| edge.from == node && finished[..rank].contains(&edge.to)) {
            columns[edge.to] = columns[edge.to].max(columns[node] + 1);
        }
    }
    for node in sources {
        let nearest = edges.iter().filter(|edge| edge.from == node).map(|edge| columns[edge.to]).min();
        columns[node] = nearest.map_or(0, |column| column - 1);
    }
    columns
}

impl Picture {
    pub fn of(graph: Graph, vhost: &str) -> Self {
        let columns = columns(&graph);
        let column_count = columns.iter().max().map_or(0, |last| last + 1);
        let members = |column| Vec::from_iter((0..columns.len()).filter(|node| columns[*node] == column));
        let rows = (0..column_count).map(|column| members(column).len()).max().unwrap_or(0) as i32;
        // Edges that skip a column or lead back run below the boxes.
        let is_detour = |edge: &Edge| columns[edge.to] != columns[edge.from] + 1;
        let mut corners = vec![(0, 0); columns.len()];
        for column in 0..column_count {
            let mut nodes = members(column);
            nodes.sort_by_key(|node| {
                let feeding = graph.edges.iter().filter(|edge| edge.to == *node && !is_detour(edge));
                let is_detoured = graph.edges.iter().any(|edge| edge.to == *node && is_detour(edge));
                (is_detoured, feeding.map(|edge| corners[edge.from].1).min())
            });
            let top = MARGIN + (rows - nodes.len() as i32) * ROW / 2;
            for (row, node) in (0..).zip(nodes) {
                corners[node] = (MARGIN + column as i32 * (NODE_WIDTH + GAP), top + row * ROW);
            }
        }
        let mut floor = MARGIN + rows * ROW - (ROW - NODE_HEIGHT);
        let arrows = Vec::from_iter(graph.edges.iter().map(|edge| {
            let lane = is_detour(edge).then(|| {
                floor += 24;
                floor
            });
            let merges =
                graph.edges.iter().filter(|other| other.to == edge.to && !is_detour(other)).count() > 1;
            let splits =
                graph.edges.iter().filter(|other| other.from == edge.from && !is_detour(other)).count() > 1;
            let bend = match (splits, merges) {
                (true, true) => (0, GAP),
                (false, true) => (GAP - BEND, GAP),
                (_, false) => (0, BEND),
            };
            Arrow::new(edge, corners[edge.from], corners[edge.to], bend, lane)
        }));
        let is_explained = graph.nodes.iter().any(|node| node.lit);
        let boxes = graph.nodes.into_iter().zip(corners).enumerate().map(|(index, (node, (x, y)))| {
            let link = (node.kind != "more")
                .then(|| Link::object(node.kind, vhost, &node.name).with("tab", "routes"));
            let name = if node.name.is_empty() { "(default)".into() } else { node.name };
            let class = classes(&[(node.kind, true), ("subject", index == 0), ("lit", node.lit)]);
            Place { x, y, class, link, short_name: shorten(&name, NAME_ROOM), name, detail: node.detail }
        });
        let width = 2 * MARGIN + column_count as i32 * (NODE_WIDTH + GAP) - GAP;
        Self { width, height: floor + MARGIN, is_explained, boxes: boxes.collect(), arrows }
    }
}

impl Arrow {
    /// `bend` is the part of the gap in which it changes its height.
    fn new(edge: &Edge, from: (i32, i32), to: (i32, i32), bend: (i32, i32), lane: Option<i32>) -> Self {
        let (x1, y1, x2, y2) = (from.0 + NODE_WIDTH, from.1 + NODE_HEIGHT / 2, to.0, to.1 + NODE_HEIGHT / 2);
        let (end, start, stop) = (x2 - 6, x1 + bend.0, (x1 + bend.1).min(x2 - 8));
        let middle = (start + stop) / 2;
        let (x, y) = match (lane, bend) {
            (Some(lane), _) => ((x1 + x2) / 2, lane),
            (None, (0, GAP)) => (middle, (y1 + y2) / 2),
            (None, (0, _)) => ((stop + end) / 2, y2),
            (None, _) => ((x1 + start) / 2, y1),
        };
        let path = match lane {
            None => format!("M{x1},{y1} H{start} C{middle},{y1} {middle},{y2} {stop},{y2} H{end}"),
            Some(lane) => format!("M{x1},{y1} h14 V{lane} H{} V{y2} H{end}", x2 - 16),
        };
        let more = edge.labels.len().saturating_sub(1);
        let first = edge.labels.first().map_or("", String::as_str);
        Self {
            path,
            head: format!("M{x2},{y2} l-8,-4.5 v9 z"),
            class: classes(&[("dashed", edge.dashed), ("lit", edge.lit)]),
            label: edge.labels.join(", "),
            short_label: if more == 0 {
                shorten(first, LABEL_ROOM)
            } else {
                format!("{} +{more}", shorten(first, LABEL_ROOM - 3))
            },
            x,
            y: y - 9,
        }
    }
}
