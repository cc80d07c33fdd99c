//! First-in, first-out lists whose nodes come from one pool.
//!
//! A ring for each queue would stay as large as its busiest moment. With a pool for each engine, an
//! idle queue costs two words, and the nodes in use are the most recently freed, so they are warm.

use std::ops::{Index, IndexMut};

/// A node of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Node(u32);

impl Node {
    /// What follows the last node.
    pub(crate) const END: Self = Self(u32::MAX);
}

/// The ends of one list.
#[derive(Debug)]
pub(crate) struct List {
    head: Node,
    tail: Node,
}

impl Default for List {
    fn default() -> Self {
        Self { head: Node::END, tail: Node::END }
    }
}

impl List {
    /// The oldest node, or [`Node::END`].
    pub(crate) fn head(&self) -> Node {
        self.head
    }

    /// The newest node, if there is any.
    pub(crate) fn tail(&self) -> Node {
        if self.is_empty() { Node::END } else { self.tail }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head == Node::END
    }
}

/// The nodes of many lists.
#[derive(Debug)]
pub(crate) struct Pool<T> {
    nodes: Vec<(T, Node)>,
    free: Node,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), free: Node::END }
    }
}

impl<T: Copy> Pool<T> {
    pub(crate) const NODE_BYTES: usize = size_of::<(T, Node)>();

    /// Sets address space aside for `total` nodes. It becomes resident only as it is used.
    pub(crate) fn reserve(&mut self, total: usize) {
        self.nodes.reserve(total.saturating_sub(self.nodes.len()));
    }

    /// Whether a push would use a node again, and so make no call.
    #[inline(always)]
    pub(crate) fn has_free_node(&self) -> bool {
        self.get(self.free).is_some()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, list: &mut List, value: T) -> Node {
        let mut node = self.free;
        // `Node::END` is past every index, so the bounds check also finds an empty free list.
        if let Some(slot) = self.nodes.get_mut(node.0 as usize) {
            self.free = slot.1;
            *slot = (value, Node::END);
        } else {
            node = Node(self.nodes.len() as u32);
            self.nodes.push((value, Node::END));
        }
        if list.is_empty() {
            list.head = node;
        } else {
            self.nodes[list.tail.0 as usize].1 = node;
        }
        list.tail = node;
        node
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self, list: &mut List) -> Option<T> {
        let node = list.head;
        let (value, next) = self.nodes.get_mut(node.0 as usize)?;
        list.head = std::mem::replace(next, self.free);
        self.free = node;
        Some(*value)
    }

    /// The value at `node`, unless that is [`Node::END`].
    #[inline(always)]
    pub(crate) fn get(&self, node: Node) -> Option<&T> {
        self.nodes.get(node.0 as usize).map(|(value, _)| value)
    }

    #[inline(always)]
    pub(crate) fn next(&self, node: Node) -> Node {
        self.nodes[node.0 as usize].1
    }

    pub(crate) fn iter<'a>(
        &'a self,
        list: &List,
    ) -> impl Iterator<Item = (Node, &'a T)> + use<'a, T> {
        let mut at = list.head;
        std::iter::from_fn(move || {
            let (value, next) = self.nodes.get(at.0 as usize)?;
            Some((std::mem::replace(&mut at, *next), value))
        })
    }
}

impl<T> Index<Node> for Pool<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, node: Node) -> &T {
        &self.nodes[node.0 as usize].0
    }
}

impl<T> IndexMut<Node> for Pool<T> {
    fn index_mut(&mut self, node: Node) -> &mut T {
        &mut self.nodes[node.0 as usize].0
    }
}
