//! Objects by the numbers that programs know them by.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut, Range},
};

use rustix::io::Errno;

use super::Result;

/// Numbers are given in turn, so a stale one names nothing for as long as can be.
#[derive(Debug)]
pub(crate) struct Table<T> {
    items: BTreeMap<u32, T>,
    numbers: Range<u32>,
    next: u32,
}

impl<T> Table<T> {
    pub(crate) fn new(numbers: Range<u32>) -> Self {
        Self { items: BTreeMap::new(), next: numbers.start, numbers }
    }

    /// A number for [`insert`](Self::insert).
    pub(crate) fn vacant(&mut self) -> Result<u32> {
        self.vacant_multiple_of(1)
    }

    /// Such a number that `step` divides.
    pub(crate) fn vacant_multiple_of(&mut self, step: u32) -> Result<u32> {
        let mut numbers = (self.next..self.numbers.end).chain(self.numbers.start..self.next);
        let suits = |number: &u32| number.is_multiple_of(step) && !self.items.contains_key(number);
        let number = numbers.find(suits).ok_or(Errno::NOMEM)?;
        self.next = number + 1;
        Ok(number)
    }

    pub(crate) fn insert(&mut self, number: u32, item: T) {
        self.items.insert(number, item);
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.items.get(&number)
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        self.items.remove(&number)
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.items.retain(|_, item| keep(item));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.items.iter().map(|(&number, item)| (number, item))
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }
}

impl<T> Index<u32> for Table<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.items[&number]
    }
}

impl<T> IndexMut<u32> for Table<T> {
    fn index_mut(&mut self, number: u32) -> &mut T {
        self.items.get_mut(&number).expect("the object exists")
    }
}
