//! The two sizes of each wide row side by side, and what the larger does to the cost of one item.

use serde::Serialize;

use super::rows::{Row, Unit};
use crate::wide::{self, Item};

#[derive(Serialize)]
pub struct Growth {
    pub name: String,
    pub sizes: [&'static str; 2],
    pub size_unit: &'static str,
    pub item: &'static str,
    pub rows: [Row; 2],
    /// By broker, an item's cost at the larger size over that at the smaller.
    pub costs: Vec<Option<f64>>,
}

pub fn of(rows: &[Row]) -> Vec<Growth> {
    let growth = |small: &Row| {
        let (wide, _) = wide::find(&small.workload).filter(|(wide, size)| *size == wide.sizes[0])?;
        let suffix = &small.name[small.workload.len()..];
        let large = rows.iter().find(|row| row.name == wide.name_at(wide.sizes[1]) + suffix)?;
        let (item, more_items) = match wide.item {
            Item::Whole(item) => (item, 1.0),
            Item::Part(item) => (item, 10.0),
        };
        let costs = small.cells.iter().zip(&large.cells).map(|(before, after)| {
            let change = after.spread?.median / before.spread?.median;
            Some(if small.unit == Unit::PerSecond { 1.0 / change } else { change } / more_items)
        });
        Some(Growth {
            name: format!("{}{suffix}", wide.name),
            sizes: wide.sizes,
            size_unit: wide.size_unit,
            item,
            costs: costs.collect(),
            rows: [small.clone(), large.clone()],
        })
    };
    rows.iter().filter_map(growth).collect()
}
