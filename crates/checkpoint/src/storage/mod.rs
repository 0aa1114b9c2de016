//! A folder on a file system or in an object store. All calls block.
//!
//! Keys are paths within the folder. Each is checked here, so that none leads outside it.

mod local;
mod remote;

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use bytes::Bytes;
use byway_protocol::{Code, Error, Result};
use parking_lot::Mutex;

pub use self::remote::{S3Access, s3_access};
use crate::{Io, damaged};

/// How many files one operation keeps open for reading.
const OPEN_FILES: usize = 64;

/// No metadata is larger than this.
pub const DOCUMENT_LIMIT: u64 = 1 << 30;

/// A folder as one operation uses it.
pub struct Folder {
    pub io: Arc<Io>,
    pub tuning: Tuning,
    location: String,
    backend: Box<dyn Backend>,
    open: Mutex<HashMap<String, Span>>,
}

/// The sizes that suit a kind of storage.
pub struct Tuning {
    /// The bytes to read at a time.
    pub block: usize,
    /// Fewer unwanted bytes than this are cheaper to read than to skip.
    pub gap: usize,
    /// The number of threads that read.
    pub readers: usize,
    /// How many files a thread may have ended before it has to finish the first.
    pub unfinished: usize,
}

trait Backend: Send + Sync {
    /// A file and its length. Fails with `NotFound` if there is none.
    fn open(&self, key: &str) -> io::Result<(Arc<dyn Blob>, u64)>;
    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>>;
    /// Replaces what is at `to`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Fails with `AlreadyExists` if something is at `to`.
    fn rename_new(&self, from: &str, to: &str) -> io::Result<()> {
        rename_if_absent(self, from, to)
    }
    /// The keys of its files, with or without those in subfolders.
    fn list(&self, recursive: bool) -> io::Result<Vec<String>>;
    fn remove(&self, key: &str) -> io::Result<()>;
    /// Makes the names in a subfolder durable.
    fn sync(&self, folder: &str) -> io::Result<()>;
    /// Closes new files and subfolders to other users, where the storage has such rights.
    fn make_private(&mut self) {}
}

trait Blob: Send + Sync {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// A faster way to read the same file forwards up to `end`, if there is one.
    fn read_ahead(&self, _end: u64) -> Option<Arc<dyn Blob>> {
        None
    }
}

trait Sink: Send {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()>;
    /// Nothing more will be appended.
    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
    /// Returns once the bytes are durable.
    fn finish(&mut self) -> io::Result<()>;
}

/// A range of stored bytes.
#[derive(Clone)]
pub struct Span {
    pub len: u64,
    offset: u64,
    blob: Arc<dyn Blob>,
    io: Option<Arc<Io>>,
}

/// A file that is being written.
pub struct NewFile {
    pub key: String,
    pub len: u64,
    sink: Box<dyn Sink>,
    io: Arc<Io>,
}

impl Folder {
    /// A folder on a file system must exist, unless `create` is set.
    pub fn open(location: &str, create: bool, io: Arc<Io>) -> Result<Self> {
        let (backend, tuning) = match location.split_once("://") {
            Some(("file", path)) => local::open(path, create)?,
            Some((scheme @ ("s3" | "gs"), path)) => remote::open(scheme, path, io.clone())?,
            Some((scheme, _)) if !scheme.contains('/') => {
                return Err(Error::invalid(format!("byway has no storage for {scheme}://")));
            }
            _ => local::open(location, create)?,
        };
        let location = location.trim_end_matches('/').into();
        Ok(Self { io, tuning, location, backend, open: Mutex::default() })
    }

    /// On a file system, only this user may read what is made from now on.
    pub fn private(mut self) -> Self {
        self.backend.make_private();
        self
    }

    /// A whole file, if there is one.
    pub fn find(&self, key: &str) -> Result<Option<Span>> {
        self.io.check()?;
        match self.backend.open(check_key(key)?) {
            Ok((blob, len)) => Ok(Some(Span { len, offset: 0, blob, io: Some(self.io.clone()) })),
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Ok(None)
            }
            Err(error) => Err(self.failure("open", key, error)),
        }
    }

    /// A range of a file that must exist, and is likely to be read again.
    pub fn range(&self, key: &str, offset: u64, len: u64) -> Result<Span> {
        let known = self.open.lock().get(key).cloned();
        let file = match known {
            Some(file) => file,
            None => {
                let missing = || damaged(format!("{}/{key} is missing", self.location));
                let file = self.find(key)?.ok_or_else(missing)?;
                let mut open = self.open.lock();
                if open.len() >= OPEN_FILES {
                    open.clear();
                }
                open.insert(key.into(), file.clone());
                file
            }
        };
        file.slice(offset, len).map_err(|error| error.context(key))
    }

    pub fn create(&self, key: String) -> Result<NewFile> {
        self.io.check()?;
        let sink = self.backend.create(check_key(&key)?);
        let sink = sink.map_err(|error| self.failure("create", &key, error))?;
        Ok(NewFile { key, len: 0, sink, io: self.io.clone() })
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.io.check()?;
        let renamed = self.backend.rename(check_key(from)?, check_key(to)?);
        renamed.map_err(|error| self.failure("put in place", to, error))
    }

    /// Like [`rename`](Self::rename), but returns false rather than replace a file.
    pub fn rename_new(&self, from: &str, to: &str) -> Result<bool> {
        self.io.check()?;
        match self.backend.rename_new(check_key(from)?, check_key(to)?) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(self.failure("put in place", to, error)),
        }
    }

    /// The keys of its files in order, with or without those in subfolders.
    pub fn list(&self, recursive: bool) -> Result<Vec<String>> {
        let mut keys = self.backend.list(recursive).map_err(|e| self.failure("list", "", e))?;
        keys.sort_unstable();
        Ok(keys)
    }

    pub fn remove(&self, key: &str) -> Result<()> {
        self.backend.remove(check_key(key)?).map_err(|error| self.failure("remove", key, error))
    }

    /// Makes the names in a subfolder durable. The empty name is the folder itself.
    pub fn sync(&self, folder: &str) -> Result<()> {
        self.backend.sync(folder).map_err(|error| self.failure("sync", folder, error))
    }

    pub fn failure(&self, verb: &str, key: &str, error: io::Error) -> Error {
        failure(error).context(format_args!("cannot {verb} {}/{key}", self.location))
    }
}

/// For storage that cannot look and rename in one step.
fn rename_if_absent(backend: &(impl Backend + ?Sized), from: &str, to: &str) -> io::Result<()> {
    match backend.open(to) {
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(error) if error.kind() == ErrorKind::NotFound => backend.rename(from, to),
        Err(error) => Err(error),
    }
}

/// Refuses a key that is not a plain path downwards.
pub fn check_key(key: &str) -> Result<&str> {
    match key.contains('\0') || key.split('/').any(|part| matches!(part, "" | "." | "..")) {
        true => {
            Err(Error::invalid(format!("{key:?} is not a path inside the checkpoint's folder")))
        }
        false => Ok(key),
    }
}

pub fn failure(error: io::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::ResourceExhausted,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
        _ => Code::FailedPrecondition,
    };
    Error::new(code, error.to_string())
}

impl Span {
    /// Bytes that have been read, and counted, as part of an index.
    pub fn inline(bytes: Bytes) -> Self {
        Self { len: bytes.len() as u64, offset: 0, blob: Arc::new(bytes), io: None }
    }

    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        match offset.saturating_add(len) {
            end if end <= self.len => {
                Ok(Self { len, offset: self.offset + offset, ..self.clone() })
            }
            end => Err(damaged(format!("it is truncated: {} bytes of {end} are there", self.len))),
        }
    }

    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let part = self.slice(offset, into.len() as u64)?;
        if let Some(io) = &self.io {
            io.check()?;
            io.moved(into.len());
        }
        self.blob.read_at(part.offset, into).map_err(failure)
    }

    /// For metadata.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        if self.len > DOCUMENT_LIMIT {
            return Err(damaged(format!("{} bytes are too many for metadata", self.len)));
        }
        let mut bytes = vec![0; self.len as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// Reading shortens the span. A store is read ahead, so the pieces may be of any size.
impl Read for Span {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if let Some(blob) = self.blob.read_ahead(self.offset + self.len) {
            self.blob = blob;
        }
        let count = self.len.min(into.len() as u64);
        self.read_at(0, &mut into[..count as usize]).map_err(io::Error::other)?;
        (self.offset, self.len) = (self.offset + count, self.len - count);
        Ok(count as usize)
    }
}

impl Blob for Bytes {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        into.copy_from_slice(&self[offset as usize..][..into.len()]);
        Ok(())
    }
}

impl NewFile {
    /// Lets a store take its last bytes while the caller writes other files.
    pub fn end(&mut self) -> io::Result<()> {
        self.sink.end()
    }

    /// Returns once its bytes are durable.
    pub fn finish(&mut self) -> io::Result<()> {
        self.sink.finish()
    }
}

impl Write for NewFile {
    /// Takes a bounded piece, so that a stopped save ends soon.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(4 << 20)];
        self.io.check().map_err(io::Error::other)?;
        self.sink.append(bytes)?;
        self.io.moved(bytes.len());
        self.len += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
