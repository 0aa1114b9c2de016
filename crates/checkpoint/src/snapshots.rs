//! The folder that holds one cluster's snapshots while its workers are away. All calls block.
//!
//! The controller makes it inside the user's folder or bucket, and puts a marker in it. A worker
//! that finds no marker is looking at other storage, and so can tell that from a missing file.

use std::io::{Read, Write};
use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{Code, Error, Result};

use crate::Io;
use crate::storage::Folder;

const MARKER: &str = "byway-snapshots";

/// An open folder of snapshots, whose files only their user may read.
pub struct SnapshotFolder(Folder);

impl SnapshotFolder {
    /// Makes a new folder with this name in `base`, and gives its location for [`Self::open`].
    pub fn create(base: &str, name: &str) -> Result<String> {
        let base = match base.contains("://") {
            true => base.into(),
            false => std::path::absolute(base)?.to_string_lossy().into_owned(),
        };
        let folder = Self(Folder::open(&base, true, Arc::default())?.private());
        folder.write_one(&format!("{name}/{MARKER}"), &[])?;
        Ok(format!("{}/{name}", base.trim_end_matches('/')))
    }

    /// Fails unless this process sees the folder that was made at this location.
    pub fn open(location: &str, io: Arc<Io>) -> Result<Self> {
        let folder = Folder::open(location, false, io)?.private();
        let unseen = || {
            let message =
                format!("{location} is not the storage that the controller has written to");
            Error::new(Code::FailedPrecondition, message)
        };
        folder.find(MARKER)?.ok_or_else(unseen)?;
        Ok(Self(folder))
    }

    /// Writes each file from its parts, and returns once all are durable.
    pub fn write(&self, files: Vec<(String, Vec<Bytes>)>) -> Result<()> {
        let Folder { io, tuning, .. } = &self.0;
        io.map(tuning.readers, files, |(name, parts)| self.write_one(&name, &parts))?;
        self.0.sync("")
    }

    /// Has `read` go through each file, side by side. It gets the file's bytes and their number,
    /// unless there is no such file.
    pub fn read<J: Send, T: Send>(
        &self,
        files: Vec<(String, J)>,
        read: impl Fn(&str, J, Option<(&mut dyn Read, u64)>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let Folder { io, tuning, .. } = &self.0;
        io.map(tuning.readers, files, |(name, job)| match self.0.find(&name)? {
            Some(mut file) => {
                let len = file.len;
                read(&name, job, Some((&mut file, len)))
            }
            None => read(&name, job, None),
        })
    }

    /// Removes those of these files that are there.
    pub fn remove(&self, names: &[String]) {
        let Folder { io, tuning, .. } = &self.0;
        let _ = io.map(tuning.readers, names, |name| Ok(self.0.remove(name)));
    }

    /// Removes the folder at this location, with all its files.
    pub fn destroy(location: &str) -> Result<()> {
        let folder = Self::open(location, Arc::default())?;
        folder.remove(&folder.0.list(false)?);
        let path = location.strip_prefix("file://").unwrap_or(location);
        match path.contains("://") {
            true => Ok(()),
            // A worker may have begun another file meanwhile.
            false => Ok(std::fs::remove_dir_all(path)?),
        }
    }

    /// Leaves nothing of a file that it cannot finish.
    fn write_one(&self, name: &str, parts: &[Bytes]) -> Result<()> {
        let mut file = self.0.create(name.into())?;
        let written =
            parts.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.finish());
        drop(file);
        written.map_err(|error| {
            let _ = self.0.remove(name);
            self.0.failure("write", name, error)
        })
    }
}
