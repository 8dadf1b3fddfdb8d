//! Serves the guest's shared files on a thread of its own, so that a slow file system holds up
//! neither the guest's output nor the end of the run.

use std::ffi::OsStr;
use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::{io, thread};

use tprof_files::FileSet;
use tprof_guest_images::modules::Loader;
use tprof_share::{FileId, FileServer, Host};

use crate::RunHandle;
use crate::link::{FuseRequest, Order};
use crate::plan::SharedFiles;

/// Requests that take no reply do not make the guest wait. Past this many, the link does.
const BACKLOG: usize = 16;

/// Starts the thread, which ends when the sender is dropped. The guest cannot change `own_files`.
pub(super) fn start(
    shared: SharedFiles,
    own_files: &FileSet,
    handle: RunHandle,
) -> io::Result<SyncSender<FuseRequest>> {
    let protected = own_files.own_inodes().map(|(device, inode)| FileId(device, inode)).collect();
    let host = Supplier { modules: shared.modules };
    let mut server = FileServer::new(shared.exports, protected, Box::new(host))?;
    let (sender, requests) = mpsc::sync_channel(BACKLOG);
    thread::Builder::new().name("files".into()).spawn(move || {
        for FuseRequest { mut bytes, room } in requests {
            let reply = server.serve(&mut bytes, room);
            if room > 0 {
                handle.send(&Order::FuseReply(reply.to_vec().into()));
            }
        }
    })?;
    Ok(sender)
}

struct Supplier {
    modules: Option<Loader>,
}

impl Host for Supplier {
    fn generate(&mut self, name: &OsStr) -> Option<Vec<u8>> {
        self.modules.as_ref()?.file(name.to_str()?)
    }

    fn opened(&mut self, _: &Path, _: &Path, _: &File) {}
}
