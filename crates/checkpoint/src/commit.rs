//! Makes the files of a save visible, once all workers have written theirs.
//!
//! A commit replaces no array unless its save asks for that, and one that fails takes back what it
//! has put in place. A file that an index may name is never removed.
//!
//! A retry accepts a key that is there already if it has the very bytes that the retry would write.

use std::collections::BTreeSet;

use byway_protocol::{Error, Result, WorkerId};
use parking_lot::{Condvar, Mutex};

use crate::ocdbt::{self, Index, MANIFEST, Value};
use crate::storage::Span;
use crate::write::{PACKED, STAGED, Written, attempt_tag};
use crate::zarr::Metadata;
use crate::{Layout, Receipt, Save, Writer, damaged};

/// Each only waits for storage.
const THREADS: usize = 16;

/// How much of two files is compared at a time.
const COMPARED_BYTES: u64 = 8 << 20;

/// The first attempts of the saves that this process is committing. An attempt that has been
/// cancelled may still be taking its keys back when the next begins.
static COMMITTING: (Mutex<BTreeSet<u64>>, Condvar) = (Mutex::new(BTreeSet::new()), Condvar::new());

/// One commit under way.
struct Commit<'a> {
    writer: &'a Writer,
    save: &'a Save,
    /// The keys that a failure must remove.
    placed: Mutex<Vec<&'a str>>,
}

impl Writer {
    /// Returns once the save is durable. The files in the receipts must have been
    /// [adopted](Self::adopt). Two commits to one folder must not overlap.
    pub fn commit(&self, save: &Save, receipts: &[(WorkerId, Receipt)]) -> Result<()> {
        let (first, (committing, ended)) =
            (save.attempt.wrapping_sub(save.retries.into()), &COMMITTING);
        ended.wait_while(&mut committing.lock(), |all| !all.insert(first));
        let commit = Commit { writer: self, save, placed: Mutex::default() };
        let outcome = commit.run(receipts);
        match outcome {
            Ok(()) => {
                self.keep();
                commit.remove_earlier_attempts();
            }
            Err(_) => {
                commit.placed.lock().iter().rev().for_each(|key| drop(self.folder.remove(key)))
            }
        }
        committing.lock().remove(&first);
        ended.notify_all();
        outcome
    }
}

impl<'a> Commit<'a> {
    fn run(&self, receipts: &'a [(WorkerId, Receipt)]) -> Result<()> {
        let (save, folder) = (self.save, &self.writer.folder);
        let files = receipts.iter().flat_map(|(worker, r)| r.0.iter().map(move |f| (*worker, f)));
        let files = folder
            .io
            .map(THREADS, files, |(worker, file)| self.see(worker, file).map(|()| file))?;
        if save.layout != Layout::Ocdbt {
            self.place_files(&files)?;
        }
        if save.layout != Layout::Files {
            self.extend_index(&files)?;
        }
        folder.sync("")
    }

    /// Also fails if the folder has been cleared for a later save.
    fn see(&self, worker: WorkerId, Written { file, values }: &Written) -> Result<()> {
        let len: u64 = values.iter().map(|value| value.1).sum();
        match self.writer.folder.find(file)? {
            Some(found) if found.len == len => Ok(()),
            _ => Err(damaged(format!(
                "this worker cannot see {file} as worker {worker} wrote it: the folder must be on \
                 storage that all workers share, and be left alone during the save"
            ))),
        }
    }

    fn place_files(&self, files: &[&'a Written]) -> Result<()> {
        let (save, folder) = (self.save, &self.writer.folder);
        if save.replaces {
            folder.io.map(THREADS, &save.documents, |(key, new)| {
                check_replacement(key, folder.find(key)?, new)
            })?;
        }
        let values = files.iter().flat_map(|file| file.values.iter().map(|v| (&file.file, &v.0)));
        let mut keys = folder.io.map(THREADS, values, |(file, key)| self.place(file, key))?;
        // Metadata comes last, so that whatever it names is there.
        keys.extend(folder.io.map(THREADS, &save.documents, |(key, bytes)| {
            self.place(&self.writer.put(STAGED, bytes)?, key)
        })?);
        let parents = keys.iter().flat_map(|k| k.match_indices('/').map(|(end, _)| &k[..end]));
        folder.io.map(THREADS, parents.collect::<BTreeSet<_>>(), |parent| folder.sync(parent))?;
        Ok(())
    }

    fn place(&self, staged: &str, key: &'a str) -> Result<&'a str> {
        if self.save.replaces {
            self.writer.folder.rename(staged, key)?;
        } else if self.writer.folder.rename_new(staged, key)? {
            self.placed.lock().push(key);
        } else if self.save.retries > 0 && self.are_equal(staged, key)? {
            self.writer.folder.remove(staged)?;
        } else {
            return Err(already_there(key));
        }
        Ok(key)
    }

    fn are_equal(&self, one: &str, other: &str) -> Result<bool> {
        let folder = &self.writer.folder;
        let both = folder.find(one)?.zip(folder.find(other)?);
        let Some((one, other)) = both.filter(|(one, other)| one.len == other.len) else {
            return Ok(false);
        };
        for offset in (0..one.len).step_by(COMPARED_BYTES as usize) {
            let mut bytes =
                [(); 2].map(|()| vec![0; COMPARED_BYTES.min(one.len - offset) as usize]);
            one.read_at(offset, &mut bytes[0])?;
            other.read_at(offset, &mut bytes[1])?;
            if bytes[0] != bytes[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// No index names their files any more. One that cannot be removed only takes up room.
    fn remove_earlier_attempts(&self) {
        let (Save { attempt, retries, subfolder, .. }, folder) = (self.save, &self.writer.folder);
        let tags = (1..=*retries).map(|back| attempt_tag(attempt.wrapping_sub(back.into())));
        let starts =
            tags.flat_map(|tag| [PACKED, STAGED].map(|kind| format!("{subfolder}{kind}{tag}")));
        let starts = Vec::from_iter(starts);
        let keys = (*retries > 0).then(|| folder.list(true)).into_iter().flatten().flatten();
        let earlier = keys.filter(|key| starts.iter().any(|start| key.starts_with(start)));
        earlier.for_each(|key| drop(folder.remove(&key)));
    }

    fn extend_index(&self, files: &[&Written]) -> Result<()> {
        let (Self { writer, save, .. }, root) = (self, self.save.subfolder.as_str());
        let folder = &writer.folder;
        let mut index = self.index_so_far()?;
        for Written { file, values } in files {
            let mut offset = 0;
            for (key, len) in values {
                let file = if save.layout == Layout::Ocdbt { &file[root.len()..] } else { key };
                index.insert(
                    key.clone().into(),
                    Value::Range { file: file.into(), offset, len: *len },
                );
                offset += len;
            }
        }
        let placeholders = save.placeholders.iter().map(|key| (key.clone(), Default::default()));
        let inline = save.documents.iter().cloned().chain(placeholders);
        index.extend(inline.map(|(key, bytes)| (key.into(), Value::Inline(bytes))));
        let leaf = ocdbt::encode_leaf(&index);
        let leaf_file = writer.put(PACKED, &leaf)?;
        folder.sync(&format!("{root}{PACKED}"))?;
        let (id, leaf_file) = (save.attempt.into(), &leaf_file[root.len()..]);
        let manifest = ocdbt::encode_manifest(&index, id, leaf_file, leaf.len() as u64);
        let staged = writer.put(STAGED, &manifest)?;
        // Even a rename that fails may have taken effect, so from here on nothing is removed.
        folder.io.check()?;
        writer.keep();
        self.placed.lock().clear();
        folder.rename(&staged, &format!("{root}{MANIFEST}"))?;
        if root.is_empty() { Ok(()) } else { folder.sync(root) }
    }

    /// What earlier saves have left in the index. A subfolder belongs to this save alone.
    fn index_so_far(&self) -> Result<Index> {
        let (save, folder) = (self.save, &self.writer.folder);
        let index = if save.subfolder.is_empty() { ocdbt::read(folder, "")? } else { None };
        let index = index.unwrap_or_default();
        for (key, new) in &save.documents {
            match ocdbt::find(folder, &index, key)? {
                Some(old) if save.retries > 0 && old.read_all()? == *new => {}
                Some(_) if !save.replaces => return Err(already_there(key)),
                old => check_replacement(key, old, new)?,
            }
        }
        Ok(index)
    }
}

pub fn already_there(key: &str) -> Error {
    Error::invalid(format!("{key} is already there"))
}

/// As in TensorStore, an array takes new values only if it is cut and typed as before.
fn check_replacement(key: &str, old: Option<Span>, new: &[u8]) -> Result<()> {
    let Some(old) = old else { return Ok(()) };
    let old = Metadata::parse(&old.read_all()?).map_err(|error| error.context(key))?;
    let new = Metadata::parse(new)?;
    match (old.dtype, &old.shape, &old.chunk, old.keys, &old.bundle)
        == (new.dtype, &new.shape, &new.chunk, new.keys, &new.bundle)
    {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "{key} is already there, for {}{:?} in chunks of {:?}, not {}{:?} in chunks of {:?}",
            old.dtype, old.shape, old.chunk, new.dtype, new.shape, new.chunk
        ))),
    }
}
