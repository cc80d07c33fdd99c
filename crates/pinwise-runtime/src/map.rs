//! What a handler keeps for each connection.
//!
//! A worker numbers its connections densely and reuses the numbers, so a vector serves as the map.

use pinwise::ConnectionId;

/// A value for each of one worker's connections, found with no hashing. A connection that has ended
/// is never taken for the one that has its [index](ConnectionId::index) now.
///
/// Insert when the connection is [created](crate::Context::create), and remove in
/// [`handle_closed`](crate::Handler::handle_closed).
#[derive(Debug)]
pub struct ConnectionMap<T>(Vec<Option<(ConnectionId, T)>>);

impl<T> Default for ConnectionMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ConnectionMap<T> {
    /// Sets a connection's value.
    pub fn insert(&mut self, connection: ConnectionId, value: T) {
        self.0.resize_with(self.0.len().max(connection.index() + 1), || None);
        self.0[connection.index()] = Some((connection, value));
    }

    /// A connection's value.
    #[inline]
    pub fn get_mut(&mut self, connection: ConnectionId) -> Option<&mut T> {
        let (id, value) = self.0.get_mut(connection.index())?.as_mut()?;
        (*id == connection).then_some(value)
    }

    /// Takes a connection's value out.
    pub fn remove(&mut self, connection: ConnectionId) -> Option<T> {
        let slot = self.0.get_mut(connection.index())?;
        slot.take_if(|(id, _)| *id == connection).map(|(_, value)| value)
    }

    /// Every value.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().map(|(_, value)| value)
    }

    /// Every value, to change.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten().map(|(_, value)| value)
    }
}
