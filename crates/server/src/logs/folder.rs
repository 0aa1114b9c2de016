//! The log files of one cluster: `worker-N.log`, and before it `worker-N.log.1`.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use byway_protocol::{LogLine, LogRequest, WorkerId};
use byway_transport::Address;

/// A file is set aside before it grows past this size.
const FILE_BYTES: u64 = 4 << 20;

/// How many folders of clusters that have ended are kept.
const KEPT_FOLDERS: usize = 20;

/// Names the controller: its machine, its process id and its address.
const OWNER: &str = "controller";

/// The folder with one cluster's logs.
#[derive(Debug, Clone)]
pub struct LogFolder(PathBuf);

impl LogFolder {
    /// Makes a folder for this process in `base`, and removes the oldest others.
    pub fn create(base: &Path, address: &Address) -> io::Result<Self> {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let pid = std::process::id();
        let path = base.join(format!("{}-{pid}", time.replace(':', "")));
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        fs::write(path.join(OWNER), format!("{} {pid} {address}\n", hostname()))?;
        let is_over = |folder: &&Self| {
            folder.owner().is_some_and(|(host, ..)| host == hostname())
                && folder.live_address().is_none()
        };
        for old in Self::all_in(base).iter().rev().filter(is_over).skip(KEPT_FOLDERS) {
            let _ = fs::remove_dir_all(&old.0);
        }
        Ok(Self(path))
    }

    /// The folder at `path`, or the newest one in it.
    pub fn find(path: &Path) -> Option<Self> {
        Some(Self(path.into())).filter(|own| own.owner().is_some()).or(Self::all_in(path).pop())
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The address of its controller, if that still runs, and on this machine.
    pub fn live_address(&self) -> Option<Address> {
        let (host, pid, address) = self.owner()?;
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        (host == hostname() && String::from_utf8_lossy(&command).contains("byway"))
            .then_some(address)
    }

    /// The lines that are asked for, oldest first, leaving out those after the time `until`.
    pub fn read(&self, request: LogRequest, until: u64) -> io::Result<Vec<LogLine>> {
        let mut lines = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let Some(worker) = entry.file_name().to_str().and_then(worker_of) else { continue };
            if request.worker.is_none_or(|wanted| wanted == worker) {
                let bytes = fs::read(entry.path()).unwrap_or_default();
                let text = String::from_utf8_lossy(&bytes);
                let parsed = text.lines().filter_map(|line| parse(worker, line));
                lines.extend(parsed.filter(|line| line.micros <= until));
                if let Some(count) = request.lines {
                    lines.sort_unstable();
                    lines.drain(..lines.len().saturating_sub(count));
                }
            }
        }
        lines.sort_unstable();
        Ok(lines)
    }

    pub(crate) fn append(&self, lines: &[LogLine]) -> io::Result<()> {
        let mut by_worker = BTreeMap::<WorkerId, Vec<&LogLine>>::new();
        lines.iter().for_each(|line| by_worker.entry(line.worker).or_default().push(line));
        for (worker, lines) in by_worker {
            let path = self.0.join(format!("worker-{worker}.log"));
            for batch in lines.chunks(256) {
                let mut text = String::new();
                for line in batch {
                    let time = UNIX_EPOCH + Duration::from_micros(line.micros);
                    let _ =
                        writeln!(text, "{} {}", humantime::format_rfc3339_micros(time), line.text);
                }
                if fs::metadata(&path).is_ok_and(|file| file.len() + text.len() as u64 > FILE_BYTES)
                {
                    fs::rename(&path, path.with_extension("log.1"))?;
                }
                File::options()
                    .append(true)
                    .create(true)
                    .open(&path)?
                    .write_all(text.as_bytes())?;
            }
        }
        Ok(())
    }

    /// Oldest first.
    fn all_in(base: &Path) -> Vec<Self> {
        let entries = fs::read_dir(base).into_iter().flatten().flatten();
        let mut all: Vec<_> = entries.map(|entry| Self(entry.path())).collect();
        all.retain(|folder| folder.owner().is_some());
        all.sort_by(|a, b| a.0.cmp(&b.0));
        all
    }

    fn owner(&self) -> Option<(String, u32, Address)> {
        let text = fs::read_to_string(self.0.join(OWNER)).ok()?;
        let mut words = text.trim_end().split(' ');
        Some((words.next()?.into(), words.next()?.parse().ok()?, words.next()?.parse().ok()?))
    }
}

fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}

fn worker_of(file: &str) -> Option<WorkerId> {
    let (number, _) = file.strip_prefix("worker-")?.split_once(".log")?;
    number.parse().ok().map(WorkerId)
}

fn parse(worker: WorkerId, line: &str) -> Option<LogLine> {
    let (time, text) = line.split_once(' ')?;
    let since = humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(LogLine { micros: since.as_micros() as u64, worker, text: text.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_bounded_and_keeps_its_newest_lines() {
        let base = tempfile::tempdir().unwrap();
        let folder = LogFolder::create(base.path(), &"head:1".parse().unwrap()).unwrap();
        let line = |micros| LogLine { micros, worker: WorkerId(3), text: "x ".repeat(1000) };
        let lines: Vec<_> = (0..10_000).map(line).collect();
        folder.append(&lines).unwrap();
        let all = LogRequest { worker: None, lines: None, follow: false };
        let kept = folder.read(all, u64::MAX).unwrap();
        assert!((FILE_BYTES / 2..=2 * FILE_BYTES).contains(&(kept.len() as u64 * 2000)));
        assert!(lines.ends_with(&kept));
    }

    #[test]
    fn only_the_oldest_folders_of_this_machines_ended_clusters_are_removed() {
        let base = tempfile::tempdir().unwrap();
        let make = |name: &str, host: &str| {
            fs::create_dir(base.path().join(name)).unwrap();
            fs::write(base.path().join(name).join(OWNER), format!("{host} 0 head:1")).unwrap();
        };
        make("0-elsewhere", "another-machine");
        fs::create_dir(base.path().join("0-notes")).unwrap();
        (0..30).for_each(|n| make(&format!("1-{n:02}"), &hostname()));
        LogFolder::create(base.path(), &"head:1".parse().unwrap()).unwrap();
        let is_kept = |name: &str| base.path().join(name).exists();
        assert!(is_kept("0-elsewhere") && is_kept("0-notes") && is_kept("1-11"));
        assert!(!is_kept("1-09"));
    }
}
