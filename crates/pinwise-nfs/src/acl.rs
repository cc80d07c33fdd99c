//! A file's ACL, which the client carries from one file to another and hardly reads.

/// An ACL in the form of the version that gave it.
#[derive(Clone, Debug)]
pub(crate) struct Acl {
    /// The entries in XDR, after their count.
    pub entries: Vec<u8>,
    pub count: u32,
    /// The group's and others' bits of a mode that says the same, if any mode does. Servers make up such
    /// an ACL for a file that has none.
    pub as_mode: Option<u32>,
}

impl Acl {
    /// Whether it gives everyone what `other` does. Version 3's entries for the owner and the group hold
    /// their ids, which may differ where the mode says all.
    pub(crate) fn grants_as(&self, other: &Self) -> bool {
        self.entries == other.entries || (self.as_mode.is_some() && self.as_mode == other.as_mode)
    }
}
