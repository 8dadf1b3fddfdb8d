//! Serves the guest's shared files on a thread of its own, so that a slow file system holds up
//! neither the guest's output nor the end of the run.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::{io, thread};

use tprof_files::FileSet;
use tprof_guest_images::modules::Loader;
use tprof_introspect::user::{Program, ProgramKey};
use tprof_share::{FileId, FileServer, Host};

use super::shared_programs::ProgramReader;
use crate::RunHandle;
use crate::link::{FuseRequest, Order};
use crate::plan::SharedFiles;

/// What the engine asks of the shared files.
pub(super) enum Request {
    Fuse(FuseRequest),
    Programs(ProgramKey),
}

/// Starts the thread, which ends when `requests` do. The guest cannot change `own_files`.
///
/// Gives the programs that it reads, with their paths on the host, each before the engine has it.
pub(super) fn start(
    shared: SharedFiles,
    requests: Receiver<Request>,
    own_files: &FileSet,
    handle: RunHandle,
) -> io::Result<Receiver<(Program, PathBuf)>> {
    let protected = own_files.own_inodes().map(|(device, inode)| FileId(device, inode)).collect();
    let host = GeneratedFiles { modules: shared.modules };
    let mut server = FileServer::new(shared.exports, protected, Box::new(host))?;
    let (found, programs) = mpsc::channel();
    let mut reader = ProgramReader::new(found);
    thread::Builder::new().name("files".into()).spawn(move || {
        for request in requests {
            match request {
                Request::Fuse(FuseRequest { mut bytes, room }) => {
                    let reply = server.serve(&mut bytes, room);
                    if room > 0 {
                        handle.send(&Order::FuseReply(reply.to_vec().into()));
                    }
                }
                Request::Programs(key) => handle.send(&Order::Programs(reader.find(key, &server))),
            }
        }
    })?;
    Ok(programs)
}

struct GeneratedFiles {
    modules: Option<Loader>,
}

impl Host for GeneratedFiles {
    fn generate(&mut self, name: &OsStr) -> Option<Vec<u8>> {
        self.modules.as_ref()?.file(name.to_str()?)
    }
}
