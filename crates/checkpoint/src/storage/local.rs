//! A folder on a local or shared file system.
//!
//! It is held open, and all paths start from it. If it is deleted and made again for a later save,
//! an earlier one that still runs cannot reach the new folder.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use byway_protocol::Result;
use rustix::fs::{self, Advice, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::{Backend, Blob, Sink, Tuning, failure, rename_if_absent};

/// The disk is set to work each time that this many bytes have been written.
const WRITEBACK_BYTES: u64 = 4 << 20;

/// The folder, and the most rights that anything new in it gets.
struct Local(File, Mode);

struct Output {
    file: File,
    len: u64,
    flushed: u64,
}

pub fn open(path: &str, create: bool) -> Result<(Box<dyn Backend>, Tuning)> {
    let open = || -> io::Result<File> {
        if create {
            create_durably(&std::path::absolute(path)?)?;
        }
        Ok(fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    };
    let folder = open().map_err(|error| match error.kind() {
        ErrorKind::NotFound => crate::damaged(format!(
            "this worker sees no folder {path}: it must exist, on storage that all workers share"
        )),
        _ => failure(error).context(format_args!("cannot open the folder {path}")),
    })?;
    let readers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 16);
    let folder = Local(folder, Mode::from(0o777));
    Ok((Box::new(folder), Tuning { block: 512 << 10, gap: 2048, readers, unfinished: 0 }))
}

fn create_durably(path: &Path) -> io::Result<()> {
    let new = path.ancestors().take_while(|folder| !folder.exists()).count();
    std::fs::create_dir_all(path)?;
    path.ancestors().skip(1).take(new).try_for_each(|parent| File::open(parent)?.sync_all())
}

impl Local {
    fn open_with(&self, key: &str, flags: OFlags) -> rustix::io::Result<File> {
        fs::openat(&self.0, key, flags | OFlags::CLOEXEC, Mode::from(0o666) & self.1)
            .map(File::from)
    }

    /// Tries `make`, and again after making the folders above `key` if they were missing.
    fn with_parents<T>(
        &self,
        key: &str,
        make: impl Fn() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        match make() {
            Err(Errno::NOENT) => {}
            result => return Ok(result?),
        }
        for (end, _) in key.match_indices('/') {
            match fs::mkdirat(&self.0, &key[..end], self.1) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(make()?)
    }
}

impl Backend for Local {
    fn open(&self, key: &str) -> io::Result<(Arc<dyn Blob>, u64)> {
        let file = self.open_with(key, OFlags::RDONLY)?;
        match file.metadata()? {
            facts if facts.is_dir() => Err(ErrorKind::NotFound.into()),
            facts => Ok((Arc::new(file), facts.len())),
        }
    }

    fn create(&self, key: &str) -> io::Result<Box<dyn Sink>> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = self.with_parents(key, || self.open_with(key, flags))?;
        Ok(Box::new(Output { file, len: 0, flushed: 0 }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.with_parents(to, || fs::renameat(&self.0, from, &self.0, to))
    }

    fn rename_new(&self, from: &str, to: &str) -> io::Result<()> {
        let rename = || fs::renameat_with(&self.0, from, &self.0, to, RenameFlags::NOREPLACE);
        match self.with_parents(to, rename) {
            // NFS and most FUSE file systems take no flags.
            Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                rename_if_absent(self, from, to)
            }
            result => result,
        }
    }

    /// A link to a folder is listed as a file is, so that no walk goes round in a circle.
    fn list(&self, recursive: bool) -> io::Result<Vec<String>> {
        let (mut keys, mut seen) = (Vec::new(), HashSet::new());
        let mut folders = VecDeque::from([String::new()]);
        while let Some(folder) = folders.pop_front() {
            let opened = self.open_with(&format!("./{folder}"), OFlags::DIRECTORY)?;
            let status = fs::fstat(&opened)?;
            // A symbolic link may lead to a folder that has been listed.
            if !seen.insert((status.st_dev, status.st_ino)) {
                continue;
            }
            for entry in fs::Dir::new(opened)? {
                let entry = entry?;
                let key = match entry.file_name().to_str() {
                    Ok("." | "..") | Err(_) => continue,
                    Ok(name) => format!("{folder}{name}"),
                };
                let is_folder = |status: fs::Stat| FileType::from_raw_mode(status.st_mode).is_dir();
                match entry.file_type() {
                    FileType::Directory => folders.push_front(format!("{key}/")),
                    FileType::RegularFile => keys.push(key),
                    _ if fs::statat(&self.0, &key, AtFlags::empty()).is_ok_and(is_folder) => {
                        folders.push_back(format!("{key}/"))
                    }
                    _ => keys.push(key),
                }
            }
            if !recursive {
                break;
            }
        }
        Ok(keys)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, key, AtFlags::empty())?)
    }

    fn make_private(&mut self) {
        self.1 = Mode::RWXU;
    }

    fn sync(&self, folder: &str) -> io::Result<()> {
        match self.open_with(&format!("./{folder}"), OFlags::DIRECTORY)?.sync_all() {
            // Some network file systems have no sync for folders.
            Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                Ok(())
            }
            result => result,
        }
    }
}

impl Blob for File {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(into, offset)
    }
}

impl Sink for Output {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.len += bytes.len() as u64;
        if self.len - self.flushed >= WRITEBACK_BYTES {
            // Linux starts writing dirty pages at this advice, which leaves little for the sync.
            let fresh = NonZero::new(self.len - self.flushed);
            let _ = fs::fadvise(&self.file, self.flushed, fresh, Advice::DontNeed);
            self.flushed = self.len;
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}
