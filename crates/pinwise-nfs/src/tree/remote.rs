//! The server's end of a copy of a tree.
//!
//! It goes by handles, so a folder that is swapped for a link meanwhile leads nowhere else.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

use pinwise::Result;
use pinwise_files::{Times, Unsynced, rules};
use rustix::io::Errno;

use super::side::{ITSELF, Side};
use crate::{
    Client,
    connection::Call,
    listing::{Listing, Room},
    operation::*,
    paths::{Last, ends_as_directory},
    status::{self, unless_missing},
};

pub(super) struct Remote {
    pub client: Client,
    pub umask: u32,
}

pub(super) fn at<'a>(directory: &'a [u8], name: &'a OsStr) -> Name<'a> {
    Name { directory, name: name.as_bytes() }
}

impl Remote {
    /// After a lost reply, a name that is taken may be the call's own effect. The caller looks at it next.
    async fn make(&self, call: &impl Call<Output = ()>) -> Result<()> {
        let answer = self.client.connection().call(call).await?;
        match answer.decode(call) {
            Err(error) if answer.repeated && status::is(&error, Errno::EXIST) => Ok(()),
            made => made,
        }
    }
}

impl Side for Remote {
    type Folder = Handle;

    fn new(client: &Client) -> Self {
        Self { client: client.clone(), umask: rules::umask() }
    }

    async fn locate(&self, path: &Path, last: Last) -> Result<(Handle, OsString)> {
        let last = if ends_as_directory(path) { Last::Follow } else { last };
        let place = self.client.locate(path, last).await?;
        match (place.name(), &place.node) {
            (_, None) if place.is_link_target => Err(rules::dangling()),
            (Ok(at), _) => Ok((at.directory.to_vec(), OsStr::from_bytes(at.name).into())),
            (Err(_), _) => Ok((place.existing()?.handle.clone(), ITSELF.into())),
        }
    }

    async fn lookup(&self, folder: &Handle, name: &OsStr) -> Result<Option<Node>> {
        if name != ITSELF {
            return unless_missing(self.client.lookup(at(folder, name)).await);
        }
        let attributes = self.client.connection().run(&GetAttributes(folder)).await?;
        Ok(Some(Node { handle: folder.clone(), attributes }))
    }

    fn enter(&self, _: &Handle, _: &OsStr, node: &Node) -> Result<Handle> {
        Ok(node.handle.clone())
    }

    async fn list(&self, folder: &Handle, room: &Room) -> Result<Listing> {
        let listing = self.client.listing(folder, Detail::Handle, room).await;
        listing.map_err(|error| error.context("the server's folder cannot be listed"))
    }

    async fn make_folder(&self, folder: &Handle, name: &OsStr, mode: u32) -> Result<()> {
        let call = MakeDirectory { at: at(folder, name), mode: mode & !self.umask };
        self.make(&call).await.map_err(|error| error.context("the folder cannot be made"))
    }

    async fn read_link(&self, _: &Handle, _: &OsStr, link: &Node) -> Result<OsString> {
        self.client.connection().run(&ReadLink(&link.handle)).await.map(OsString::from_vec)
    }

    async fn make_link(
        &self,
        folder: &Handle,
        name: &OsStr,
        target: &OsStr,
        times: Times,
    ) -> Result<()> {
        let failed = |error: pinwise::Error| error.context("the link cannot be made");
        let call = MakeLink { at: at(folder, name), target: target.as_bytes() };
        self.make(&call).await.map_err(failed)?;
        let link = self.client.lookup(call.at).await?;
        if self.read_link(folder, name, &link).await? != target {
            return Err(failed(rules::changed_hands()));
        }
        self.client.set_times(&link.handle, times).await
    }

    async fn set_link_times(&self, _: &Handle, _: &OsStr, link: &Node, times: Times) -> Result<()> {
        self.client.set_times(&link.handle, times).await
    }

    async fn replace_link(
        &self,
        folder: &Handle,
        draft: &OsStr,
        name: &OsStr,
        old: &Node,
    ) -> Result<()> {
        let call = Rename { from: at(folder, draft), to: at(folder, name) };
        let link = self.client.lookup(call.from).await?;
        self.client.rename(call, &link.handle, Some(&old.handle)).await
    }

    async fn remove(&self, folder: &Handle, name: &OsStr, is_folder: bool) -> Result<()> {
        let call = Remove { at: at(folder, name), is_directory: is_folder };
        self.client.connection().run(&call).await
    }

    async fn set_times(&self, folder: &Handle, times: Times) -> Result<()> {
        self.client.set_times(folder, times).await
    }

    async fn set_mode(&self, folder: &Handle, mode: u32) -> Result<()> {
        let set = self.client.connection().run(&SetAttribute(folder, Setting::Mode(mode))).await;
        set.map_err(|error| error.context("its mode cannot be set"))
    }

    /// A server answers these calls only once their changes are durable.
    fn unsynced(&self, _: &Handle) -> Result<Option<Unsynced>> {
        Ok(None)
    }
}
