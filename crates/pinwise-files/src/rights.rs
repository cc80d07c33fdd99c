//! Whether a local file may be replaced, and what its replacement takes over: owner, group, mode, ACL and
//! other extended attributes.
//!
//! It reads the old file, and changes only the draft.

use std::{
    ffi::{CStr, CString},
    fs::{File, Metadata, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
};

use pinwise::{Error, Result};
use rustix::{
    fs::{
        Access, AtFlags, OFlags, XattrFlags, accessat, fgetxattr, flistxattr, fremovexattr,
        fsetxattr,
    },
    io::Errno,
};

use crate::{locks, place::Place, rules};

/// Linux's limit on a value, and on a list of names.
const MAX_XATTR: usize = 64 << 10;
const POSIX_ACL: &CStr = c"system.posix_acl_access";
/// These vouch for the old bytes, and a write would void them too.
const OF_OLD_BYTES: [&CStr; 3] = [c"security.capability", c"security.ima", c"security.evm"];

/// Who may do what with a file.
#[derive(Debug)]
pub(crate) struct Rights {
    metadata: Metadata,
    /// With ACLs last, as they may take away the right to set the others.
    xattrs: Vec<(CString, Vec<u8>)>,
}

fn attributes_error(cause: impl Into<io::Error>) -> Error {
    Error::os("its attributes cannot be read", cause)
}

fn xattr(file: &File, name: &CStr) -> Result<Option<Vec<u8>>, Errno> {
    let mut value = vec![0; MAX_XATTR];
    match fgetxattr(file, name, &mut value[..]) {
        Ok(len) => Ok(Some(value[..len].to_vec())),
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        Err(errno) => Err(errno),
    }
}

fn is_acl(name: &CStr) -> bool {
    name.to_bytes().starts_with(b"system.")
}

fn xattrs(file: &File) -> Result<Vec<(CString, Vec<u8>)>, Errno> {
    let mut list = vec![0; MAX_XATTR];
    let len = match flistxattr(file, &mut list[..]) {
        Err(Errno::OPNOTSUPP) => 0,
        len => len?,
    };
    let names = list[..len].split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul);
    let mut found = Vec::new();
    for name in names.filter(|name| !OF_OLD_BYTES.contains(name)) {
        if let Some(value) = xattr(file, name)? {
            found.push((name.to_owned(), value));
        }
    }
    found.sort_by_key(|(name, _)| is_acl(name));
    Ok(found)
}

impl Rights {
    /// The rights of the file at `place`, if there is one. It fails if that file must not be replaced.
    pub(crate) fn of_replaceable(place: &Place) -> Result<Option<Self>> {
        match place.metadata()? {
            None => return Ok(None),
            Some(found) if found.is_file() => {}
            Some(_) => return Err(rules::irreplaceable("it is not a regular file")),
        }
        // A rename asks only for the right to write the directory.
        accessat(&place.directory, &place.name, Access::WRITE_OK, AtFlags::EACCESS)
            .map_err(|errno| Error::os("it is write-protected", errno))?;
        // Without NONBLOCK, the open would wait for a lease or for a pipe that has taken the name.
        let file = match place.open(OFlags::RDONLY | OFlags::NONBLOCK) {
            Err(Errno::ACCESS) => place.open(OFlags::WRONLY | OFlags::NONBLOCK),
            opened => opened,
        };
        let file = file.map_err(attributes_error)?;
        let metadata = file.metadata().map_err(attributes_error)?;
        rules::check_one_name(metadata.nlink())?;
        // QEMU or a block server would go on writing a file that has no name, and lose those writes.
        locks::lock_unused(&file)?;
        Ok(Some(Self { metadata, xattrs: xattrs(&file).map_err(attributes_error)? }))
    }

    fn suits_any_group(&self) -> bool {
        let has_acl = self.xattrs.iter().any(|(name, _)| is_acl(name));
        !has_acl && rules::suits_any_group(self.metadata.mode())
    }

    /// Gives `draft` the owner and the group. This comes first, so that a refusal costs no transfer.
    pub(crate) fn give_owners(&self, draft: &File) -> Result<()> {
        let own = draft.metadata().map_err(attributes_error)?;
        let refused = |what, id, cause| {
            rules::cannot_keep(format_args!("{what} {id}"), Error::os("chown failed", cause))
        };
        let owner = self.metadata.uid();
        if own.uid() != owner {
            fchown(draft, Some(owner), None).map_err(|cause| refused("owner", owner, cause))?;
        }
        let group = self.metadata.gid();
        if own.gid() != group
            && let Err(cause) = fchown(draft, None, Some(group))
            && !self.suits_any_group()
        {
            return Err(refused("group", group, cause));
        }
        Ok(())
    }

    /// Gives `draft` all the rest but set-id bits, which a write would have cleared.
    pub(crate) fn give_access(&self, draft: &File) -> Result<()> {
        let own = draft.metadata().map_err(attributes_error)?;
        let has_group = own.gid() == self.metadata.gid() || self.suits_any_group();
        if own.uid() != self.metadata.uid() || !has_group {
            return Err(rules::changed_hands());
        }
        // It came from the directory's default ACL, and the mode would bring it into force.
        if xattr(draft, POSIX_ACL).map_err(attributes_error)?.is_some() {
            fremovexattr(draft, POSIX_ACL)
                .map_err(|errno| Error::os("the draft's ACL cannot be removed", errno))?;
        }
        for (name, value) in &self.xattrs {
            if xattr(draft, name).map_err(attributes_error)?.as_ref() != Some(value) {
                fsetxattr(draft, name, value, XattrFlags::empty()).map_err(|errno| {
                    let cause = Error::os("setxattr failed", errno);
                    rules::cannot_keep(format_args!("attribute {name:?}"), cause)
                })?;
            }
        }
        // An ACL has set the mode already, and some file systems drop an ACL at a chmod.
        let mode = self.metadata.mode() & 0o777;
        if draft.metadata().map_err(attributes_error)?.mode() & 0o7777 != mode {
            (draft.set_permissions(Permissions::from_mode(mode)))
                .map_err(|cause| rules::cannot_keep("mode", Error::os("chmod failed", cause)))?;
        }
        Ok(())
    }
}
