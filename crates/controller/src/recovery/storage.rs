//! The snapshot folder as a holder of shares: when its files go, and what follows if it fails.
//!
//! Shares are written there only while the cluster is being suspended (`suspension`), and read only
//! if no process has them.

use std::time::{Duration, Instant};

use byway_protocol::{Code, Error, Holder, KeptId, OpId, SessionId, Share};
use rustc_hash::FxHashMap;

use super::keep::StoredShare;
use crate::ops::{Kind, Op};
use crate::{Action, Controller};

/// The time between two tries at reading from a folder that a worker cannot reach.
const RETRY: Duration = Duration::from_secs(2);

/// A try that fails within this time belongs to the same failure, which is reported once.
const QUIET: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Storage {
    /// The folder's location.
    pub folder: Option<String>,
    /// When to try again, if a worker has been unable to read from it.
    retry: Option<Instant>,
    /// The files of each unfinished op that writes some.
    writing: FxHashMap<OpId, Vec<String>>,
}

/// What one op that mirrors does with storage.
#[derive(Clone, Copy, Default)]
pub struct StorageUse {
    pub writes: bool,
    pub reads: bool,
}

impl Storage {
    pub fn may_read(&self, now: Instant) -> bool {
        self.retry.is_none_or(|retry| now >= retry)
    }
}

/// The name of a copy's file, if it is in storage.
pub fn file_name(id: KeptId, copy: &StoredShare) -> Option<String> {
    Share { id, digest: copy.digest }.file_name(copy.holder)
}

impl Controller {
    /// Where snapshots are stored, if they can be.
    pub fn snapshot_folder(&self) -> Option<&str> {
        self.recovery.storage.folder.as_deref()
    }

    pub(crate) fn use_snapshot_folder(&mut self, location: String) {
        self.recovery.storage.folder = Some(location);
    }

    pub(super) fn remove_files(&mut self, names: Vec<String>) {
        if let Some(folder) = self.snapshot_folder().filter(|_| !names.is_empty()) {
            self.actions.push_back(Action::RemoveFiles(folder.into(), names));
        }
    }

    pub(super) fn begin_writing(&mut self, op: OpId, names: Vec<String>) {
        if !names.is_empty() && self.ops.live.contains_key(&op) {
            self.recovery.storage.writing.insert(op, names);
        }
    }

    /// Removes the files of an op that has failed. Its workers may have gone on writing until now.
    pub(crate) fn end_writing(&mut self, id: OpId, op: &Op) {
        if matches!(op.kind, Kind::Mirror) {
            let names = self.recovery.storage.writing.remove(&id);
            self.remove_files(names.filter(|_| op.error.is_some()).unwrap_or_default());
        }
    }

    /// Removes all files of a session whose shares are back with the workers. Returns false if
    /// more are being written, or a replay may still need them.
    pub(super) fn drop_stored(&mut self, session: SessionId) -> bool {
        let own = &self.recoveries[&session];
        let is_needed = own.pause.is_some() && own.kept.values().any(|kept| !kept.files.is_empty());
        if self.is_storing() || is_needed || own.jobs.values().any(|job| job.storage.writes) {
            return false;
        }
        let mut names = Vec::new();
        for kept in self.own(session).kept.values_mut() {
            kept.copies.retain(|copy| !matches!(copy.holder, Holder::Storage(_)));
            names.append(&mut kept.files);
        }
        self.remove_files(names);
        true
    }

    /// Takes a worker's failure of an op that mirrors. A folder that fails harms no snapshot.
    pub(super) fn mirroring_failed(&mut self, session: SessionId, op: OpId, error: &Error) {
        let job = self.recoveries[&session].jobs.values().find(|job| job.op == op);
        let StorageUse { writes, reads } = job.map(|job| job.storage).unwrap_or_default();
        match error.code {
            Code::DataLoss if reads => self.reject_stored(session, error),
            Code::Unavailable if reads => self.postpone_reading(error),
            _ if writes => self.cannot_suspend(&error.message),
            _ => self.unprotect(session, error.to_string()),
        }
    }

    /// No part of a snapshot is used once one is damaged.
    fn reject_stored(&mut self, session: SessionId, error: &Error) {
        let own = self.own(session);
        // The end of the pause tells the operator.
        if own.pause.as_ref().is_some_and(|pause| pause.is_waiting) {
            own.snapshots.obstacle = Some(error.to_string());
        }
        self.unprotect(session, error.to_string());
    }

    /// The files are sound for all that is known, so the scripts go on waiting.
    fn postpone_reading(&mut self, error: &Error) {
        let due = self.recovery.storage.retry.replace(self.now + RETRY);
        if due.is_none_or(|due| self.now > due + QUIET) {
            self.actions.push_back(Action::Warn(format!(
                "the scripts cannot resume until all workers can read --snapshot-dir: {error}"
            )));
        }
    }
}
