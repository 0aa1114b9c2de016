//! The snapshot folder, by the rules of `crates/worker/src/tasks/snapshot_files.rs`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use byway_protocol::{Code, Error, Result, SessionId, WorkerId};
use fastrand::Rng;

use crate::fabric::Value;

pub const LOCATION: &str = "snapshots";

#[derive(Default)]
pub struct Folder {
    pub exists: bool,
    /// A file that is damaged has no contents.
    pub files: BTreeMap<String, Option<Vec<Value>>>,
    /// How many files fit, if that is limited.
    pub room: Option<usize>,
    /// Until when each of these workers cannot see it.
    pub unseen: BTreeMap<WorkerId, Instant>,
    pub has_failed_write: bool,
    pub has_failed_read: bool,
    /// The sessions for which a damaged file has been read.
    pub rejected: BTreeSet<SessionId>,
    /// A name is used only once.
    names: BTreeSet<String>,
}

impl Folder {
    pub fn write(
        &mut self,
        by: (WorkerId, Instant),
        name: String,
        share: Vec<Value>,
    ) -> Result<()> {
        if self.is_unseen(by) || self.room.is_some_and(|room| self.files.len() >= room) {
            self.has_failed_write = true;
            return Err(Error::new(Code::ResourceExhausted, "the folder cannot be written"));
        }
        assert!(self.names.insert(name.clone()), "file {name} was written twice");
        self.files.insert(name, Some(share));
        Ok(())
    }

    pub fn read(
        &mut self,
        by: (WorkerId, Instant),
        session: SessionId,
        name: &str,
    ) -> Result<Vec<Value>> {
        if self.is_unseen(by) {
            self.has_failed_read = true;
            return Err(Error::new(Code::Unavailable, "the folder cannot be read"));
        }
        // The controller may have removed it with a job that it has cancelled, so this is no excuse.
        let file =
            self.files.get(name).ok_or_else(|| Error::new(Code::DataLoss, "a file is missing"))?;
        self.rejected.extend(file.is_none().then_some(session));
        file.clone().ok_or_else(damaged)
    }

    pub fn damage(&mut self, rng: &mut Rng) {
        rng.choice(self.files.values_mut()).map(Option::take);
    }

    fn is_unseen(&self, (worker, now): (WorkerId, Instant)) -> bool {
        self.unseen.get(&worker).is_some_and(|&until| now < until)
    }
}

pub fn damaged() -> Error {
    Error::new(Code::DataLoss, "the snapshot is damaged")
}
