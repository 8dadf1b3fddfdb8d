//! Passes the guest's FUSE requests to the supervisor, which has the files.

use std::fmt;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tprof_machine::FuseServer;

use super::reporter::Reporter;
use crate::link::{FuseRequest, Report};

/// The device sends one request at a time, so each reply is to the last request.
pub(super) struct FuseRelay {
    reporter: Arc<Reporter>,
    sender: Mutex<Option<mpsc::Sender<Vec<u8>>>>,
    replies: Mutex<mpsc::Receiver<Vec<u8>>>,
}

impl FuseRelay {
    pub(super) fn new(reporter: &Arc<Reporter>) -> Self {
        let (sender, replies) = mpsc::channel();
        Self {
            reporter: Arc::clone(reporter),
            sender: Some(sender).into(),
            replies: replies.into(),
        }
    }

    pub(super) fn deliver(&self, reply: Vec<u8>) {
        if let Some(sender) = &*self.sender.lock() {
            _ = sender.send(reply);
        }
    }

    /// Wakes a vCPU that waits for a reply, since the host's file system may never give one.
    pub(super) fn cancel(&self) {
        self.sender.lock().take();
    }
}

impl FuseServer for FuseRelay {
    fn serve(&self, bytes: Vec<u8>, room: usize) -> Vec<u8> {
        self.reporter.send(&Report::Fuse(FuseRequest { bytes, room }));
        if room == 0 { Vec::new() } else { self.replies.lock().recv().unwrap_or_default() }
    }
}

impl fmt::Debug for FuseRelay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FuseRelay").finish_non_exhaustive()
    }
}
