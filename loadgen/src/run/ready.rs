//! The connections that have work to do, each listed once, in the order in which they got it.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Ready {
    order: VecDeque<usize>,
    listed: Vec<bool>,
}

impl Ready {
    /// Makes room for one more connection, and marks it.
    pub fn add(&mut self) {
        self.listed.push(false);
        self.mark(self.listed.len() - 1);
    }

    #[inline]
    pub fn mark(&mut self, index: usize) {
        if !self.listed[index] {
            self.listed[index] = true;
            self.order.push_back(index);
        }
    }

    pub fn pop(&mut self) -> Option<usize> {
        self.order.pop_front().inspect(|&index| self.listed[index] = false)
    }

    pub fn count(&self) -> usize {
        self.order.len()
    }
}
